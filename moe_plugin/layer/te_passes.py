"""The layer's passes on the `te` backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_plugin.backends.interface import Destination
from moe_plugin.backends.te.gradients import Remainder
from moe_plugin.backends.te.step import Step, TEBackend
from moe_plugin.backends.te.streams import in_turn
from moe_plugin.layer.grouped_linear import ProjectionParameters
from moe_plugin.layer.passes import Grads
from moe_plugin.layer.wgrad import Route, Sink, stream_of


class TEPasses:
    """Serves one call of the layer, as `Passes` does."""

    def __init__(
        self, backend: TEBackend, fc1: ProjectionParameters, fc2: ProjectionParameters
    ) -> None:
        self._backend, self._fc1, self._fc2 = backend, fc1, fc2
        self._for_backward = torch.is_grad_enabled()  # never so inside an autograd function
        self._step: Step | None = None

    def parameters(self) -> tuple[Tensor, ...]:
        return self._fc1.flat() + self._fc2.flat()

    def forward(self, x: Tensor, probs: Tensor, counts: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        fc1, fc2 = self._fc1, self._fc2
        # A delayed wgrad costs nothing until it runs, and only then is it known who wants it.
        delay = self._backend.delay_wgrad
        self._step = Step(
            self._backend,
            (fc1.as_operands(x.dtype), fc2.as_operands(x.dtype)),
            (_has_gradients(fc1, delay), _has_gradients(fc2, delay)),
        )
        y, counts, saved = self._step.forward(x, probs, counts, self._for_backward)
        return y, (x, probs, counts, *saved)

    def dgrad(
        self, dy: Tensor, saved: Sequence[Tensor], needs_dx: bool
    ) -> tuple[Tensor | None, Tensor, "_DelayedWgrad"]:
        dx, dp, remainders = self._backward(dy, saved, ())
        rows = (saved[0].detach(), dy)
        return dx, dp, _DelayedWgrad((self._fc1, self._fc2), remainders, rows)

    def backward(
        self, dy: Tensor, saved: Sequence[Tensor], needs_dx: bool, routes: list[Route]
    ) -> tuple[Tensor | None, Tensor, Grads]:
        sinks = _sinks((self._fc1, self._fc2), routes)
        dx, dp, remainders = self._backward(dy, saved, [weight.destination for weight, _ in sinks])
        for remainder, (_, bias) in zip(remainders, sinks, strict=True):
            remainder.send(None, bias.destination)
        return dx, dp, _finish(sinks)

    def _backward(
        self, dy: Tensor, saved: Sequence[Tensor], weights: Sequence[Destination | None]
    ) -> tuple[Tensor, Tensor, list[Remainder]]:
        # TE supports neither `retain_graph=True` nor a recomputation that routes otherwise.
        if self._step is None or not self._step.fits(saved[2]):
            _, saved = self.forward(*saved[:3])
        step, self._step = self._step, None
        assert step is not None
        return step.backward(dy, saved[3:], weights)


@dataclass(frozen=True)
class _DelayedWgrad:
    projections: tuple[ProjectionParameters, ProjectionParameters]
    remainders: list[Remainder]
    rows: tuple[Tensor, Tensor]  # x and dy, which TE holds views of

    def parameters(self) -> tuple[Tensor, ...]:
        return self.projections[0].flat() + self.projections[1].flat()

    def operands(self) -> list[Tensor]:
        return [*self.rows, *self.remainders[0].operands(), *self.remainders[1].operands()]

    def current_stream(self) -> torch.cuda.Stream | None:
        return stream_of(self.rows[0])

    def run(self, routes: list[Route]) -> Grads:
        sinks = _sinks(self.projections, routes)
        with in_turn(self.rows[0]):
            for remainder, (weight, bias) in zip(self.remainders, sinks, strict=True):
                remainder.send(weight.destination, bias.destination)
        return _finish(sinks)


def _has_gradients(projection: ProjectionParameters, delay: bool) -> bool:
    if projection.weight.parameters[0].is_inference():
        return False
    return delay or any(parameter.requires_grad for parameter in projection.flat())


def _sinks(projections: Sequence[ProjectionParameters], routes: list[Route]) -> list[list[Sink]]:
    """A weight's and a bias's for each projection."""
    remaining = iter(routes)
    return [[Sink(group, remaining) for group in projection] for projection in projections]


def _finish(sinks: list[list[Sink]]) -> Grads:
    return [grad for pair in sinks for sink in pair for grad in sink.finish()]
