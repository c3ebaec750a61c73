"""Decides whether the `cuda` backend can run a problem."""

from typing import TYPE_CHECKING

import torch

from moe_plugin.backends import UnavailableError
from moe_plugin.backends.cuda.tiles import SHARED_LIMITS, tiles_for
from moe_plugin.backends.gpu.limits import check_sizes, chip_of, usable_sms
from moe_plugin.backends.interface import Problem

if TYPE_CHECKING:
    from moe_plugin.backends.cuda.launch import CudaKernels

_MIN_NVRTC = (12, 3)
_TUNED_FOR = "sm_90"


def load(problem: Problem, named: bool) -> "CudaKernels":
    arch, num_sms = target(problem.device)
    if not named and arch != _TUNED_FOR:
        raise UnavailableError(f"is tuned for {_TUNED_FOR}, and runs on {arch} only if named")
    if problem.dtype not in (torch.bfloat16, torch.float16):
        raise UnavailableError(f"needs bfloat16 or float16, not {problem.dtype}")
    check_sizes(problem)
    require_nvrtc()

    from moe_plugin.backends.cuda.driver import driver_for
    from moe_plugin.backends.cuda.launch import CudaKernels

    try:
        driver = driver_for(problem.device, arch)
    except RuntimeError as error:
        raise UnavailableError(f"cannot reach the CUDA driver: {error}") from error
    return CudaKernels(problem, tiles_for(arch, problem), usable_sms(num_sms), driver)


def require_nvrtc() -> None:
    try:
        from moe_plugin.backends.cuda.compiler import nvrtc_version

        version = nvrtc_version()
    except (ImportError, OSError, RuntimeError) as error:
        reason, *_ = f"{type(error).__name__}: {error}".splitlines()
        raise UnavailableError(
            f"needs NVRTC (pip install cuda-bindings nvidia-cuda-nvrtc), but got {reason}"
        ) from error
    if version < _MIN_NVRTC:
        raise UnavailableError("needs NVRTC {}.{}, found {}.{}".format(*_MIN_NVRTC, *version))


def target(device: torch.device) -> tuple[str, int]:
    if device.type != "cuda":
        raise UnavailableError(f"needs a GPU, and the layer is on {device}")
    arch, num_sms = chip_of(device)
    if arch not in SHARED_LIMITS:
        raise UnavailableError(f"has no kernels for {arch}, only for {', '.join(SHARED_LIMITS)}")
    return arch, num_sms
