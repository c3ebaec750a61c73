"""fc1 with gate and up in alternating blocks of rows, as Transformer Engine's fused MLP wants it.

Our kernels take all gate rows first. They get a reordered copy, and their wgrad is reordered back.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moe_plugin.backends.interface import Destination, ExpertTensors, Projection, whole_tensors


def interleaved(gate_first: Tensor, block: int, axis: int = 0) -> Tensor:
    blocks = gate_first.unflatten(axis, (2, -1, block))
    return blocks.transpose(axis, axis + 1).flatten(axis, axis + 2)


def gate_first(interleaved: Tensor, block: int, axis: int = 0) -> Tensor:
    blocks = interleaved.unflatten(axis, (-1, 2, block))
    return blocks.transpose(axis, axis + 1).flatten(axis, axis + 2)


def for_kernels(fc1: Projection, block: int) -> Projection:
    def copy(tensors: ExpertTensors) -> Tensor:
        stacked = tensors if isinstance(tensors, Tensor) else torch.stack(tensors)
        return gate_first(stacked, block, 1)

    return Projection(copy(fc1.weight), None if fc1.bias is None else copy(fc1.bias))


@contextlib.contextmanager
def from_kernels(
    destinations: Sequence[Destination | None], block: int
) -> Iterator[list[Destination | None]]:
    """Buffers for fc1's wgrad, which go to the destinations on the way out, rounded once."""
    buffers = [each and Destination(_buffer_like(each.tensors), False) for each in destinations]
    yield buffers
    for destination, buffer in zip(destinations, buffers, strict=True):
        if destination and buffer:
            assert isinstance(buffer.tensors, Tensor)
            destination.receive(interleaved(buffer.tensors, block, 1))


def _buffer_like(tensors: ExpertTensors) -> Tensor:
    dtype = torch.promote_types(whole_tensors(tensors)[0].dtype, torch.float32)
    return tensors[0].new_empty((len(tensors), *tensors[0].shape), dtype=dtype)
