"""What changes while a CUDA graph is being captured: nothing may be copied from the host."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    return _is_gpu(device) and torch.cuda.is_current_stream_capturing()


@functools.cache  # `device.type` formats a new string at each call
def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def constant(values: Sequence[int], device: torch.device) -> Tensor:
    """As int64. In a graph, kernels write them: a replay would read freed host memory."""
    if not is_capturing(device):
        return torch.tensor(values, dtype=torch.int64, device=device)
    step = values[1] - values[0] if len(values) > 1 else 0
    result = torch.arange(len(values), device=device) * step + values[0]
    for index, value in enumerate(values):
        if value != values[0] + index * step:
            result[index].fill_(value)
    return result
