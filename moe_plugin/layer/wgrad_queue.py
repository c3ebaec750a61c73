"""Delayed wgrads, waiting for `backward_dw()`.

While one waits, each of its parameters has a `GradientGuard` in the place of its gradient. If that
is read, the wgrad runs early. If it is zeroed or replaced, the batch has been skipped.
"""

import functools
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.engine import PendingWgrad
from moe_plugin.backends.interface import Destination, Weights
from moe_plugin.functional.gradients import BUFFER_LOCK, Gradients, follow_last_writer, stream_of
from moe_plugin.layer.guard import GradientGuard
from moe_plugin.layer.main_grad import MainGradPolicy


class WgradQueue:
    def __init__(self) -> None:
        self._waiting: deque[_Waiting] = deque()
        self._idle_calls = 0  # one for each pass whose wgrads have run early or were dropped
        # Whether a node before the layer's next call has the parameters as its inputs.
        self.next_call_is_linked = False
        self.state_without_hooks: object = None  # in which `delay.py` last probed, and found none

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

    def run_oldest(self) -> dict[Tensor, Tensor | None]:
        """Return what autograd must now carry to each parameter that Megatron waits for."""
        with BUFFER_LOCK:
            if self:
                self._waiting[0].forget_replaced_gradients()
                return self._run_oldest()
            if not self._idle_calls:
                raise RuntimeError(
                    "backward_dw() has no weight gradients to compute; "
                    "with delay_wgrad, call it once after each backward pass through the layer."
                )
            self._idle_calls -= 1
            return {}

    def run_all(self) -> None:
        with BUFFER_LOCK:
            while self._waiting:
                self._run_oldest()
                self._idle_calls += 1

    def discard(self) -> None:
        with BUFFER_LOCK:
            while self._waiting:
                self._drop_oldest()

    def _run_oldest(self) -> dict[Tensor, Tensor | None]:
        if torch.is_inference_mode_enabled():  # A gradient must not become an inference tensor.
            with torch.inference_mode(False):
                return self._run_oldest()
        self._waiting[0].check_operands()
        with torch.set_grad_enabled(False):  # `no_grad` would cost the host twice as much.
            return self._waiting.popleft().run()

    def _drop_oldest(self) -> None:
        oldest = self._waiting.popleft()
        oldest.forget_replaced_gradients()
        oldest.release_guards()
        self._idle_calls += 1


class _Waiting:
    """One backward pass's wgrads. The lists follow `weights.flat()`."""

    def __init__(
        self,
        wgrad: PendingWgrad,
        weights: Weights,
        wanted: list[bool],
        owner: MainGradPolicy,
        ticket: Callable[[], None],
    ) -> None:
        self._wgrad, self._weights, self._wanted = wgrad, weights, wanted
        self._owner, self._ticket, self._parameters = owner, ticket, weights.flat()
        self._buffers: list[Destination | None] = [None] * len(wanted)
        self._guards: dict[int, GradientGuard] = {}
        for index, parameter in enumerate(self._parameters):
            if wanted[index] and (attribute := owner.attribute_for(parameter)):
                self._buffers[index] = owner.buffer_of(parameter)
                self._guards[index] = GradientGuard.on(parameter, attribute)
        for guard in self._guards.values():
            guard.awaited.append(ticket)
        self._operands = [(each, each._version) for each in wgrad.operands()]
        self._weight_versions = [(p, p._version) for p in self._parameters if p.requires_grad]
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

    def release_guards(self) -> None:
        for guard in self._guards.values():
            if self._ticket in guard.awaited:
                guard.awaited.remove(self._ticket)
            guard.leave_if_idle()

    def check_weights(self) -> None:
        """An update can get past the guards by reading a buffer that the gradients are part of."""
        if any(weight._version != version for weight, version in self._weight_versions):
            raise RuntimeError(
                "The experts' weights were updated while their gradients waited. Call "
                "backward_dw() first, call discard_wgrads() after a batch that you skip, or turn "
                "delay_wgrad off."
            )

    def check_operands(self) -> None:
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

    def run(self) -> dict[Tensor, Tensor | None]:
        """Call this under `BUFFER_LOCK`."""
        wanted, buffers, owner = self._wanted, self._buffers, self._owner
        for index, parameter in enumerate(self._parameters):
            if (guard := self._guards.get(index)) is None:  # Its buffer is lent only now.
                buffers[index] = owner.buffer_of(parameter) if wanted[index] else None
            elif self._ticket not in guard.awaited:
                wanted[index], buffers[index] = False, None
        stream = follow_last_writer(self._parameters[0])
        if stream is not None and self._dgrads_done is not None:  # It may not be backward's.
            stream.wait_event(self._dgrads_done)
            for operand, _ in self._operands:
                if operand.device == stream.device:
                    operand.record_stream(stream)
        gradients = Gradients(self._weights, wanted, buffers)
        self._wgrad.run(gradients.destinations)
        for index, gradient in enumerate(gradients.finish()):
            if gradient is not None:
                self._guards[index].accumulate(gradient, adopt=True)
        self.release_guards()
        each = zip(self._parameters, buffers, strict=True)
        return {
            p: owner.announce(p) for p, buffer in each if buffer and owner.is_reduced_by_hook(p)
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


def visit(parameters: dict[Tensor, Tensor | None]) -> None:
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
