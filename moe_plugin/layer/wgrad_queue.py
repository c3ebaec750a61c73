"""Delayed wgrads, waiting for `backward_dw()`.

While one waits, each of its parameters has a `GradientGuard` in the place of its gradient. If that
is read, the wgrad runs early. If it is zeroed or replaced, the batch has been skipped.
"""

import functools
import warnings
import weakref
from collections import deque
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.engine import PendingWgrad
from moe_plugin.backends.interface import Destination, Weights
from moe_plugin.functional.gradients import (
    BUFFER_LOCK,
    Gradients,
    Unchanged,
    follow_last_writer,
    stream_of,
)
from moe_plugin.layer.guard import GradientGuard, Ticket, release
from moe_plugin.layer.main_grad import MainGradPolicy, check_main_grad

# What autograd must carry to each parameter that Megatron waits for, once its wgrad has run.
Announcements = dict[Tensor, Tensor | None]


class WgradQueue:
    def __init__(self) -> None:
        self._waiting: deque[_Waiting] = deque()
        self._idle_calls = 0  # one for each pass whose wgrads have run early or were dropped
        # Whether a node before the layer's next call has the parameters as its inputs.
        self.next_call_is_linked = False
        self.last_found_unhooked: object = None  # when, and which parameters; see `delay.py`

    def __len__(self) -> int:
        with BUFFER_LOCK:
            while self._waiting and self._waiting[0].is_skipped():
                self._drop_oldest()
            return len(self._waiting)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Like `.grad`, gradients still to come stay behind when a module is copied or pickled.
        return WgradQueue, ()

    def put(
        self, wgrad: PendingWgrad, weights: Weights, wanted: list[bool], owner: MainGradPolicy
    ) -> None:
        with BUFFER_LOCK:
            if self:  # An update that missed the oldest is reported even if nobody ever runs it.
                self._waiting[0].check_weights()
            ticket = functools.partial(_run_early, weakref.ref(self))
            self._waiting.append(_Waiting(wgrad, weights, wanted, owner, ticket))

    def expect_idle_call(self) -> None:
        self._idle_calls += 1

    def take_idle_call(self) -> None:
        """For a call of `backward_dw()` that found nothing waiting."""
        with BUFFER_LOCK:
            if not self._idle_calls:
                raise RuntimeError(
                    "backward_dw() has no weight gradients to compute; "
                    "with delay_wgrad, call it once after each backward pass through the layer."
                )
            self._idle_calls -= 1

    def run_oldest(self) -> Announcements | None:
        """Return None if nothing waits."""
        with BUFFER_LOCK:
            if not self:
                return None
            self._waiting[0].forget_replaced_gradients()
            return self._run_oldest()

    def run_all(self) -> None:
        with BUFFER_LOCK:
            while self._waiting:
                self._run_oldest()
                self._idle_calls += 1

    def discard(self) -> None:
        with BUFFER_LOCK:
            while self._waiting:
                self._drop_oldest()

    def _run_oldest(self) -> Announcements:
        if torch.is_inference_mode_enabled():  # A gradient must not become an inference tensor.
            with torch.inference_mode(False):
                return self._run_oldest()
        with torch.set_grad_enabled(False):  # `no_grad` would cost the host twice as much.
            gradients = self._waiting[0].prepare()  # If this raises, the pass still waits.
            return self._waiting.popleft().run(gradients)

    def _drop_oldest(self) -> None:
        self._waiting.popleft().drop()
        self._idle_calls += 1


class _Waiting:
    """One backward pass's wgrads. The lists follow `weights.flat()`."""

    def __init__(
        self,
        wgrad: PendingWgrad,
        weights: Weights,
        wanted: list[bool],
        owner: MainGradPolicy,
        ticket: Ticket,
    ) -> None:
        self._wgrad, self._weights, self._wanted = wgrad, weights, wanted
        self._owner, self._ticket, self._parameters = owner, ticket, weights.flat()
        self._buffers: list[Destination | None] = []
        self._guards: dict[int, GradientGuard] = {}
        if not owner.lends_buffers:
            self._buffers = owner.buffers_of(self._parameters, wanted)
            for index, parameter in enumerate(self._parameters):
                if wanted[index]:
                    attribute = "main_grad" if self._buffers[index] else "grad"
                    guard = self._guards[index] = GradientGuard.on(parameter, attribute)
                    guard.awaited.append(ticket)
        self._operands = [(each, each._version) for each in wgrad.operands()]
        self._trained = Unchanged([*compress(self._parameters, wanted)])
        stream = stream_of(self._parameters[0])
        self._dgrads_done = None if stream is None else stream.record_event()

    def is_skipped(self) -> bool:
        for guard in self._guards.values():
            if self._ticket in guard.awaited and guard.is_in_place:
                return False
        return bool(self._guards)

    def forget_replaced_gradients(self) -> None:
        for guard in self._guards.values():
            if self._ticket in guard.awaited and not guard.is_in_place:
                guard.awaited[:] = [_refuse_lost_gradient]

    def drop(self) -> None:
        self.forget_replaced_gradients()
        release(self._guards, self._ticket)

    def check_weights(self) -> None:
        """An update can get past the guards by reading a buffer that the gradients are part of."""
        if not self._trained.holds():
            raise RuntimeError(
                "The experts' weights were updated while their gradients waited. Call "
                "backward_dw() first, call discard_wgrads() after a batch that you skip, or turn "
                "delay_wgrad off."
            )

    def _check_operands(self) -> None:
        self.check_weights()
        for operand, version in self._operands:
            freed = not operand.untyped_storage().nbytes() and operand.numel()
            if freed or operand._version != version:
                event = "freed" if freed else "modified in place"
                raise RuntimeError(
                    f"A {tuple(operand.shape)} tensor that backward_dw() needs (the layer's input, "
                    f"its probs or its output gradient) was {event} after backward. Call "
                    "backward_dw() first, give the layer a copy, or turn delay_wgrad off."
                )

    def prepare(self) -> Gradients:
        self._check_operands()
        if self._owner.lends_buffers:
            self._buffers = self._owner.buffers_of(self._parameters, self._wanted)
        for index, guard in self._guards.items():
            if self._ticket not in guard.awaited:
                self._wanted[index], self._buffers[index] = False, None
        return Gradients(self._weights, self._wanted, self._buffers, check_main_grad)

    def run(self, gradients: Gradients) -> Announcements:
        """Call this under `BUFFER_LOCK`."""
        stream = follow_last_writer(self._parameters[0])
        if stream is not None and self._dgrads_done is not None:  # It may not be backward's.
            stream.wait_event(self._dgrads_done)
            for operand, _ in self._operands:
                if operand.device == stream.device:
                    operand.record_stream(stream)
        self._wgrad.run(gradients.destinations)
        for index, gradient in enumerate(gradients.finish()):
            if gradient is not None:
                self._guards[index].accumulate(gradient, adopt=True)
        release(self._guards, self._ticket)
        return {
            parameter: self._owner.announce(parameter)
            for parameter in compress(self._parameters, self._buffers)
            if self._owner.is_reduced_by_hook(parameter)
        }


def _run_early(reference: "weakref.ref[WgradQueue]") -> None:
    if (queue := reference()) is None or not queue._waiting:
        _refuse_lost_gradient()
    else:
        warnings.warn(
            "delay_wgrad: the experts' gradients were read before backward_dw(), as PyTorch's DDP "
            "and FSDP do, so they were computed then. Results are right, with no overlap.",
            stacklevel=1,
        )
        queue.run_all()


def _refuse_lost_gradient() -> None:
    raise RuntimeError(
        "This gradient was taken from its parameter, or outlived its layer, before backward_dw() "
        "had computed it. Call backward_dw() first, or turn delay_wgrad off."
    )


def visit(parameters: Announcements) -> None:
    """Have autograd carry these values to the parameters, so that Megatron's hooks fire."""
    if trained := {p: value for p, value in parameters.items() if p.requires_grad}:
        with torch.enable_grad():
            root = _Carry.apply([*trained.values()], *trained)
        root.backward(root.detach())


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.values = values
        return parameters[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd adopts a new alias, where it would copy a tensor that others hold.
        return None, *(None if value is None else value.detach() for value in ctx.values)
