"""Finds whether the GPU, Transformer Engine, Apex and Triton can be used, without Megatron."""

import functools
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch

from moe_plugin import installed
from moe_plugin.errors import RunError, quoted

# What Megatron takes from Apex. A Python-only build, or PyPI's unrelated `apex`, lacks the rest.
_APEX = ("apex", "amp_C", "fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda")
# Modules of GPU kernels that Megatron always imports, from 0.19 on, and that import Triton. We
# cannot require Triton: GPU builds of torch bring their own under other names, such as
# pytorch-triton, and pip would overwrite those.
_TRITON_KERNELS = (
    "megatron.core.ssm.ops.common.causal_conv1d_varlen",
    "megatron.core.transformer.moe.ops.paged_stash",
)
# The drivers' device files. Unlike the PCI bus, a container has them only if it was given a GPU.
_DEVICES, _GPU_FILES = Path("/dev"), ("nvidia[0-9]*", "kfd")


class Stack(NamedTuple):
    """Why each library cannot be used, or None if it can."""

    no_te: str | None
    no_apex: str | None

    def describe(self, transformer_impl: str) -> str:
        adam = "PyTorch's" if self.no_te and self.no_apex else "Apex's" if self.no_te else "TE's"
        obstacles = "; ".join(filter(None, self))
        line = f"Megatron runs its {transformer_impl} layers and {adam} Adam"
        return f"{line} ({obstacles})" if obstacles else line


@functools.cache
def find_stack() -> Stack:
    no_te, no_apex = installed.installed_te().failure, _apex_failure()
    if installed.capability_of(installed.current_device()) is None:
        return Stack(no_te or "Transformer Engine needs a GPU", no_apex or "Apex needs a GPU")
    return Stack(no_te, no_apex)


def why_gpu_is_unusable() -> str | None:
    """Why torch cannot use this machine's GPU. None if it can, or if no GPU is visible."""
    masks = {os.environ.get(f"{vendor}_VISIBLE_DEVICES") for vendor in ("CUDA", "HIP")}
    if masks & {"", "-1"} or torch.cuda.is_available():
        return None
    # torch counts devices through NVML, which works even if the driver is too old for its CUDA.
    if not (torch.cuda.device_count() or any(any(_DEVICES.glob(name)) for name in _GPU_FILES)):
        return None
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # the first, from a CPU build
        return f"torch {torch.__version__} cannot use this machine's GPU ({quoted(error)})"
    return None


def require_usable_gpu() -> None:
    """Refuse to fall back to the CPU on a machine that has a GPU."""
    if reason := why_gpu_is_unusable():
        raise RunError(
            f"{reason}. Install a build of torch for this GPU and its driver, or update the "
            "driver. To run on the CPU instead, put CUDA_VISIBLE_DEVICES= before the command."
        )


def hide_unusable_libraries() -> None:
    """Call before importing Megatron (0.16 to 0.21).

    Megatron uses whatever it can import, even with no GPU, and fails on any error but an
    ImportError. It also fails without Triton, which a CPU build of torch does not bring.
    """
    no_te, no_apex = find_stack()
    hidden = [*(["transformer_engine"] if no_te else []), *(_APEX if no_apex else ())]
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    if importlib.util.find_spec("triton") is None:
        sys.modules.update({name: _MissingKernels(name) for name in _TRITON_KERNELS})


class _MissingKernels(types.ModuleType):
    """Lets any name be imported, and raises an error if it is called."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise RunError(f"Megatron's {name} needs Triton; run `pip install triton`.")

        return refuse


def _apex_failure() -> str | None:
    for name in (*_APEX, "apex.optimizers", "apex.normalization"):
        try:
            importlib.import_module(name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "apex":
                return "Apex is not installed"
            return f"importing Apex failed with {quoted(error)}"
    return None
