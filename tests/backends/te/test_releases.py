"""Runs this folder's tests on Transformer Engine's real Python, in a process for each release."""

import pytest

from tests.support import exhaustive
from tests.support.te_source import BLACKWELL, Setup, check_under

FILES = [
    f"tests/backends/te/test_{name}.py" for name in ("conformance", "layer", "verdicts", "fp8")
]
# test_verdicts.py and test_fp8.py check that the gate is right about what each setup lacks.
MAY_SKIP = (
    r"needs TE 2\.\d+, found",
    "TE cannot run fp8='(mxfp8|nvfp4)' here",
    r"TE has no \w+ that it scales",
    "TE's situ_glu needs both soft caps",
    "this setup reads the counts on the host",
    "TE does not promise",
    "there is no stand-in for the quantisers",
)


@pytest.mark.current
@pytest.mark.parametrize(
    "setup",
    [
        Setup("2.21.0"),
        # scripts/sweep.sh installs the older releases.
        exhaustive(Setup("2.13.0")),
        exhaustive(Setup("2.15.0")),
        exhaustive(Setup("2.16.0", capability=100)),
        exhaustive(Setup("2.17.0")),
        exhaustive(Setup("2.21.0", capability=100, cublas=130100)),
    ],
    ids=str,
)
def test_release(setup):
    check_under(setup, FILES, may_skip=MAY_SKIP)


@pytest.mark.current
def test_the_fused_mlp():
    check_under(BLACKWELL, ["tests/backends/te/test_fused.py"], "not exhaustive")


@pytest.mark.current
@pytest.mark.exhaustive
def test_with_peft():
    check_under(Setup("2.21.0"), ["tests/backends/te/test_peft.py"])
