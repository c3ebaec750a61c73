"""Runs Transformer Engine's real Python, from an unpacked wheel, on the CPU.

Only its native module and the GPU's properties are stood in for. Its Triton kernels are
interpreted. Loading changes the process for good.

As a pytest plugin (`-p tests.support.te_source`), it loads the `Setup` that the environment names.
"""

import functools
import importlib.machinery
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.support import te_microscaled
from tests.support.te_native import native_module

SETUP_VARIABLE = "MOE_PLUGIN_TEST_TE_SETUP"


class Setup(NamedTuple):
    release: str
    capability: int = 90
    cublas: int = 130400
    cudnn: bool = False  # whether its front end, with the fused grouped GEMMs, is installed

    def __str__(self):
        return f"{self.release}-sm{self.capability}-cublas{self.cublas}{'-cudnn' * self.cudnn}"


BLACKWELL = Setup("2.21.0", capability=100, cudnn=True)


def current_setup():
    return Setup(*json.loads(text)) if (text := os.environ.get(SETUP_VARIABLE)) else None


def folders_of(release):
    """The release's wheel, and one whose dependencies are installed beside it."""
    names = ("MOE_PLUGIN_TEST_TE_RELEASES", "MOE_PLUGIN_TEST_TE")
    releases, dependencies = map(os.environ.get, names)
    if not (releases and dependencies):
        pytest.skip(f"needs Transformer Engine's source in {' and '.join(names)}, as in .ci/run")
    return [f"{releases}/{release}", dependencies]


def check_under(setup, files, marks="", may_skip=()):
    """Runs these test files in a process that has loaded the setup.

    Each must run a test, and a test may be skipped only for a reason that matches `may_skip`.
    """
    folders_of(setup.release)
    command = [sys.executable, "-m", "pytest", "-q", "-rpsfE", "-p", "tests.support.te_source"]
    command += ["-m", marks, *files]
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment |= {SETUP_VARIABLE: json.dumps(setup), "CUDA_VISIBLE_DEVICES": ""}
    environment["TRITON_INTERPRET"] = "1"
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    reasons = re.findall(r"^SKIPPED .*", done.stdout, re.MULTILINE)
    assert [line for line in reasons if not any(re.search(why, line) for why in may_skip)] == []
    assert set(re.findall(r"^PASSED (\S+?)::", done.stdout, re.MULTILINE)) == set(files)


def import_te(folders, cublas=130400, cudnn=False):
    """The first of the folders has the package."""
    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    sys.path.extend(folders)
    package = types.ModuleType("transformer_engine")
    package.__path__ = [f"{folders[0]}/transformer_engine"]
    package.__spec__ = importlib.machinery.ModuleSpec("transformer_engine", None, is_package=True)
    package.__version__ = importlib.metadata.version("transformer_engine")
    native = native_module(Path(package.__path__[0], "pytorch"), cublas)
    if cudnn:
        te_microscaled.install(native)
    sys.modules.update(transformer_engine=package, transformer_engine_torch=native)
    import transformer_engine.common

    transformer_engine.common.load_framework_extension = lambda _: None
    import transformer_engine.pytorch


class _OnGpu(torch.Tensor):
    is_cuda = True


def load(setup):
    """Import the release, and have it and the gate take the CPU for the setup's GPU."""
    from moe_plugin import installed
    from moe_plugin.backends.triton.interpreter import repair_interpreter

    repair_interpreter()
    import_te(folders_of(setup.release), setup.cublas, setup.cudnn)
    from transformer_engine.pytorch import quantization
    from transformer_engine.pytorch.cpp_extensions import gemm

    if setup.cudnn:
        from transformer_engine.pytorch.ops.fused import grouped_mlp

        grouped_mlp.get_pkg_version = lambda _: te_microscaled.CUDNN_FRONTEND
        torch.cuda.current_stream = lambda *_: types.SimpleNamespace(cuda_stream=0)
    major, minor = capability = divmod(setup.capability, 10)
    gpu = types.SimpleNamespace(major=major, minor=minor, multi_processor_count=132)
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.get_device_properties = lambda *_: gpu
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    create_state = functools.partial(quantization.RecipeState.create, device=torch.device("cpu"))
    quantization.RecipeState.create = staticmethod(create_state)
    torch.version.cuda = "13.0"
    torch.cuda.is_current_stream_capturing = lambda: False
    installed.capability_of = lambda _: capability
    gemm.get_cublas_workspace_size_bytes = lambda: 16  # some releases allocate it at every call
    gemm._get_fp32_ones_tensor = lambda size, _: torch.ones(size).as_subclass(_OnGpu)
    gemm._get_fp32_zeros_tensor = lambda size, _: torch.zeros(size).as_subclass(_OnGpu)
    installed.installed_te.cache_clear()
    assert installed.installed_te().version == setup.release


def run_tes_own_layers():
    """For the rest of a rank's life."""
    from transformer_engine.pytorch.tensor.storage import mxfp8_tensor_storage
    from triton.runtime.autotuner import Autotuner

    torch.Tensor.is_cuda = True  # they insist
    mxfp8_tensor_storage._FromMXFP8Func.forward = staticmethod(
        lambda _, tensor, dtype: te_microscaled.values(tensor).to(dtype)
    )
    move = torch.Tensor.to
    torch.Tensor.to = lambda *arguments, **options: move(
        *arguments, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {})
    )
    Autotuner._bench = lambda *_, **__: [0.0]  # timing needs a driver; any of the configs is right


def pytest_sessionstart():
    load(current_setup())
