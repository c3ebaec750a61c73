"""Runs this folder's tests on Transformer Engine's real Python, in a process for each release."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import exhaustive
from tests.support.te_source import SETUP_VARIABLE, Setup, folders_of
from tests.support.training import ROOT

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
    folders_of(setup.release)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "",
        "-p",
        "tests.support.te_source",
        *FILES,
    ]
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment |= {SETUP_VARIABLE: json.dumps(setup), "CUDA_VISIBLE_DEVICES": ""}
    environment["TRITON_INTERPRET"] = "1"
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= SETUPS[setup]
