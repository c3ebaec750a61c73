"""The two rules that CUDA graphs impose on the backends.

During a capture, nothing may be copied from the host. And memory that we cache must not come from
a graph's memory pool.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def is_capturing(device: torch.device) -> bool:
    return _is_gpu(device) and torch.cuda.is_current_stream_capturing()


@functools.cache  # `device.type` formats a new string at each call
def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def constant(values: Sequence[int], device: torch.device) -> Tensor:
    """The values as int64. In a graph, kernels write them, as a copy would read freed memory."""
    if not is_capturing(device):
        return torch.tensor(values, dtype=torch.int64, device=device)
    step = values[1] - values[0] if len(values) > 1 else 0
    result = torch.arange(len(values), device=device) * step + values[0]
    for index, value in enumerate(values):
        if value != values[0] + index * step:
            result[index].fill_(value)
    return result


def outside_graph_pools(allocate: Callable[[], T], device: torch.device) -> T:
    """Call `allocate`, which makes tensors that will be cached. No capture may be under way.

    `torch.compile(mode="reduce-overhead")` sends allocations to its graphs' pool during warm-up
    too, and raises if any but the outputs survive. PyTorch routes allocations to a pool by thread,
    so this runs on a new thread, with the caller's stream.
    """
    stream = torch.cuda.current_stream(device) if _is_gpu(device) else None

    def on_the_callers_stream() -> T:
        if stream is not None:
            torch.cuda.set_stream(stream)
        return allocate()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_the_callers_stream).result()
