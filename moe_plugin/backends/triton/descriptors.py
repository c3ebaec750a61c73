"""Tensor descriptors that cost little to make.

Triton takes longer to check a descriptor than to launch a kernel. So each layout is checked once,
and becomes a class whose instances add only a tensor. The driver checks that tensor's address.
"""

import functools

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_plugin.backends.fp8 import BLOCK
from moe_plugin.backends.gpu.limits import MAX_ROWS


class Descriptor(TensorDescriptor):
    """A subclass has one dtype and one block, which is all that Triton compiles into a kernel."""

    def __init__(self, base: Tensor) -> None:
        self.base = base


@functools.cache
def of_rows(
    dtype: torch.dtype, columns: int, block: tuple[int, int], halves: int = 1
) -> type[Descriptor]:
    """Ragged, over one of the `halves` of a contiguous matrix with any number of rows."""
    rows = torch.empty((MAX_ROWS, halves * columns), dtype=dtype, device="meta")
    return _class_of(create_ragged_descriptor(rows[:, :columns], block))


@functools.cache
def of_experts(
    dtype: torch.dtype,
    size: torch.Size,
    step: int,
    extent: int,
    halves: int,
    block: tuple[int, ...],
) -> type[Descriptor]:
    """Over `[expert, half, row, column]`, without the half if `block` has no size for it."""
    rows, columns = size[-2:]
    stride = step // dtype.itemsize if extent > 1 else rows * columns
    shape = [extent, *[halves, rows // halves, columns][-len(block) :]]
    strides = [stride, *[rows // halves * columns, columns, 1][-len(block) :]]
    return _class_of(TensorDescriptor(_no_storage(dtype), shape, strides, [1, *block]))


@functools.cache
def of_blocks(dtype: torch.dtype, lines: int) -> type[Descriptor]:
    """Of one FP8 block. An instance that has more sets its own `shape`."""
    shape, strides = [1, BLOCK, BLOCK], [BLOCK**2, BLOCK, 1]
    return _class_of(TensorDescriptor(_no_storage(dtype), shape, strides, [1, lines, BLOCK]))


def _no_storage(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="meta")


def _class_of(checked: TensorDescriptor) -> type[Descriptor]:
    return type("Descriptor", (Descriptor,), vars(checked))
