import pytest


def exhaustive(*values):
    """A further case of a behaviour that has another. Only scripts/sweep.sh runs it."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
