"""LoRA: a projection whose weight is W + B·A, computed without ever forming that sum.

For rows x of one expert, and the gradient g of the projection's output:

    t = x · Aᵀ     output += t · Bᵀ       dB = gᵀ · t
    u = g · B      dx     += u · A        dA = uᵀ · x

t and u are only as wide as the rank. The products that are added are further steps in the sums of
the GEMMs that read W, so they are rounded with them, once.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moe_plugin.backends.interface import (
    Destination,
    Factors,
    Groups,
    Kernels,
    LowRankTerm,
    ProjectionDestinations,
    WgradOperands,
)
from moe_plugin.backends.interleaving import gate_first, interleaved
from moe_plugin.backends.rows import PlainRows


class NarrowKernels(Kernels[Groups, PlainRows, Tensor], Protocol):
    """What `Kernels` also have if they accept a problem with `ranks`.

    Factors reach them stacked, contiguous and in the layer's dtype, and r is the rank after padding
    with zeros to a multiple of `rank_multiple`. K is the width of x, of h or of a.
    """

    rank_multiple: int

    def narrow(self, groups: Groups, rows: PlainRows, factor: Tensor) -> Tensor:
        """`[R, K]` rows times the transpose of an `[E, r, K]` factor. Padding is unspecified."""


class LowRank(NamedTuple):
    """One projection's factors, during one pass."""

    kernels: NarrowKernels
    groups: Groups
    factors: Factors
    interleave: int | None  # of B's rows, which are in the order of W's

    def forward(self, x: PlainRows) -> LowRankTerm:
        return LowRankTerm(self._t(x), self._prepared(self._b(), rank_axis=-1))

    def dgrad(self, g: PlainRows) -> LowRankTerm:
        u = self.kernels.narrow(self.groups, g, self._prepared(self._b().mT, rank_axis=-2))
        return LowRankTerm(u, self._prepared(self.factors.a, rank_axis=-2))

    def gradients(self, x: PlainRows, t: Tensor | None, g: PlainRows, u: Tensor) -> Factors:
        """t is computed again if forward did not keep it."""
        a, b = self.factors
        da = self._summed(u, x, like=a)
        db = self._summed(self._t(x) if t is None else t, g, like=b).mT
        return Factors(
            da, interleaved(db, self.interleave, db.dim() - 2) if self.interleave else db
        )

    def _t(self, x: PlainRows) -> Tensor:
        a = self._prepared(self.factors.a, rank_axis=-2)
        return self.kernels.narrow(self.groups, x, a)

    def _b(self) -> Tensor:
        b = self.factors.b
        return gate_first(b, self.interleave, b.dim() - 2) if self.interleave else b

    def _prepared(self, factor: Tensor, rank_axis: int) -> Tensor:
        """With one copy at most, which is small beside the rows and does not outlive the pass."""
        problem, rank = self.kernels.problem, factor.shape[rank_axis]
        shape = [problem.num_experts, *factor.shape[-2:]]
        shape[rank_axis] = padded_rank(rank, self.kernels.rank_multiple)
        if [*factor.shape] == shape and factor.dtype == problem.dtype and factor.is_contiguous():
            return factor
        allocate = factor.new_empty if shape[rank_axis] == rank else factor.new_zeros
        prepared = allocate(shape, dtype=problem.dtype)
        prepared.narrow(rank_axis, 0, rank).copy_(factor)
        return prepared

    def _summed(self, narrow: Tensor, wide: PlainRows, like: Tensor) -> Tensor:
        """A factor that the experts share gets their sum, which is rounded afterwards."""
        shape = self.kernels.problem.num_experts, narrow.shape[1], wide.shape[1]
        sums = narrow.new_empty(shape, dtype=torch.promote_types(narrow.dtype, torch.float32))
        into = ProjectionDestinations(Destination(sums, accumulate=False))
        self.kernels.wgrad(self.groups, WgradOperands("narrow_wgrad", narrow, wide), into)
        each = sums[:, : self.factors.rank]
        return (each if like.dim() == 3 else each.sum(0)).to(like.dtype)


def padded_rank(rank: int, multiple: int) -> int:
    return rank + -rank % multiple
