"""The `te` backend's `Engine`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from moe_plugin.backends.engine import Destinations, Dgrads, Request, Saved, sorted_copy
from moe_plugin.backends.interface import (
    AnyKernels,
    Mover,
    Problem,
    Projection,
    ProjectionDestinations,
)
from moe_plugin.backends.preparation import in_dtype
from moe_plugin.backends.rows import Gathered, GroupedTensor
from moe_plugin.backends.te.gradients import Remainder
from moe_plugin.backends.te.operations import Build, operations_for, take_back
from moe_plugin.backends.te.recipes import FUSED_ROW_ALIGNMENT, ROW_ALIGNMENT
from moe_plugin.backends.te.step import Step
from moe_plugin.backends.te.streams import in_turn
from moe_plugin.backends.torch.mover import TorchMover


class _View(NamedTuple):
    """Where in the sorted copy of the tokens one of TE's saved tensors lay."""

    size: Sequence[int]
    stride: Sequence[int]
    offset: int


class _Memo(NamedTuple):
    step: Step
    views: dict[int, _View]  # by their places among TE's saved tensors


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
    recipe: object  # TE's, for `problem.fp8`
    fused: bool
    counts_on_device: bool
    deterministic: bool

    name = "te"
    traceable = False  # Backward runs the autograd graph that forward built.

    def __post_init__(self) -> None:
        self.mover: Mover = TorchMover()
        self.kernels: AnyKernels | None = None
        self.capturable = self.counts_on_device
        unfused = ROW_ALIGNMENT if self.problem.fp8 else 1
        self.row_alignment = FUSED_ROW_ALIGNMENT if self.fused else unfused
        self.count_alignment = self.row_alignment if self.counts_on_device else 1

    def forward(
        self, request: Request, x: Tensor | Gathered, probs: Tensor, counts: Tensor
    ) -> tuple[Tensor, Saved]:
        wanted, rows = request.wanted, sorted_copy(self.mover, x)
        projections = [
            Projection(in_dtype(w, rows.dtype), None if b is None else in_dtype(b, rows.dtype))
            for w, b, _ in request.weights
        ]
        # The fused operation computes both wgrads, or neither.
        trained = (wanted.fc1 or wanted.fc2,) * 2 if self.fused else (wanted.fc1, wanted.fc2)
        step = Step(self, operations_for(self.te.ops, self.build, projections, trained))
        y, counts, tensors = step.forward(rows, probs, counts, wanted.backward)

        # Unless it quantises x, TE keeps views of it. The tokens are smaller, so backward gathers
        # them again.
        if not wanted.fc1 or self.problem.fp8:
            return y, Saved(counts, probs, None, None, own=tensors, memo=_Memo(step, {}))
        if not (isinstance(x, Gathered) and x.outnumber_tokens):
            return y, Saved(counts, probs, None, rows, own=tensors, memo=_Memo(step, {}))
        views = {
            place: _View(tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            for place, tensor in enumerate(tensors)
            if tensor.untyped_storage() is rows.untyped_storage()
        }
        tensors = [tensor for place, tensor in enumerate(tensors) if place not in views]
        return y, Saved(counts, probs, None, x, own=tensors, memo=_Memo(step, views))

    def backward(
        self, request: Request, dy: Tensor | Gathered, saved: Saved, into: Destinations | None
    ) -> Dgrads:
        assert isinstance(saved.memo, _Memo)
        assert not isinstance(saved.x, GroupedTensor)
        (step, views), dy = saved.memo, sorted_copy(self.mover, dy).detach()
        x = None if saved.x is None else sorted_copy(self.mover, saved.x).detach()
        if not step.refit(saved.counts):  # A recomputation has routed differently.
            if x is None:
                raise RuntimeError(
                    "A recomputation gave the experts other counts than forward had, which the te "
                    "backend cannot follow when frozen or in FP8; make the routing repeatable."
                )
            _, saved = self.forward(request, x, saved.probs, saved.counts)
            return self.backward(request, dy, saved, into)
        tensors = [*saved.own]
        for place, view in views.items():
            assert x is not None
            tensors.insert(place, x.as_strided(*view))

        if request.weights.first.dtype == dy.dtype:  # Otherwise TE has autocast's copies.
            step.operations.follow(request.weights)
        at_once = () if into is None or self.build.delay_wgrad else [each.weight for each in into]
        dx, dp, remainders = step.backward(dy, tensors, at_once)
        viewed = [] if self.problem.fp8 else [dy] if x is None else [dy, x]
        wgrad = _Wgrad(remainders, [dy.new_empty(0), *viewed])
        if into is None:
            return Dgrads(dx, dp, wgrad)
        if at_once:
            into = Destinations(*(ProjectionDestinations(bias=each.bias) for each in into))
        wgrad.run(into)
        return Dgrads(dx, dp, None)

    def release(self, first_weight: Tensor) -> None:
        take_back(first_weight)
