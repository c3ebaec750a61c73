"""Weights that stay as a checkpoint stores them: packed into 8 or 4 bits, or transposed.

No GEMM reads these. Before each GEMM, the experts that have rows are decoded into a temporary
buffer, in the layer's dtype and order. A packed element is worth its code times its block's scale,
multiplied in fp32 and rounded once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = "e4m3"  # one code in a byte
E2M1 = "e2m1"  # two codes in a byte, the first in the low four bits


class Storage(NamedTuple):
    """How both of a layer's weights are stored."""

    codes: str | None = None  # `E4M3` or `E2M1`, or None for ordinary floating-point numbers
    block_rows: int = 1  # The elements of a block share a scale.
    block_columns: int = 1
    transposed: bool = False  # to `[in, out]`, which packed weights never are

    def layout(
        self, rows: int, columns: int, halves: int = 1, interleave: int | None = None
    ) -> "Layout":
        """Gate and up are quantised apart, so a block is never taller than one of the `halves`."""
        storage = self._replace(block_rows=min(self.block_rows, rows // halves))
        return Layout(rows, columns, interleave or 0, *storage)


MXFP4 = Storage(E2M1, block_columns=32)
BLOCK_FP8 = Storage(E4M3, block_rows=128, block_columns=128)


class Layout(NamedTuple):
    """The `Storage` of one matrix, which is `[rows, columns]` once it is decoded."""

    rows: int
    columns: int
    interleave: int  # Gate and up are stored in alternating runs of so many rows, unless it is 0.
    codes: str | None
    block_rows: int
    block_columns: int
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def data_shape(self) -> tuple[int, int]:
        if self.transposed:
            return self.columns, self.rows
        return self.rows, self.columns // 2 if self.codes == E2M1 else self.columns

    @property
    def scales_shape(self) -> tuple[int, int]:
        """The last block of each row and column may be partial."""
        return -(-self.rows // self.block_rows), -(-self.columns // self.block_columns)


class Packed(NamedTuple):
    """Stands for a weight in a `Projection`. Both tensors are frozen."""

    data: Tensor  # [E, *data_shape], whose last axis may be split in two
    scales: Tensor


@dataclass(frozen=True)
class StoredWeight:
    """One projection's weights, on their way to a GEMM that decodes them as it needs them."""

    data: Tensor  # [E, *data_shape]. Codes may have any dtype of one byte.
    scales: Tensor | None  # [E, *scales_shape]. Those of one byte are E8M0, whatever their dtype.
    layout: Layout

    def to(self, device: torch.device) -> "StoredWeight":
        scales = None if self.scales is None else self.scales.to(device)
        return StoredWeight(self.data.to(device), scales, self.layout)
