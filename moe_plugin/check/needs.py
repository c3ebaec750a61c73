"""What a part can need. Each function returns what this machine lacks, or None."""

import importlib.util
import shutil

import torch

from moe_plugin.check.runner import Need


def package(name: str) -> Need:
    return lambda: None if importlib.util.find_spec(name) else f"{name} is not installed"


def program(name: str) -> Need:
    return lambda: None if shutil.which(name) else f"no {name} is on PATH"


def cuda_kernels() -> str | None:
    return None if _nvidia_major() in (8, 9) else "the cuda backend has no kernels for this GPU"


def fp8_kernels() -> str | None:
    return None if _nvidia_major() in (9, 10) else "triton has no FP8 kernels for this GPU"


def _nvidia_major() -> int | None:
    return None if torch.version.hip else torch.cuda.get_device_properties(0).major
