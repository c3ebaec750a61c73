"""The host's share of a step on the GPU backends, measured with no GPU.

Everything runs as for an H100, down to a driver that does nothing. The loop runs on the CPU, at
sizes that leave it little but its own overhead.
"""

import dataclasses
import functools
import statistics

import torch

from moe_plugin.bench import contestants
from moe_plugin.bench.idle_gpu import IdleGpu, idle_gpu
from moe_plugin.bench.measure import autograd_step
from moe_plugin.bench.peers import Experts
from moe_plugin.bench.results import Result, Task
from moe_plugin.bench.shapes import Shape
from moe_plugin.bench.timing import Timed, time_in_turns, unmarked
from moe_plugin.bench.worker import attempt
from moe_plugin.bench.workload import Workload
from moe_plugin.errors import SettingError

_SAMPLES = 30  # for each of `--repeats`: a step is short, and the scheduler disturbs many
_CPU = torch.device("cpu")


def race(task: Task) -> list[Result]:
    gpu = idle_gpu()
    work = _workload(task.shape, 256, task.dtype)  # one whole tile wide
    runnable = [n for n in contestants.runnable_backends(work.problem) if n in gpu.backends]
    backends = task.backends or runnable
    if not backends or not set(backends) <= set(runnable):
        raise SettingError(
            f"--mode host cannot stub --backend {' '.join(backends) or 'cuda or triton'}; install "
            f"Triton or NVRTC, and name only GPU backends (here: {', '.join(runnable) or 'none'})."
        )
    experts = {name: (contestants.build_experts(name, work), work) for name in backends}
    if task.peers != []:
        # A CPU takes a slow path for products in half precision, which a GPU's host does not.
        small = _workload(task.shape, 16, torch.float32)
        experts["loop"] = contestants.build_experts("loop", small), small
    timed = [
        Timed(name, functools.partial(autograd_step, layer, data, data.balanced))
        for name, (layer, data) in experts.items()
    ]
    time_in_turns(timed, _SAMPLES * task.repeats, _CPU)

    host_ms = {each.name: statistics.median(each.host) for each in timed if not each.failure}
    results = [
        Result(task.name, "balanced", each.name, each.failure, host_ms=host_ms.get(each.name))
        for each in timed
    ]
    for result in results:
        if (name := result.contestant) in backends and result.failure is None:
            count = functools.partial(_count, result, gpu, *experts[name])
            result.failure = attempt(name, count)
            if "loop" in host_ms:
                result.speedup["loop"] = host_ms["loop"] / host_ms[name]
    return results


def _workload(shape: Shape, width: int, dtype: torch.dtype) -> Workload:
    sizes = {"hidden_size": width, "ffn_hidden_size": width, "rows": 2 * shape.num_experts}
    return Workload(dataclasses.replace(shape, **sizes), dtype, _CPU)  # type: ignore[arg-type]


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
