"""Decides whether the `triton` backend can run a problem, and for which architecture."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import triton
from packaging.version import Version

from moe_plugin.backends import UnavailableError, check_recipe
from moe_plugin.backends.gpu.limits import check_sizes, chip_of, usable_sms
from moe_plugin.backends.interface import Kernels, Problem
from moe_plugin.backends.triton.tiles import ARCHITECTURES, FP8_CHIPS, architecture_name, tiles_for
from moe_plugin.errors import SettingError

_MIN_TRITON = (3, 6)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Few and odd, so that every interpreted program loops over tiles of several experts.
_INTERPRETED_SMS = 3


def load(problem: Problem) -> Kernels:
    _check_problem(problem)
    from moe_plugin.backends.triton.dispatch import dispatch_for

    arch, num_sms = target(problem.device)
    if triton.knobs.runtime.interpret:
        from moe_plugin.backends.triton.interpreter import repair_interpreter

        repair_interpreter()
    else:
        keep_cache_on_this_node()
    if arch not in ARCHITECTURES:
        raise UnavailableError(f"has no tiles for {arch}, only for {', '.join(ARCHITECTURES)}")
    if problem.fp8 and arch not in FP8_CHIPS:
        raise UnavailableError(f"has FP8 kernels for {', '.join(FP8_CHIPS)}, not for {arch}")
    return kernels_for(problem)(
        problem, tiles_for(arch, problem), usable_sms(num_sms), dispatch_for(arch, problem.device)
    )


def keep_cache_on_this_node() -> None:
    """Triton's default is in the home folder, where ranks on NFS can read each other's half-made
    entries. A folder that the user chose stands."""
    if "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ:
        return
    folder = Path(tempfile.gettempdir(), f"moe_plugin-triton-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # what it holds is run
        raise SettingError(f"{folder} is another user's; set TRITON_CACHE_DIR to a local folder.")
    os.environ["TRITON_CACHE_DIR"] = str(folder)  # which the self-check's process inherits


def kernels_for(problem: Problem) -> Any:
    from moe_plugin.backends.triton.launch import TritonKernels
    from moe_plugin.backends.triton.launch_fp8 import TritonFp8Kernels

    return TritonFp8Kernels if problem.fp8 else TritonKernels


def _check_problem(problem: Problem) -> None:
    """Raise for what the kernels cannot do on any device."""
    if Version(triton.__version__).release < _MIN_TRITON:
        raise UnavailableError(f"needs Triton 3.6 or later, found {triton.__version__}")
    if problem.dtype not in _DTYPES:
        raise UnavailableError(f"needs bfloat16, float16 or float32, not {problem.dtype}")
    check_recipe(problem)
    check_sizes(problem)


def target(device: torch.device) -> tuple[str, int]:
    """The chip and its SMs. The interpreter plays Hopper, or the one in TRITON_OVERRIDE_ARCH."""
    if not triton.knobs.runtime.interpret:
        if device.type != "cuda":
            raise UnavailableError(
                f"needs a GPU or TRITON_INTERPRET=1, and the layer is on {device}"
            )
        return chip_of(device)
    if device.type not in ("cpu", "meta"):
        raise UnavailableError(f"TRITON_INTERPRET=1 needs the layer on the CPU, not on {device}")
    return architecture_name(os.environ.get("TRITON_OVERRIDE_ARCH", "sm90")), _INTERPRETED_SMS
