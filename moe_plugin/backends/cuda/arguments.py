"""Packs a kernel's one parameter as the C++ compiler lays its struct out.

A struct that holds a tensor map is aligned to 64 bytes. A parameter is therefore a sequence of
pieces that each fill a multiple of that: a matrix, or the plain fields up to the end of a struct.
"""

import functools
import struct
from typing import Self

import torch
from torch import Tensor

from moe_plugin.backends.cuda.driver import TENSOR_MAP_BYTES, Driver, TensorMap
from moe_plugin.backends.cuda.tiles import ROW_BYTES
from moe_plugin.backends.gpu.slots import Slots

_ALIGNMENT = 64
_REACH = 2**30  # see `RowMatrix` in kernels/operands.cuh
_CACHED = 4096  # matrices: the allocator hands out the same addresses step after step


class Arguments:
    def __init__(self, encoder: Driver | None = None) -> None:
        """Without an `encoder`, tensor maps are left blank."""
        self.encoder = encoder
        self.data = b""
        self.tensors: list[Tensor | None] = []  # temporaries must outlive the launch

    def packed(self) -> bytes:
        return self.data

    def fields(self, pointers: tuple[Tensor | None, ...], kinds: str = "", *values: float) -> Self:
        """Pointers, then values of these `struct` kinds."""
        self.tensors += pointers
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in pointers]
        self.data += _layout(kinds, len(pointers)).pack(*addresses, *values)
        return self

    def row_matrix(
        self, matrix: Tensor, box_rows: int, halves: int = 1, source: Tensor | None = None
    ) -> Self:
        """A `RowMatrix` for each of `halves` equal runs of columns."""
        self.tensors += matrix, source
        dtype, address, stride = matrix.dtype, matrix.data_ptr(), matrix.shape[1]
        row_map = 0 if source is None else source.data_ptr()
        self.data += _row_matrices(self.encoder, dtype, address, stride, box_rows, halves, row_map)
        return self

    def expert_matrices(self, slots: Slots | None, box_rows: int) -> Self:
        if slots is None:
            self.data += _matrix(None, None, "QQqii", 0, 0, 0, 0, 0)
            return self
        base, _, coordinates, step, extent, _ = slots
        self.tensors += base, coordinates
        place = (base.dtype, base.data_ptr(), base.shape, coordinates.data_ptr(), step, extent)
        self.data += _expert_matrices(self.encoder, *place, box_rows)
        return self

    def gemm_fields(self, vectors: Slots | None, plan: Tensor, kinds: str, *values: int) -> Self:
        """What follows a GEMM's matrices: `ExpertVectors`, then a `Schedule` and any more."""
        base, distances = (None, None) if vectors is None else vectors[:2]
        return self.fields((base, distances, plan), kinds, *values)


@functools.cache
def _layout(kinds: str, pointers: int = 0) -> struct.Struct:
    kinds = "Q" * pointers + kinds
    return struct.Struct(f"{kinds}{-struct.calcsize(kinds) % _ALIGNMENT}x")


@functools.lru_cache(_CACHED)
def _row_matrices(
    encoder: Driver | None,
    dtype: torch.dtype,
    address: int,
    stride: int,
    box_rows: int,
    halves: int,
    source: int,
) -> bytes:
    columns, pitch = stride // halves, stride * dtype.itemsize
    sizes = (columns, _REACH, _REACH + 1, _REACH + 1)
    # _REACH steps of the last stride make 2^64 - _REACH * pitch, and addresses wrap.
    strides = (pitch, pitch, 2**64 // _REACH - pitch)
    starts = range(address, address + pitch, pitch // halves)
    tensors = [TensorMap(dtype, start, sizes, strides, _box(dtype, box_rows)) for start in starts]
    return b"".join(
        _matrix(encoder, t, "QiiQ", t.address, columns, stride, source) for t in tensors
    )


@functools.lru_cache(_CACHED)
def _expert_matrices(
    encoder: Driver | None,
    dtype: torch.dtype,
    address: int,
    shape: torch.Size,
    coordinates: int,
    step: int,
    extent: int,
    box_rows: int,
) -> bytes:
    rows, columns = shape[-2:]
    pitch = columns * dtype.itemsize
    step = step if extent > 1 else rows * pitch
    sizes, strides = (columns, rows, extent, 1), (pitch, step, step)
    tensor = TensorMap(dtype, address, sizes, strides, _box(dtype, box_rows))
    fields = (address, coordinates, step // dtype.itemsize, rows, columns)
    return _matrix(encoder, tensor, "QQqii", *fields)


def _matrix(encoder: Driver | None, tensor: TensorMap | None, kinds: str, *fields: int) -> bytes:
    encoded = encoder.encode(tensor) if encoder and tensor else bytes(TENSOR_MAP_BYTES)
    return encoded + _layout(kinds).pack(*fields)


def _box(dtype: torch.dtype, rows: int) -> tuple[int, ...]:
    return ROW_BYTES // dtype.itemsize, rows, 1, 1
