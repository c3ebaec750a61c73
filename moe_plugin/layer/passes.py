"""The six GEMMs, as the passes that autograd runs and that a CUDA graph can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import Blocks, GroupedTensor, Rows, buffers_of, for_wgrad
from moe_plugin.backends.interface import Groups, Kernels
from moe_plugin.layer.grouped_linear import ProjectionParameters
from moe_plugin.layer.wgrad import ProjectionWgrad, Route, Wgrad

Grads = list[Tensor | None]  # one for each parameter


class Saved(NamedTuple):
    """All that backward keeps."""

    x: Rows  # in FP8, only as the wgrad reads it
    h: Tensor
    probs: Tensor
    counts: Tensor

    def flat(self) -> list[Tensor]:
        return [*buffers_of(self.x), self.h, self.probs, self.counts]

    @classmethod
    def of(cls, flat: Sequence[Tensor]) -> "Saved":
        first, *blocks, h, probs, counts = flat
        x = GroupedTensor(first, None, Blocks(*blocks), None) if blocks else first
        return cls(x, h, probs, counts)


@dataclass
class Passes:
    kernels: Kernels
    fc1: ProjectionParameters
    fc2: ProjectionParameters
    # Read now, because it is never so inside an autograd function.
    for_backward: bool = field(default_factory=torch.is_grad_enabled, kw_only=True)
    _groups: Groups | None = field(default=None, init=False)  # of the last forward

    def parameters(self) -> tuple[Tensor, ...]:
        return self.fc1.flat() + self.fc2.flat()

    def forward(self, x: Tensor, probs: Tensor, counts: Tensor) -> tuple[Tensor, list[Tensor]]:
        groups = self._groups = self.kernels.group(counts, x.shape[0])
        rows = self.kernels.operand(groups, x, gradient=False, wgrad=self.for_backward)
        h, a = self.kernels.fc1_forward(groups, rows, probs, self.fc1.as_operands(x.dtype))
        y = self.kernels.fc2_forward(groups, a, probs, self.fc2.as_operands(x.dtype))
        return y, Saved(for_wgrad(rows, bias=False), h, probs, groups.counts).flat()

    def dgrad(
        self, dy: Tensor, saved: Sequence[Tensor], needs_dx: bool
    ) -> tuple[Tensor | None, Tensor, Wgrad]:
        """Return dx, dp, and the wgrads that are still to run."""
        x, h, probs, counts = Saved.of(saved)
        groups = self._groups
        # Offloading, recomputation and graphs bring other counts, which need not even be equal.
        if groups is None or groups.counts is not counts:
            groups = self.kernels.group(counts, h.shape[0])
        rows = self.kernels.operand(groups, dy, gradient=True, wgrad=True)
        dh, a, dp = self.kernels.fc2_dgrad(groups, rows, h, probs, self.fc2.as_operands(h.dtype))
        dx = self.kernels.fc1_dgrad(groups, dh, self.fc1.as_operands(h.dtype)) if needs_dx else None
        return dx, dp, self.wgrad(groups, x, probs, rows, dh, a)

    def backward(
        self, dy: Tensor, saved: Sequence[Tensor], needs_dx: bool, routes: list[Route]
    ) -> tuple[Tensor | None, Tensor, Grads]:
        dx, dp, wgrad = self.dgrad(dy, saved, needs_dx)
        return dx, dp, wgrad.run(routes)

    def wgrad(self, groups: Groups, x: Rows, probs: Tensor, dy: Rows, dh: Rows, a: Rows) -> Wgrad:
        bias = bool(self.fc1.bias.parameters)
        dy, dh, a = for_wgrad(dy, bias), for_wgrad(dh, bias), for_wgrad(a, bias=False)
        x = x.detach() if isinstance(x, Tensor) else x
        return Wgrad(
            self.kernels,
            groups,
            fc1=ProjectionWgrad(self.fc1, dh, x, bias_scale=None),
            fc2=ProjectionWgrad(self.fc2, dy, a, bias_scale=probs.detach()),
        )
