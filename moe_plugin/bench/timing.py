"""Times steps in turns, so that a drifting clock or power limit falls on all alike."""

import functools
import itertools
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moe_plugin.bench.worker import attempt, largest_of_ranks

Mark = Callable[[str], None]  # ends a lap, and names it
Step = Callable[[Mark], Any]

_GPU_SAMPLE_MS = 25
_MOST_STEPS = 20  # in one sample


def unmarked(lap: str) -> None:
    """The mark of a step that is not being timed."""


class Timed:
    """A step, and each sample's milliseconds for its laps, their total, and issuing them."""

    def __init__(self, name: str, step: Step) -> None:
        self.name, self.step = name, step
        self.failure: str | None = None
        self.laps: dict[str, list[float]] = defaultdict(list)
        self.totals: list[float] = []
        self.host: list[float] = []

    @property
    def total_ms(self) -> float:
        return statistics.median(self.totals)

    def lap_ms(self) -> dict[str, float]:
        return {lap: statistics.median(samples) for lap, samples in self.laps.items()}

    def sample(self, device: torch.device) -> None:
        steps = 1
        if device.type == "cuda" and self.totals:
            steps = min(math.ceil(_GPU_SAMPLE_MS / min(self.totals)), _MOST_STEPS)
        steps = int(largest_of_ranks(steps, device))  # Ranks start together, and keep in step.
        watch = _Watch(device)
        started = time.perf_counter()
        for _ in range(steps):
            self.step(watch.mark)
        issued = time.perf_counter()

        sums: dict[str, float] = defaultdict(float)
        for lap, milliseconds in watch.laps():
            sums[lap] += milliseconds / steps
        for lap, milliseconds in sums.items():
            self.laps[lap].append(milliseconds)
        self.totals.append(sum(sums.values()))
        self.host.append(1e3 * (issued - started) / steps)


def time_in_turns(everyone: Sequence[Timed], repeats: int, device: torch.device) -> None:
    """Take `repeats` samples of each, after one that warms it up and sizes the others."""
    order, shuffler = list(everyone), random.Random(0)
    for _ in range(1 + repeats):
        for timed in order:
            if timed.failure is None:
                timed.failure = attempt(timed.name, functools.partial(timed.sample, device))
        # Whoever follows a frugal step starts at a higher clock, so the order changes.
        shuffler.shuffle(order)
    for timed in order:
        for samples in (timed.totals, timed.host, *timed.laps.values()):
            del samples[:1]


class _Watch:
    """On a GPU's own clock, or else on the host's."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu, self._marks = device.type == "cuda", list[tuple[str, Any]]()
        if self._is_gpu:
            # The host gets ahead during this product, so that no lap includes the first launch's
            # latency. Unlike a sleep, it keeps the chip under load.
            torch.mm(_ballast(device), _ballast(device))
        self.mark("")

    def mark(self, lap: str) -> None:
        if self._is_gpu:
            (event := torch.cuda.Event(enable_timing=True)).record()
        self._marks.append((lap, event if self._is_gpu else time.perf_counter()))

    def laps(self) -> list[tuple[str, float]]:
        pairs = itertools.pairwise(self._marks)
        if not self._is_gpu:
            return [(lap, 1e3 * (end - start)) for (_, start), (lap, end) in pairs]
        self._marks[-1][1].synchronize()
        return [(lap, start.elapsed_time(end)) for (_, start), (lap, end) in pairs]


@functools.cache
def _ballast(device: torch.device) -> torch.Tensor:
    return torch.randn(8192, 8192, dtype=torch.float16, device=device)
