"""The `te` backend's `Engine`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from moe_plugin.backends.engine import Destinations, Wanted
from moe_plugin.backends.interface import Problem, Weights
from moe_plugin.backends.te.gradients import Remainder
from moe_plugin.backends.te.operations import operations_for, take_back
from moe_plugin.backends.te.step import Step
from moe_plugin.backends.te.streams import in_turn


@dataclass
class _Memo:
    weights: Weights
    wanted: Wanted
    step: Step | None  # until its backward has run


class _Wgrad(NamedTuple):
    remainders: list[Remainder]
    rows: tuple[Tensor, Tensor]  # x and dy, which TE holds views of

    def operands(self) -> list[Tensor]:
        return [*self.rows, *self.remainders[0].operands(), *self.remainders[1].operands()]

    def run(self, into: Destinations) -> None:
        with in_turn(self.rows[0]):
            for remainder, destinations in zip(self.remainders, into, strict=True):
                remainder.send(*destinations)


@dataclass
class TEEngine:
    te: Any  # transformer_engine.pytorch
    problem: Problem
    delay_wgrad: bool  # whether TE's operations can hold their wgrads back
    counts_on_device: bool
    deterministic: bool
    recipe: Any  # TE's, for `problem.fp8`

    name = "te"
    capturable = False
    release = staticmethod(take_back)

    def forward(
        self, x: Tensor, probs: Tensor, counts: Tensor, weights: Weights, wanted: Wanted
    ) -> tuple[Tensor, Sequence[Tensor], _Memo]:
        projections = weights.fc1.prepared(x.dtype), weights.fc2.prepared(x.dtype)
        trained = wanted.fc1, wanted.fc2
        operations = operations_for(
            self.te.ops, self.problem.activation, projections, trained, self.delay_wgrad
        )
        step = Step(self, operations)
        y, counts, saved = step.forward(x, probs, counts, wanted.backward)
        return y, (x, probs, counts, *saved), _Memo(weights, wanted, step)

    def backward(
        self, memo: _Memo, dy: Tensor, saved: Sequence[Tensor], into: Destinations | None
    ) -> tuple[Tensor, Tensor, _Wgrad | None]:
        x, probs, counts = saved[:3]
        # TE supports neither `retain_graph=True` nor a recomputation that routes otherwise.
        if memo.step is None or not memo.step.fits(counts):
            _, saved, memo = self.forward(x, probs, counts, memo.weights, memo.wanted)
        step, memo.step = memo.step, None
        assert step is not None
        at_once = () if into is None or self.delay_wgrad else [weight for weight, _ in into]
        dx, dp, remainders = step.backward(dy, saved[3:], at_once)
        wgrad = _Wgrad(remainders, (x.detach(), dy))
        if into is None:
            return dx, dp, wgrad
        wgrad.run([(None, bias) for _, bias in into] if at_once else into)
        return dx, dp, None
