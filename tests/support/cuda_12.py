"""Compiles with the NVRTCs of CUDA 12, whose assemblers give up sooner than CUDA 13's.

The CUDA 12 builds of torch bring them.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support import exhaustive
from tests.support.training import ROOT

_FOLDER = os.environ.get("MOE_PLUGIN_TEST_CUDA_12")  # .ci/environments.sh fills it

_PROGRAM = """
import ctypes, importlib, json, sys
from cuda.bindings import nvrtc

version, module, function = sys.argv[1:]
# The bindings keep the NVRTC that they first find loaded, and torch would load its own.
ctypes.CDLL("libnvrtc.so.12")
_, major, minor = nvrtc.nvrtcVersion()
assert version.startswith(f"{major}.{minor}."), (major, minor)

print(json.dumps(getattr(importlib.import_module(module), function)()))
"""


def for_each_cuda_12(test):
    """Gives the test a `version`."""
    test = pytest.mark.parametrize(
        "version", ["12.8.93", *map(exhaustive, ["12.3.107", "12.6.77"])]
    )(test)
    reason = "MOE_PLUGIN_TEST_CUDA_12 is unset; .ci/run sets it"
    return pytest.mark.current(pytest.mark.skipif(not _FOLDER, reason=reason)(test))


def under_cuda_12(version, function):
    """The function's result, as JSON carries it, from a process that has this NVRTC."""
    environment = os.environ | {
        "PYTHONPATH": f"{_FOLDER}/bindings{os.pathsep}{ROOT}",
        "LD_LIBRARY_PATH": f"{_FOLDER}/{version}/nvidia/cuda_nvrtc/lib",
    }
    command = [sys.executable, "-c", _PROGRAM, version, function.__module__, function.__name__]
    return json.loads(subprocess.check_output(command, env=environment))
