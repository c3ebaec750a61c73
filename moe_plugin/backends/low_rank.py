"""LoRA: a projection whose weight is W + B·A, computed without ever forming that sum.

For rows x of one expert, and the gradient g of the projection's output:

    t = x · Aᵀ     output += t · Bᵀ       dB = gᵀ · t
    u = g · B      dx     += u · A        dA = uᵀ · x

t and u are only as wide as the rank. The products that are added are further steps in the sums of
the GEMMs that read W, so they are rounded with them, once.
"""

from typing import NamedTuple, Protocol, cast

from torch import Tensor

from moe_plugin.backends.interface import AnyKernels, Factors, Groups, LowRankTerm, Problem, Weights
from moe_plugin.backends.interleaving import gate_first, interleaved
from moe_plugin.backends.rows import Gathered, Rows


class NarrowKernels(Protocol):
    """What `Kernels` also have if they accept a problem with `ranks`.

    Factors reach them stacked, contiguous and in the layer's dtype, and r is the rank after padding
    with zeros to a multiple of `rank_multiple`. K is the width of x, of h or of a.
    """

    problem: Problem
    rank_multiple: int

    def narrow(self, groups: Groups, rows: Tensor | Gathered, factor: Tensor) -> Tensor:
        """`[R, K]` rows times the transpose of an `[E, r, K]` factor. Padding is unspecified."""

    def narrow_wgrad(self, groups: Groups, narrow: Tensor, wide: Tensor | Gathered) -> Tensor:
        """narrowᵀ · wide over each expert's rows, as `[E, r, K]` and not rounded below fp32."""


class LowRank(NamedTuple):
    """One projection's factors, during one pass."""

    kernels: NarrowKernels
    groups: Groups
    factors: Factors
    interleave: int | None  # of B's rows, which are in the order of W's

    @classmethod
    def of(
        cls, kernels: AnyKernels, groups: Groups, weights: Weights
    ) -> tuple["LowRank | None", "LowRank | None"]:
        """fc1's and fc2's."""
        narrow, fc1, fc2 = cast(NarrowKernels, kernels), weights.fc1.factors, weights.fc2.factors
        return (
            fc1 and cls(narrow, groups, fc1, kernels.problem.interleave),
            fc2 and cls(narrow, groups, fc2, None),
        )

    def forward(self, x: Rows) -> LowRankTerm:
        return LowRankTerm(self._t(x), self._prepared(self._b(), rank_axis=-1))

    def dgrad(self, g: Rows) -> LowRankTerm:
        u = self.kernels.narrow(self.groups, _plain(g), self._prepared(self._b().mT, rank_axis=-2))
        return LowRankTerm(u, self._prepared(self.factors.a, rank_axis=-2))

    def gradients(self, x: Rows, t: Tensor | None, g: Rows, u: Tensor) -> Factors:
        """t is computed again if forward did not keep it."""
        a, b = self.factors
        da = self._summed(u, x, like=a)
        db = self._summed(self._t(x) if t is None else t, g, like=b).mT
        return Factors(
            da, interleaved(db, self.interleave, db.dim() - 2) if self.interleave else db
        )

    def _t(self, x: Rows) -> Tensor:
        a = self._prepared(self.factors.a, rank_axis=-2)
        return self.kernels.narrow(self.groups, _plain(x), a)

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

    def _summed(self, narrow: Tensor, wide: Rows, like: Tensor) -> Tensor:
        """A factor that the experts share gets their sum, which is rounded afterwards."""
        each = self.kernels.narrow_wgrad(self.groups, narrow, _plain(wide))[:, : self.factors.rank]
        return (each if like.dim() == 3 else each.sum(0)).to(like.dtype)


def padded_rank(rank: int, multiple: int) -> int:
    return rank + -rank % multiple


def _plain(rows: Rows) -> Tensor | Gathered:
    assert isinstance(rows, Tensor | Gathered), "FP8 refuses a problem with ranks"
    return rows
