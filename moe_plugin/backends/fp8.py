"""The FP8 recipes, and how blockwise FP8 operands lie in memory.

A matrix is cut into blocks of 128 by 128, padded with zeros. Each expert's rows start a new tile of
128 rows, and gate and up each start a new block of columns, so no scale serves two of either.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.errors import require_choice

BLOCK = 128

# The values of the option `fp8`. Only Transformer Engine has those that are not blockwise.
BLOCKWISE = ("blockwise", "blockwise_hybrid")
RECIPES = (*BLOCKWISE, "tensorwise", "tensorwise_hybrid", "mxfp8", "mxfp8_hybrid", "nvfp4")


@dataclass(frozen=True)
class Recipe:
    """How the operands of the six GEMMs are quantised."""

    scaling: str  # Megatron's name for which elements share a scale
    hybrid: bool  # Gradients take E5M2, and everything else E4M3.

    @staticmethod
    @functools.cache
    def named(name: str | None) -> "Recipe | None":
        require_choice("fp8", name, (*RECIPES, None))
        if name is None:
            return None
        return Recipe(name.removesuffix("_hybrid"), name.endswith("_hybrid"))

    @property
    def name(self) -> str:
        return f"{self.scaling}_hybrid" if self.hybrid else self.scaling

    @property
    def is_blockwise(self) -> bool:
        return self.scaling == "blockwise"

    def dtype_of(self, gradient: bool) -> torch.dtype:
        return torch.float8_e5m2 if gradient and self.hybrid else torch.float8_e4m3fn


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


class QuantisedTensor(NamedTuple):
    """Rows or weights, worth `data * scales[..., None]`.

    A GEMM sums along the last axis, as FP8 tensor cores require.
    """

    data: Tensor  # [row tiles, halves, column blocks, 128, 128]
    scales: Tensor  # fp32, with one for each line of a block of rows, or for a block of a weight
