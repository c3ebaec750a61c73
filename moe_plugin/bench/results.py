"""What is asked for, and what comes back."""

import platform
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch

from moe_plugin.backends import BACKEND_CHOICES
from moe_plugin.bench.model import ModelChoice
from moe_plugin.bench.shapes import Shape
from moe_plugin.bench.timing import Timed
from moe_plugin.installed import versions

FP8_SUFFIX = "-fp8"
# Users of these peers get their gradients in `.grad`, where Megatron's are added to a `main_grad`.
# Our contestants do the same if their names have the suffix.
_GRAD_PEERS = ("loop", "grouped_mm", "transformers", "liger", "sonicmoe")
GRAD_SUFFIX = "-grad"


@dataclass(frozen=True)
class Task:
    name: str
    shape: Shape
    dtype: torch.dtype
    repeats: int
    backends: list[str] | None = None  # None for all that can run
    peers: list[str] | None = None
    model: ModelChoice | None = None  # that the shape comes from
    fp8: str | None = None  # the recipe of the contestants whose names end in `FP8_SUFFIX`
    layout: str = "stacked"  # of our contestants' parameters
    fp32_router: bool = True  # If not, a whole layer's router computes in `dtype`.
    ranks: int = 1  # each of which has the shape's experts and, on average, its rows
    top_k: int | None = None  # the model's
    lora_rank: int = 16
    layers: int = 1  # that a step of packed experts runs through


@dataclass
class Result:
    """One row of the table. None stands for a figure that was not measured."""

    shape: str
    counts: str  # how the rows are spread or, for packed experts, how the weights are stored
    contestant: str
    failure: str | None = None  # if set, there are no times
    relative_error: float | None = None
    forward_ms: float | None = None
    dgrad_ms: float | None = None
    wgrad_ms: float | None = None
    step_ms: float | None = None  # forward and backward
    step_spread: float | None = None  # (slowest - fastest) / median
    forward_tflops: float | None = None
    step_tflops: float | None = None
    host_ms: float | None = None  # to issue a step
    cold_host_ms: float | None = None  # the same, with nothing of it in the CPU's caches
    outside_experts_ms: float | None = None  # routing and permutation
    weight_bytes: int | None = None
    saved_bytes: int | None = None  # for backward
    peak_bytes: int | None = None
    sent_bytes: int | None = None  # in a step, from the average rank to the others
    launches: int | None = None
    compilations: int | None = None  # after warm-up
    kernel_ms: dict[str, float] = field(default_factory=dict)
    speedup: dict[str, float] = field(default_factory=dict)  # over each peer

    @property
    def ours(self) -> bool:
        return backend_of(self.contestant) in BACKEND_CHOICES

    def record_step(self, timed: Timed) -> None:
        self.step_ms = timed.total_ms
        self.step_spread = (max(timed.totals) - min(timed.totals)) / timed.total_ms
        self.forward_ms = timed.lap_ms().get("forward")
        if torch.cuda.is_available():
            self.host_ms = statistics.median(timed.host)

    def record_flops(self, forward_flops: int) -> None:
        if self.forward_ms and self.step_ms:
            self.forward_tflops = forward_flops / self.forward_ms / 1e9
            self.step_tflops = 3 * forward_flops / self.step_ms / 1e9


def backend_of(contestant: str) -> str:
    return contestant.removesuffix(FP8_SUFFIX).removesuffix(GRAD_SUFFIX)


def uses_grad(contestant: str) -> bool:
    return contestant.endswith(GRAD_SUFFIX) or contestant.startswith(_GRAD_PEERS)


def compare(results: list[Result]) -> list[Result]:
    """Fill in our speed-up over each peer with the same counts and the same kind of gradient."""
    for ours in results:
        for peer in results:
            alike = peer.shape == ours.shape and peer.counts in (ours.counts, "dense")
            alike &= uses_grad(ours.contestant) == uses_grad(peer.contestant)
            if ours.ours and not peer.ours and alike and ours.step_ms and peer.step_ms:
                ours.speedup[peer.contestant] = peer.step_ms / ours.step_ms
    return results


def environment() -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "simd": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        **versions(),
    }
