import os

import pytest

from tests.support.cases import poisoned_allocations, variant_selected

# TE's fp32 GEMMs would run in TF32, which the tolerance for fp32 does not allow.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


@pytest.fixture
def backend():
    with variant_selected("te") as name, poisoned_allocations():
        yield name
