"""Tries a GPU backend on a device before it is trusted there."""

import contextlib
import ctypes
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moe_plugin.backends.gpu import cache, capture
from moe_plugin.backends.interface import AnyKernels, Problem
from moe_plugin.errors import RunError, require_choice
from moe_plugin.installed import version_on_record

Loader = Callable[[Problem, bool], AnyKernels]
Trial = Callable[[Any], str]  # It is given the kernels, and must be picklable.

# Enough to import torch from a busy file system, and well within NCCL's ten minutes.
TIME_LIMIT = 240
_SWITCH = "MOE_PLUGIN_SELF_CHECK"
_COMPILERS = ("triton", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")


class NoVerdictError(Exception):
    """The trial did not finish, which may be the machine's fault and not the kernels'."""


class CrashError(NoVerdictError):
    """Unlike a hang, it leaves time for another."""


def is_on() -> bool:
    switch = os.environ.get(_SWITCH) or "1"
    require_choice(_SWITCH, switch, ("0", "1"))
    return switch == "1"


def failure_apart(name: str, load: Loader, kernels: AnyKernels) -> str | None:
    """Why the kernels that `load` made must not be trusted, or None. Another process tries them.

    One that hangs or faults takes that process's CUDA context with it, and not the training's.
    """
    if not is_on():
        return None
    problem, entry = kernels.problem, entry_about(kernels, f"verdict-{name}")
    if (verdict := cache.read(entry)) is None:
        refuse_during_capture(problem)
        try:
            try:
                verdict = _run_trial(load, problem)
            except CrashError:  # Try once more: a busy file system or GPU may be the cause.
                verdict = _run_trial(load, problem)
        except NoVerdictError as error:  # not cached: the next start tries again
            return f"{error} (where a GPU takes only one process, set {_SWITCH}=0)"
        cache.write(entry, verdict)
    if not verdict:
        return None
    return f"{verdict.decode()} (to try again, delete {cache.folder() / entry})"


def entry_about(kernels: AnyKernels, label: str, *further: object) -> str:
    """The cache's name for a finding about these kernels, at any size, on their GPU."""
    problem, sources = kernels.problem, cache.digest_of_sources(Path(__file__).parents[1])
    subject = (problem.dtype, problem.activation, problem.fp8, problem.ranks, problem.storage)
    further = (kernels.tiles, kernels.fuses_gather, *further)
    return cache.entry_name(label, _machine(problem.device), sources, *subject, *further)


def refuse_during_capture(problem: Problem) -> None:
    if capture.is_capturing(problem.device):
        raise RunError(
            "The experts' first call is inside a CUDA graph's capture, where their backend cannot "
            "be checked; run a warm-up step before capturing."
        )


def _run_trial(load: Loader, problem: Problem) -> bytes:
    """What was wrong, which is empty if nothing was."""
    from moe_plugin.backends.gpu.trial import difference_in_kernels

    return run_apart(difference_in_kernels, load, problem, TIME_LIMIT)


def run_apart(trial: Trial, load: Loader, problem: Problem, seconds: float) -> bytes:
    """What the trial says of the kernels that another process loads."""
    # Files, not pipes: a process stuck in the driver may never close them.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        request, verdict, log = (Path(folder, name) for name in ("request", "verdict", "log"))
        request.write_bytes(pickle.dumps((trial, load, problem)))
        command = [sys.executable, "-P", "-m", "moe_plugin.backends.gpu.trial"]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*command, request, verdict],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise NoVerdictError(f"it did not finish in {seconds} seconds") from None
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        if not verdict.exists():
            lines = log.read_text(errors="replace").strip().splitlines()
            errors = [line for line in lines if "Error" in line.partition(":")[0]]
            last = (errors or lines or ["no message"])[-1]
            raise CrashError(f"its process ended with status {status}: {last}")
        return verdict.read_bytes()


@functools.cache
def _machine(device: torch.device) -> tuple[object, ...]:
    """The very GPU, its driver, and the compilers."""
    facts: list[object] = [torch.__version__, str(torch.cuda.get_device_properties(device).uuid)]
    for module in ("nvidia", "amdgpu"):
        with contextlib.suppress(OSError):
            facts.append(Path("/sys/module", module, "version").read_text())
    with contextlib.suppress(OSError):  # a container's library can be newer than the kernel module
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        facts.append(version.value)
    return *facts, *map(version_on_record, _COMPILERS)
