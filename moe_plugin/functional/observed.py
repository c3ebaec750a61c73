"""Engines for those who want to know about a step: its shapes, or its FLOPs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from moe_plugin.backends.engine import Destinations, Engine, Wanted
from moe_plugin.backends.interface import Weights
from moe_plugin.backends.torch.mover import TorchMover


def is_counting_flops() -> bool:
    return any("FlopCounter" in type(mode).__name__ for mode in _get_current_dispatch_mode_stack())


class Observed:
    """Shows each GEMM as a product on the meta device, and hides how the engine computes it.

    A FLOP counter sees neither our kernels nor in-place products. Rows that are on the meta device
    themselves are not computed at all.
    """

    mover = TorchMover()
    takes_gathered = False

    def __init__(self, engine: Engine) -> None:
        self._engine, self.problem = engine, engine.problem

    def forward(
        self, x: Tensor, probs: Tensor, counts: Tensor, weights: Weights, wanted: Wanted
    ) -> tuple[Tensor, Sequence[Tensor], Any]:
        self._rows, self._wanted = sum(counts.tolist()) if counts.is_cpu else len(x), wanted
        self.show(fc1=True, fc2=True)
        if x.is_meta:
            return torch.empty_like(x), (probs,), None
        with _disable_current_modes():
            return self._engine.forward(x, probs, counts, weights, wanted)

    def backward(
        self, memo: Any, dy: Tensor, saved: Sequence[Tensor], into: Destinations | None
    ) -> tuple[Tensor | None, Tensor, Any]:
        self.show(fc1=self._wanted.dx, fc2=True)
        if into is not None:
            self.show(*map(any, into))
        if dy.is_meta:
            return torch.empty_like(dy), torch.empty_like(saved[0]), _ObservedWgrad(self, dy, None)
        with _disable_current_modes():
            dx, dp, pending = self._engine.backward(memo, dy, saved, into)
        return dx, dp, _ObservedWgrad(self, dy, pending)

    def show(self, fc1: bool, fc2: bool) -> None:
        for runs, (out, in_) in zip((fc1, fc2), self._engine.problem.weight_shapes(), strict=True):
            if runs:
                torch.empty(self._rows, in_, device="meta") @ torch.empty(in_, out, device="meta")


class _ObservedWgrad:
    def __init__(self, observed: Observed, dy: Tensor, pending: Any) -> None:
        self._observed, self._pending = observed, pending
        self.operands = pending.operands if pending else lambda: [dy]

    def run(self, into: Destinations) -> None:
        self._observed.show(*map(any, into))
        if self._pending:
            with _disable_current_modes():
                self._pending.run(into)
