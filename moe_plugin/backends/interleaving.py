"""Converts between fc1 with all gate rows first, and with gate and up in alternating blocks."""

from torch import Tensor


def interleaved(gate_first: Tensor, block: int, axis: int = 0) -> Tensor:
    blocks = gate_first.unflatten(axis, (2, -1, block))
    return blocks.transpose(axis, axis + 1).flatten(axis, axis + 2)


def gate_first(interleaved: Tensor, block: int, axis: int = 0) -> Tensor:
    blocks = interleaved.unflatten(axis, (-1, 2, block))
    return blocks.transpose(axis, axis + 1).flatten(axis, axis + 2)
