"""The FP8 recipes, and how blockwise FP8 operands lie in memory.

A matrix is cut into blocks of 128 by 128, padded with zeros. Each expert's rows start a new tile of
128 rows, and gate and up each start a new block of columns, so no scale serves two of either.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 128

BLOCKWISE = ("blockwise", "blockwise_hybrid")
# The others are Transformer Engine's alone.
RECIPES = (*BLOCKWISE, "tensorwise", "tensorwise_hybrid", "mxfp8", "mxfp8_hybrid", "nvfp4")


def is_hybrid(recipe: str | None) -> bool:
    """Whether gradients take E5M2. All else is E4M3."""
    return recipe is not None and recipe.endswith("_hybrid")


def format_of(recipe: str | None, gradient: bool) -> torch.dtype:
    return torch.float8_e5m2 if gradient and is_hybrid(recipe) else torch.float8_e4m3fn


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


class Blocks(NamedTuple):
    """`data * scales[..., None]`. A GEMM sums along the last axis, as FP8 tensor cores require."""

    data: Tensor  # [row tiles, halves, column blocks, 128, 128]
    scales: Tensor  # the same less the last axis, in fp32; a weight has one for a block, not 128


class GroupedTensor(NamedTuple):
    """Rows sorted by expert, quantised for the GEMMs that read them. Tiles beyond the last
    expert's are unspecified."""

    offsets: Tensor  # expert e has the row tiles from offsets[e] to offsets[e + 1]
    rowwise: Blocks | None  # for a forward or a dgrad: 128 columns of a row share a scale
    columnwise: Blocks | None  # for a wgrad: each block transposed, and quantised anew
    original: Any  # rows, `Gathered` or None. For the bias's gradients, which are not quantised

    def for_wgrad(self, bias: bool) -> "GroupedTensor":
        """A view of what a wgrad reads, so that the rest can be freed."""
        return self._replace(rowwise=None, original=self.original if bias else None)

    def buffers(self) -> list[Tensor]:
        blocks = (*(self.rowwise or ()), *(self.columnwise or ()))
        return [self.offsets, *blocks, *buffers_of(self.original)]

    def map(self, function: Callable[[Tensor], Tensor]) -> "GroupedTensor":
        rowwise, columnwise = (
            blocks and Blocks(*map(function, blocks)) for blocks in (self.rowwise, self.columnwise)
        )
        original = None if self.original is None else function(self.original)
        return GroupedTensor(function(self.offsets), rowwise, columnwise, original)


Rows = Tensor | GroupedTensor  # what a GEMM takes: the first, unless the layer runs in FP8


def buffers_of(rows: Any) -> list[Tensor]:
    return [rows] if isinstance(rows, Tensor) else rows.buffers() if rows else []


def for_wgrad(rows: Any, bias: bool) -> Any:
    return rows if isinstance(rows, Tensor) else rows.for_wgrad(bias)
