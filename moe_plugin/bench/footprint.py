"""What a step takes besides time: memory, traffic, launches and a backend."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, distributed
from torch.autograd import DeviceType, profiler

from moe_plugin.backends import step
from moe_plugin.bench.timing import Step, unmarked
from moe_plugin.installed import current_device


class Allocated(NamedTuple):
    """Bytes beyond those that were in use before a call."""

    held: int  # when it returned, by its result or otherwise
    peak: int


def allocated(function: Callable[[], Any], device: torch.device) -> Allocated:
    """Asks the allocator, which also sees what is kept without `save_for_backward`."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _result = function()
        held, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        return Allocated(held - before, peak - before)
    with profiler.profile(profile_memory=True) as profile:
        _result = function()
    changes = [event for event in _events(profile) if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    levels = list(accumulate((event.nbytes() for event in changes), initial=0))
    return Allocated(levels[-1], max(levels))


def peak_bytes(run: Step) -> int:
    return allocated(lambda: run(unmarked), current_device()).peak


def backend(function: Callable[[], Any]) -> str:
    """The one that the call runs on. `auto` may choose differently for each owner of weights."""
    with mock.patch.object(step, "forward", wraps=step.forward) as forward:
        function()
    return forward.call_args.args[0].name


def sent_bytes(function: Callable[[], Any], device: torch.device) -> int:
    """What the average rank gives to the others, by the two collectives of a dispatcher."""
    from megatron.core.tensor_parallel import mappings

    exchange, gather = distributed.all_to_all_single, mappings.dist_all_gather_func
    sizes = []

    def counted_exchange(
        output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, **more: Any
    ) -> Any:
        leaving = len(input) - int(input_split_sizes[more["group"].rank()])
        sizes.append(leaving * input.shape[1:].numel() * input.itemsize)
        return exchange(output, input, output_split_sizes, input_split_sizes, **more)

    def counted_gather(output: Tensor, input: Tensor, **more: Any) -> Any:
        sizes.append(output.nbytes - input.nbytes)
        return gather(output, input, **more)

    with (
        mock.patch.object(distributed, "all_to_all_single", counted_exchange),
        mock.patch.object(mappings, "dist_all_gather_func", counted_gather),
    ):
        function()
    total = torch.tensor(sum(sizes), device=device)
    distributed.all_reduce(total)
    return int(total) // distributed.get_world_size()


def launches(function: Callable[[], Any]) -> int | None:
    """Kernels, copies and fills on the GPU, or None if the profiler cannot see it.

    The profiler slows every later launch of the process, so call this after all timing.
    """
    with profiler.profile(use_device="cuda", use_kineto=True) as profile:
        function()
    on_gpu = [event for event in _events(profile) if event.device_type() == DeviceType.CUDA]
    return sum(not event.is_user_annotation() for event in on_gpu) or None


def _events(profile: Any) -> list[Any]:
    return profile.kineto_results.events()
