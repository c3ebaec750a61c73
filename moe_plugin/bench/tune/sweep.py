"""Searches one backend's tiles for one shape, kernel by kernel, until its time is up."""

import contextlib
import copy
import functools
import importlib
import itertools
import operator
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends import select_backend
from moe_plugin.backends.gpu.tile_table import Key, TileSettings
from moe_plugin.backends.interface import Kernels, Problem
from moe_plugin.bench.kernel_step import GEMMS, kernel_step
from moe_plugin.bench.results import Task
from moe_plugin.bench.timing import Mark, Timed, time_in_turns, unmarked
from moe_plugin.bench.worker import attempt
from moe_plugin.bench.workload import TOLERANCES, Workload, checked_error, poisoned_memory
from moe_plugin.installed import current_device

# The GEMMs that a field of `Tiles` serves, unless it has the name of one.
_SERVES = {"linear": ("fc2_forward", "fc1_dgrad"), "wgrad": ("fc2_wgrad", "fc1_wgrad")}
_LEAST_GAIN = 0.015
# At its power limit a GPU's samples scatter by more than that, so a winner must also take most
# rounds of a rematch. An equally fast tile does so about one time in fifty.
_REMATCH_ROUNDS, _ROUNDS_TO_WIN = 12, 10
_MOST_THREADS = 16

Change = tuple[tuple[str, Any], ...]  # The fields of `Tiles` in which a candidate differs.


def key_for(backend: str, problem: Problem) -> Key | None:
    """Where the table keeps the backend's tiles, or None if it has no tiles."""
    engine = select_backend(backend, problem)
    if engine.kernels is None or engine.kernels.tiles is None:
        return None
    support = importlib.import_module(f"moe_plugin.backends.{engine.name}.support")
    return Key.of(engine.name, support.target(problem.device)[0], problem)


def sweep(key: Key, task: Task, deadline: float) -> tuple[TileSettings, list[str]]:
    """Returns the best tiles, and a line of log for each candidate.

    No batch of candidates starts unless it should end by `deadline`, a `time.time()`.
    """
    search = _Search(key, Workload(task.shape, task.dtype, current_device()))
    # Compiling takes most of the time, so a batch is what the cores can compile together.
    size = min(os.cpu_count() or 1, _MOST_THREADS) if search.work.x.is_cuda else 1
    last_batch = 0.0
    while (started := time.time()) + last_batch < deadline:
        if not (batch := list(itertools.islice(search.untried(), size))):
            break
        search.try_out(batch, task.repeats, deadline)
        last_batch = time.time() - started
    return {kernel: vars(tile) for kernel, tile in search.best._asdict().items()}, search.log


class _Search:
    def __init__(self, key: Key, work: Workload) -> None:
        self.backend, self.arch, self.work = key.backend, key.arch, work
        self.module = importlib.import_module(f"moe_plugin.backends.{key.backend}.tiles")
        kernels: Any = select_backend(key.backend, work.problem).kernels
        self.original, self.best = kernels, kernels.tiles
        self.tried: set[Change] = set()
        self.log: list[str] = []
        # Skewed counts have the partial tiles and the empty experts on which tiles go wrong.
        work.zero_grads()
        outputs = kernel_step(kernels, work, work.skewed.device, unmarked)
        self.reference = outputs | {name: grad.clone() for name, grad in work.main_grads.items()}

    def untried(self) -> Iterator[Change]:
        for tiles in self.module.candidates(self.arch, self.work.problem, self.best):
            pairs = zip(tiles._fields, tiles, self.best, strict=True)
            change = tuple((kernel, new) for kernel, new, old in pairs if new != old)
            if change and change not in self.tried and self._fits(change):
                self.tried.add(change)
                yield change

    def try_out(self, batch: list[Change], repeats: int, deadline: float) -> None:
        names = {change: self._name(change) for change in batch}
        if len(batch) > 1:
            attempt(f"{self.backend} compiling", functools.partial(self._compile, batch))
        rivals: dict[Change, Timed] = {}
        for change in batch:
            if rivals and time.time() > deadline:
                break
            if failure := attempt(names[change], functools.partial(self._check, change)):
                self.log.append(f"rejected  {names[change]}: {failure}")
            else:
                rivals[change] = self._timed(names[change], change, _gemms(change))
        holders = {gemms: self._timed("best tiles", (), gemms) for gemms in map(_gemms, rivals)}
        time_in_turns([*rivals.values(), *holders.values()], repeats, self.work.device)

        ratios = {}
        for change, rival in rivals.items():
            holder = holders[_gemms(change)]
            if failure := rival.failure or holder.failure:
                self.log.append(f"rejected  {rival.name}: {failure}")
            else:
                ratios[change] = rival.total_ms / holder.total_ms
        changed: set[str] = set()
        for change in sorted(ratios, key=ratios.__getitem__):
            # It was timed against the batch's first tiles, so one change a kernel can be trusted.
            free = changed.isdisjoint(dict(change)) and self._fits(change)
            if wins := free and ratios[change] < 1 - _LEAST_GAIN and self._wins_rematch(change):
                self.best = self.best._replace(**dict(change))
                changed.update(dict(change))
            verdict = "accepted" if wins else "tried"
            times = f"{rivals[change].total_ms / 2:.4g} ms, {ratios[change] - 1:+.1%}"
            self.log.append(f"{verdict:<9} {names[change]}: {times}")

    def _wins_rematch(self, change: Change) -> bool:
        rival, holder = (self._timed("rematch", side, _gemms(change)) for side in (change, ()))
        time_in_turns([rival, holder], _REMATCH_ROUNDS, self.work.device)
        if rival.failure or holder.failure:
            return False
        rounds_won = sum(map(operator.lt, rival.totals, holder.totals))
        return rounds_won >= _ROUNDS_TO_WIN and rival.total_ms < (1 - _LEAST_GAIN) * holder.total_ms

    def _fits(self, change: Change) -> bool:
        tiles = self.best._replace(**dict(change))
        return self.module.fault(self.arch, self.work.problem, tiles) is None

    def _kernels(self, change: Change) -> Kernels:
        template = copy.copy(self.original)
        template.tiles = self.best._replace(**dict(change))
        return template.resized(template.problem, template.num_sms)  # which binds them anew

    def _run(self, kernels: Kernels, counts: Tensor, gemms: tuple[str, ...]) -> dict:
        return kernel_step(kernels, self.work, counts, unmarked, gemms, self.reference)

    def _compile(self, batch: list[Change]) -> None:
        """Run all at once, on a few rows: no kernel is compiled for the number of rows."""
        few = copy.copy(self.work)
        few.x, few.dy, few.probs = few.x[:256], few.dy[:256], few.probs[:256]
        given = {name: rows[:256] for name, rows in self.reference.items()}
        counts = torch.zeros_like(few.balanced.device)

        def run(change: Change) -> None:
            with contextlib.suppress(Exception):  # `_check` will report the same error.
                kernel_step(self._kernels(change), few, counts, unmarked, _gemms(change), given)

        with ThreadPoolExecutor(len(batch)) as pool:
            list(pool.map(run, batch))

    def _check(self, change: Change) -> None:
        self.work.zero_grads()
        with poisoned_memory():
            outputs = self._run(self._kernels(change), self.work.skewed.device, _gemms(change))
        # Only the order of fp32 sums may differ, which moves few results, and by one rounding.
        limit = TOLERANCES[self.work.dtype] / 30
        checked_error([*outputs.values()], [self.reference[name] for name in outputs], limit)

    def _timed(self, name: str, change: Change, gemms: tuple[str, ...]) -> Timed:
        kernels = self._kernels(change)

        def step(mark: Mark) -> None:
            for counts in (self.work.balanced, self.work.skewed):
                self._run(kernels, counts.device, gemms)
            mark("both")

        return Timed(name, step)

    def _name(self, change: Change) -> str:
        def differences(kernel: str, tile: Any) -> str:
            old = vars(getattr(self.best, kernel))
            return " ".join(f"{name}={new}" for name, new in vars(tile).items() if new != old[name])

        changes = ", ".join(f"{kernel} {differences(kernel, tile)}" for kernel, tile in change)
        return f"{self.backend} {changes}"


def _gemms(change: Change) -> tuple[str, ...]:
    """The GEMMs that a change touches: all of them, if a field's name does not say."""
    served = (_SERVES.get(name, (name,) if name in GEMMS else GEMMS) for name, _ in change)
    return tuple(dict.fromkeys(itertools.chain.from_iterable(served)))
