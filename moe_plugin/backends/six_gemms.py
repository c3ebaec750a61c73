"""The engine of our own backends: a step as six grouped GEMMs, on any `Kernels`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from moe_plugin.backends import interleaving
from moe_plugin.backends.engine import Destinations, Wanted
from moe_plugin.backends.fp8 import Blocks, GroupedTensor, Rows, buffers_of, for_wgrad
from moe_plugin.backends.interface import (
    Gathered,
    Groups,
    Kernels,
    Mover,
    Problem,
    Projection,
    RowMap,
    Weights,
)


class Memo(NamedTuple):
    weights: Weights
    wanted: Wanted
    groups: Groups
    keeps_tokens: bool  # in place of x


class Wgrad(NamedTuple):
    engine: "SixGemms"
    groups: Groups
    probs: Tensor
    dy: Rows | None  # None if fc2 is frozen, as is a
    a: Rows | None
    dh: Rows | None  # None if fc1 is, as is x
    x: Any  # `Gathered`, if routing keeps only the tokens

    def operands(self) -> list[Tensor]:
        plan = [field for field in vars(self.groups).values() if isinstance(field, Tensor)]
        return [buffer for rows in self[2:] for buffer in buffers_of(rows)] + plan

    def run(self, into: Destinations) -> None:
        kernels, block = self.engine.kernels, self.engine.problem.interleave
        if any(into[1]):
            kernels.wgrad(self.groups, self.dy, self.a, self.probs, *into[1])
        if not any(into[0]):
            return
        x = self.x
        if isinstance(x, Gathered):
            x = self.engine.operand(self.groups, x, gradient=False, wgrad=True, rowwise=False)
        if block is None:
            kernels.wgrad(self.groups, self.dh, x, None, *into[0])
        else:
            with interleaving.from_kernels(into[0], block) as buffers:
                kernels.wgrad(self.groups, self.dh, x, None, *buffers)


class SixGemms:
    deterministic = takes_gathered = True

    def __init__(self, name: str, problem: Problem, kernels: Kernels) -> None:
        self.name, self.problem, self.kernels = name, problem, kernels
        self.counts_on_device = self.capturable = kernels.counts_on_device
        self.mover: Mover = kernels

    def forward(
        self, x: Tensor | Gathered, probs: Tensor, counts: Tensor, weights: Weights, wanted: Wanted
    ) -> tuple[Tensor, Sequence[Tensor], Memo]:
        kernels, keeps_x = self.kernels, wanted.backward and wanted.fc1
        groups = kernels.group(counts, x.shape[0])
        # With one slot a token, the quantised rows are smaller than the tokens.
        keeps_tokens = isinstance(x, Gathered) and not (
            self.problem.fp8 and x.shape[0] <= len(x.tokens)
        )
        rows = self.operand(groups, x, gradient=False, wgrad=keeps_x and not keeps_tokens)
        fc1, fc2 = weights
        h, a = kernels.fc1_forward(groups, rows, probs, self.weights_for("fc1_forward", fc1))
        y = kernels.fc2_forward(groups, a, probs, self.weights_for("fc2_forward", fc2))
        kept = buffers_of(for_wgrad(x if keeps_tokens else rows, bias=False)) if keeps_x else ()
        return y, (groups.counts, probs, h, *kept), Memo(weights, wanted, groups, keeps_tokens)

    def restore(
        self, x: Any, probs: Tensor, counts: Tensor, weights: Weights, wanted: Wanted, h: Tensor
    ) -> tuple[Sequence[Tensor], Memo]:
        """What `forward` returned for backward, for a caller that has kept only h."""
        groups = self.kernels.group(counts, x.shape[0])
        if wanted.fc1 and isinstance(x, Tensor):
            x = self.operand(groups, x, gradient=False, wgrad=True, rowwise=False)
        kept = buffers_of(for_wgrad(x, bias=False)) if wanted.fc1 else ()
        memo = Memo(weights, wanted, groups, isinstance(x, Gathered))
        return (groups.counts, probs, h, *kept), memo

    def backward(
        self, memo: Memo, dy: Tensor | Gathered, saved: Sequence[Tensor], into: Destinations | None
    ) -> tuple[Tensor | None, Tensor, Wgrad | None]:
        kernels, ((fc1, fc2), wanted, groups, keeps_tokens) = self.kernels, memo
        counts, probs, h, *kept = saved
        if counts is not groups.counts:
            groups = kernels.group(counts, h.shape[0])
        rows = self.operand(groups, dy, gradient=True, wgrad=wanted.fc2)
        dh, a, dp = kernels.fc2_dgrad(groups, rows, h, probs, self.weights_for("fc2_dgrad", fc2))
        dx = (
            kernels.fc1_dgrad(groups, dh, self.weights_for("fc1_dgrad", fc1)) if wanted.dx else None
        )

        x: Any = None
        if kept:
            x = Gathered(kept[0], RowMap(*kept[1:])) if keeps_tokens else kept_x(kept)
        for_fc2 = for_wgrad(rows, fc2.bias is not None), for_wgrad(a, bias=False)
        wgrad = Wgrad(
            *(self, groups, probs.detach()),
            *(for_fc2 if wanted.fc2 else (None, None)),
            *((for_wgrad(dh, fc1.bias is not None), x) if kept else (None, None)),
        )
        if into is None:
            return dx, dp, wgrad
        wgrad.run(into)
        return dx, dp, None

    def operand(
        self, groups: Groups, rows: Any, gradient: bool, wgrad: bool, rowwise: bool = True
    ) -> Any:
        if isinstance(rows, Gathered) and not self.kernels.fuses_gather:
            rows = self.kernels.gather(*rows)
        return self.kernels.operand(groups, rows, gradient, wgrad, rowwise)

    def release(self, first_weight: Tensor) -> None:
        """The kernels hold no weight."""

    def weights_for(self, gemm: str, projection: Projection) -> Projection:
        prepared, block = projection.prepared(self.problem.dtype), self.problem.interleave
        if block is None or gemm.startswith("fc2"):
            return prepared
        return interleaving.for_kernels(prepared, block)


def kept_x(buffers: Sequence[Tensor]) -> Rows:
    """x from what forward saved of it: in FP8, only the copy that the wgrad reads."""
    first, *blocks = buffers
    return GroupedTensor(first, None, Blocks(*blocks), None) if blocks else first.detach()
