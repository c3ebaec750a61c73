"""Runs measurements in a process that can be replaced.

A faulty kernel ruins its process's CUDA context, or never returns. The worker says whose turn it
is, so that the measurement can start again without the one who brought it down.
"""

import atexit
import contextlib
import gc
import math
import multiprocessing
import os
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
from torch import distributed

from moe_plugin.backends import UnavailableError
from moe_plugin.errors import SettingError, first_line
from moe_plugin.training.stack import hide_unusable_libraries

T = TypeVar("T")

# Set in a worker only.
_pipe: Connection | None = None
_culprits: dict[str, str] = {}

# Holds the process group, for as long as the process lives.
job = contextlib.ExitStack()
atexit.register(job.close)

_REFUSALS = (SettingError, UnavailableError, ArithmeticError)


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def largest_of_ranks(value: float, device: torch.device) -> float:
    """It is also a barrier. A NaN on any rank gives infinity."""
    if world_size() == 1:
        return value
    shared = torch.tensor(math.inf if math.isnan(value) else value, device=device)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return shared.item()


def usual_patience() -> float | None:
    """In seconds, longer than a backend takes to start. A CPU may just be slow."""
    return 300 if torch.cuda.is_available() else None


class WorkerError(Exception):
    """A measurement failed outside any contestant's turn."""


def attempt(name: str, function: Callable[[], object]) -> str | None:
    """Run `function` as the turn of `name`. Return the reason if it fails, or ever crashed."""
    if name in _culprits:
        return _culprits[name]
    _announce(name)
    failure = None
    try:
        function()
    except Exception as error:  # a peer may raise anything
        # Ranks refuse together, but one that fails alone would leave the others waiting.
        if world_size() > 1 and not isinstance(error, _REFUSALS):
            raise
        failure = _describe(error)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # raises if the context is ruined, which ends the worker
    _announce(None)
    return failure


class Worker:
    def __init__(self, patience: float | None) -> None:
        """A turn that takes more than `patience` seconds has hung."""
        self._patience = patience
        self._running: tuple[BaseProcess, Connection] | None = None
        self._culprits: dict[str, str] = {}

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a module-level function in the worker, again after each turn that crashes it."""
        while True:
            turn, kind, value = self._exchange((function, arguments, self._culprits))
            if kind == "result":
                return value
            self.close()
            if kind == "refusal":
                raise SettingError(value)
            if turn is None:
                raise WorkerError(value)
            self._culprits[turn] = f"left out after a crash: {value}"

    def close(self) -> None:
        if self._running is not None:
            process, pipe = self._running
            self._running = None
            pipe.close()
            process.join(2)  # time to stop its own helpers, unless it hangs
            process.kill()
            process.join()

    def _exchange(self, request: object) -> tuple[str | None, str, Any]:
        """Whose turn it was last, and how the call ended."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._running = context.Process(target=_serve, args=(theirs,)), ours
            self._running[0].start()
            theirs.close()
        process, pipe = self._running
        turn = None
        try:
            pipe.send(request)
            while pipe.poll(None if turn is None else self._patience):
                kind, value = pipe.recv()
                if kind != "turn":
                    return turn, kind, value
                turn = value
        except (EOFError, ConnectionError):
            process.join(2)
            return turn, "crash", f"the process ended with status {process.exitcode}"
        return turn, "crash", f"no answer in {self._patience} s"


class Rank(Worker):
    """Measures in this process. A rank cannot start again alone, so a crash ends the job."""

    def __init__(self) -> None:
        super().__init__(None)
        _prepare_process()

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        gc.collect()  # the last shape may still hold the device's memory
        try:
            return function(*arguments)
        except BaseException:
            job.pop_all()  # Leaving the group would wait for ranks that wait in a collective.
            raise


def _prepare_process() -> None:
    warnings.filterwarnings("ignore", module=r"megatron\.")  # of the packages that it lacks
    warnings.filterwarnings("ignore", "SequentialMLP is deprecated")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
    hide_unusable_libraries()


def _serve(pipe: Connection) -> None:
    global _pipe, _culprits
    _pipe = pipe
    _prepare_process()
    while True:
        try:
            function, arguments, _culprits = pipe.recv()
        except EOFError:
            return
        try:
            result = function(*arguments)
            gc.collect()  # the next shape may need all of the device's memory
            torch.cuda.empty_cache()
            pipe.send(("result", result))
        except SettingError as error:
            pipe.send(("refusal", str(error)))
        except Exception as error:
            traceback.print_exc()
            pipe.send(("crash", _describe(error)))
            os._exit(1)  # destructors may wait for a device that is lost


def _announce(name: str | None) -> None:
    if _pipe is not None:
        _pipe.send(("turn", name))


def _describe(error: Exception) -> str:
    self_evident = isinstance(error, SettingError | ArithmeticError)
    return first_line(error) if self_evident else f"{type(error).__name__}: {first_line(error)}"
