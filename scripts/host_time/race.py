"""The host's share of a step on the GPU backends, measured with no GPU.

Everything runs as for an H100, down to a driver that does nothing. The loop runs on the CPU, at
sizes that leave it little but its own overhead.
"""

import dataclasses
import functools

import torch

from moe_plugin.bench import contestants
from moe_plugin.bench.contestants.peers import Experts
from moe_plugin.bench.modes.experts import autograd_step
from moe_plugin.bench.results import Result, Task
from moe_plugin.bench.shapes import Shape
from moe_plugin.bench.timing import Mark, Timed, time_in_turns, unmarked
from moe_plugin.bench.worker import attempt
from moe_plugin.bench.workload import Workload
from moe_plugin.errors import SettingError
from moe_plugin.layer.grouped_linear import LAYOUTS
from scripts.host_time.idle_gpu import IdleGpu, idle_gpu
from scripts.host_time.under_ddp import layer_under_ddp

_SAMPLES = 10  # for each of `--repeats`: a step is short, and the scheduler disturbs many
_STEPS = 10  # back to back, as in a sample on a GPU
_FLUSHED_BYTES = 32 * 2**20  # far more than a core's own caches hold
_CPU = torch.device("cpu")


def race(task: Task) -> list[Result]:
    gpu = idle_gpu()
    work = _workload(task.shape, 256, task.dtype, task.layout)  # one whole tile wide
    runnable = [n for n in contestants.runnable_backends(work.problem) if n in gpu.backends]
    backends = task.backends or runnable
    if not backends or not set(backends) <= set(runnable):
        raise SettingError(
            f"--mode host cannot stub --backend {' '.join(backends) or 'cuda or triton'}; install "
            f"Triton or NVRTC, and name only GPU backends (here: {', '.join(runnable) or 'none'})."
        )
    experts = {name: (contestants.build_experts(name, work), work) for name in backends}
    for layout in LAYOUTS if "ddp" in (task.peers or ()) else ():
        # With a few narrow tokens, the router's arithmetic on the CPU takes next to no time.
        narrow = _workload(task.shape, 64, task.dtype, layout, rows=8)
        experts[f"ddp_{layout}"] = layer_under_ddp(backends[0], narrow), narrow
    if "triton_dispatch" in (task.peers or ()):
        experts["triton_dispatch"] = contestants.build_experts("triton_dispatch", work), work
    if task.peers is None or "loop" in task.peers:
        # A CPU takes a slow path for products in half precision, which a GPU's host does not.
        small = _workload(task.shape, 16, torch.float32)
        experts["loop"] = contestants.build_experts("loop", small), small
    ballast = torch.zeros(_FLUSHED_BYTES, dtype=torch.uint8)
    timed = [Timed(name, functools.partial(_sample, ballast, *experts[name])) for name in experts]
    time_in_turns(timed, _SAMPLES * task.repeats, _CPU)

    results = {each.name: Result(task.name, "balanced", each.name, each.failure) for each in timed}
    for each in timed:
        if each.failure is None:
            laps, result = each.lap_ms(), results[each.name]
            result.host_ms, result.cold_host_ms = laps["warm"] / _STEPS, laps["cold"]
    loop_ms = results["loop"].host_ms if "loop" in results else None
    for name in backends:
        if (result := results[name]).host_ms is not None:
            result.failure = attempt(name, functools.partial(_count, result, gpu, *experts[name]))
            if loop_ms is not None:
                result.speedup["loop"] = loop_ms / result.host_ms
    return [*results.values()]


def _sample(ballast: torch.Tensor, experts: Experts, work: Workload, mark: Mark) -> None:
    """The host's time depends on what its caches hold, so both extremes are timed."""
    ballast.add_(1)
    mark("flush")
    autograd_step(experts, work, work.balanced, unmarked)
    mark("cold")
    for _ in range(_STEPS):
        autograd_step(experts, work, work.balanced, unmarked)
    mark("warm")


def _workload(
    shape: Shape, width: int, dtype: torch.dtype, layout: str = "stacked", rows: int = 0
) -> Workload:
    sizes = {"hidden_size": width, "ffn_hidden_size": width, "rows": rows or 2 * shape.num_experts}
    return Workload(dataclasses.replace(shape, **sizes), dtype, _CPU, layout=layout)  # type: ignore[arg-type]


def _count(result: Result, gpu: IdleGpu, experts: Experts, work: Workload) -> None:
    launches, kernels = gpu.launches, gpu.kernels_loaded
    autograd_step(experts, work, work.balanced, unmarked)
    result.launches = gpu.launches - launches
    # Triton would specialise on an integer that is 1, or a multiple of 16.
    for rows in (1, 16, 17, 129, 1024):
        other = Workload(dataclasses.replace(work.shape, rows=rows), work.dtype, _CPU)
        for counts in (other.balanced, other.skewed):
            autograd_step(experts, other, counts, unmarked)
    result.compilations = gpu.kernels_loaded - kernels
