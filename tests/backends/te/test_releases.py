"""Runs this folder's tests on Transformer Engine's real Python, in a process for each release."""

import pytest

from tests.support import exhaustive
from tests.support.te_source import BLACKWELL, Setup, passes_under

FILES = [
    f"tests/backends/te/test_{name}.py" for name in ("conformance", "layer", "verdicts", "fp8")
]
# Each with the number of tests that its gate must let run. scripts/sweep.sh installs them.
SETUPS = {
    Setup("2.13.0"): 100,
    Setup("2.15.0"): 140,
    Setup("2.16.0", capability=100): 140,
    Setup("2.17.0"): 160,
    Setup("2.21.0"): 160,
    Setup("2.21.0", capability=100, cublas=130100): 150,
}


@pytest.mark.current
@pytest.mark.parametrize(
    "setup", [setup if setup == Setup("2.21.0") else exhaustive(setup) for setup in SETUPS], ids=str
)
def test_release(setup):
    assert passes_under(setup, "-m", "", *FILES) >= SETUPS[setup]


@pytest.mark.current
def test_the_fused_mlp():
    assert passes_under(BLACKWELL, "tests/backends/te/test_fused.py") == 9
