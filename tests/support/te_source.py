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
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.support.te_native import native_module

SETUP_VARIABLE = "MOE_PLUGIN_TEST_TE_SETUP"


class Setup(NamedTuple):
    release: str
    capability: int = 90
    cublas: int = 130400

    def __str__(self):
        return f"{self.release}-sm{self.capability}-cublas{self.cublas}"


def current_setup():
    return Setup(*json.loads(text)) if (text := os.environ.get(SETUP_VARIABLE)) else None


def folders_of(release):
    """The release's wheel, and one whose dependencies are installed beside it."""
    names = ("MOE_PLUGIN_TEST_TE_RELEASES", "MOE_PLUGIN_TEST_TE")
    releases, dependencies = map(os.environ.get, names)
    if not (releases and dependencies):
        pytest.skip(f"needs Transformer Engine's source in {' and '.join(names)}, as in .ci/run")
    return [f"{releases}/{release}", dependencies]


def import_te(folders, cublas=130400):
    """The first of the folders has the package."""
    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    sys.path.extend(folders)
    package = types.ModuleType("transformer_engine")
    package.__path__ = [f"{folders[0]}/transformer_engine"]
    package.__spec__ = importlib.machinery.ModuleSpec("transformer_engine", None, is_package=True)
    package.__version__ = importlib.metadata.version("transformer_engine")
    native = native_module(Path(package.__path__[0], "pytorch"), cublas)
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
    import_te(folders_of(setup.release), setup.cublas)
    from transformer_engine.pytorch import quantization
    from transformer_engine.pytorch.cpp_extensions import gemm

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


def pytest_sessionstart():
    load(current_setup())
