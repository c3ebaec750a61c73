"""The `te` backend's `Engine`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from moe_plugin.backends.engine import Destinations, Wanted
from moe_plugin.backends.interface import Mover, Problem, Weights
from moe_plugin.backends.te.gradients import Remainder
from moe_plugin.backends.te.operations import Build, operations_for, take_back
from moe_plugin.backends.te.recipes import FUSED_ROW_ALIGNMENT, ROW_ALIGNMENT
from moe_plugin.backends.te.step import Step
from moe_plugin.backends.te.streams import in_turn
from moe_plugin.backends.torch.mover import TorchMover


@dataclass
class _Memo:
    weights: Weights
    wanted: Wanted
    step: Step
    keeps_x: bool


class _Wgrad(NamedTuple):
    remainders: list[Remainder]
    rows: list[Tensor]  # any tensor on the device, then those that TE holds views of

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
    build: Build
    recipe: Any  # TE's, for `problem.fp8`
    fused: bool
    counts_on_device: bool
    deterministic: bool

    name = "te"
    takes_gathered = False
    release = staticmethod(take_back)

    def __post_init__(self) -> None:
        self.mover: Mover = TorchMover()
        self.capturable = self.counts_on_device
        unfused = ROW_ALIGNMENT if self.problem.fp8 else 1
        self.row_alignment = FUSED_ROW_ALIGNMENT if self.fused else unfused
        self.count_alignment = self.row_alignment if self.counts_on_device else 1

    def forward(
        self, x: Tensor, probs: Tensor, counts: Tensor, weights: Weights, wanted: Wanted
    ) -> tuple[Tensor, Sequence[Tensor], _Memo]:
        projections = weights.fc1.prepared(x.dtype), weights.fc2.prepared(x.dtype)
        # The fused operation computes both wgrads, or neither.
        trained = (wanted.fc1 or wanted.fc2,) * 2 if self.fused else (wanted.fc1, wanted.fc2)
        step = Step(self, operations_for(self.te.ops, self.build, projections, trained))
        y, counts, saved = step.forward(x, probs, counts, wanted.backward)
        keeps_x = wanted.fc1 and not self.problem.fp8  # where TE holds it anyway
        inputs = (x, probs) if keeps_x else ()
        return y, (counts, *inputs, *saved), _Memo(weights, wanted, step, keeps_x)

    def backward(
        self, memo: _Memo, dy: Tensor, saved: Sequence[Tensor], into: Destinations | None
    ) -> tuple[Tensor, Tensor, _Wgrad | None]:
        counts, *saved = saved
        inputs, saved = (saved[:2], saved[2:]) if memo.keeps_x else ([], saved)
        step = memo.step
        if not step.refit(counts):  # a recomputation has routed otherwise
            if not inputs:
                raise RuntimeError(
                    "A recomputation gave the experts other counts than forward had, which the te "
                    "backend cannot follow when frozen or in FP8; make the routing repeatable."
                )
            _, again, memo = self.forward(inputs[0], inputs[1], counts, memo.weights, memo.wanted)
            step, saved = memo.step, again[3:]
        if memo.weights.flat()[0].dtype == dy.dtype:  # or else TE has autocast's copies
            step.operations.follow(memo.weights)
        at_once = () if into is None or self.build.delay_wgrad else [weight for weight, _ in into]
        dx, dp, remainders = step.backward(dy, saved, at_once)
        viewed = [] if self.problem.fp8 else [dy, *(x.detach() for x in inputs[:1])]
        wgrad = _Wgrad(remainders, [dy.new_empty(0), *viewed])
        if into is None:
            return dx, dp, wgrad
        wgrad.run([(None, bias) for _, bias in into] if at_once else into)
        return dx, dp, None
