"""Delayed wgrads, waiting for `backward_dw()`."""

import functools
import weakref
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from moe_plugin.functional.delay import DelayedWgrad
from moe_plugin.functional.gradients import TO_MAIN_GRAD, Route, stream_of


class _Waiting(NamedTuple):
    wgrad: DelayedWgrad
    versions: list[tuple[Tensor, int]]  # of each operand
    ready: Any  # on a GPU, an event recorded after the dgrads


class WgradQueue:
    def __init__(self) -> None:
        self._waiting: deque[_Waiting] = deque()
        self._spare_calls = 0  # for passes whose wgrads ran in backward, or were discarded

    def __len__(self) -> int:
        return len(self._waiting)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Like `.grad`, gradients still to come stay behind when a module is copied or pickled.
        return WgradQueue, ()

    def put(self, wgrad: DelayedWgrad | None) -> None:
        if wgrad is None:
            self._spare_calls += 1
            return
        _watched_queues().add(self)
        operands = wgrad.pending.operands()
        stream, versions = stream_of(operands[0]), [(each, each._version) for each in operands]
        self._waiting.append(
            _Waiting(wgrad, versions, None if stream is None else stream.record_event())
        )

    def discard(self) -> None:
        self._spare_calls += len(self._waiting)
        self._waiting.clear()

    def run_oldest(self) -> None:
        if not self._waiting and self._spare_calls:
            self._spare_calls -= 1
            return
        if not self._waiting:
            raise RuntimeError(
                "backward_dw() has no weight gradients to compute; "
                "with delay_wgrad, call it once after each backward pass through the layer."
            )
        wgrad, versions, ready = self._waiting[0]
        for operand, version in versions:
            _check_intact(operand, version)
        self._waiting.popleft()

        if (stream := stream_of(versions[0][0])) is not None:  # perhaps not the stream of backward
            stream.wait_event(ready)
            for operand, _ in versions:
                if operand.device == stream.device:
                    operand.record_stream(stream)
        wgrad.run(is_last=not self._waiting)

    def check_nothing_waits_for(self, optimizer: Optimizer) -> None:
        if not self._waiting:
            return
        owned = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        # An optimizer that reads `main_grad` steps its own copies, so it could be any of them.
        parameters = self._waiting[0].wgrad.weights.flat()
        if any(p in owned or Route.of(p) in TO_MAIN_GRAD for p in parameters):
            raise RuntimeError(
                f"The optimizer would step without the experts' gradients from {len(self)} "
                "backward pass(es); call backward_dw() once for each, call discard_wgrads() after "
                "a batch that you skip, or turn delay_wgrad off."
            )


@functools.cache
def _watched_queues() -> "weakref.WeakSet[WgradQueue]":
    """The queues that every optimizer's step checks. The hook is added on first use."""
    queues: weakref.WeakSet[WgradQueue] = weakref.WeakSet()

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        for queue in queues:
            queue.check_nothing_waits_for(optimizer)

    register_optimizer_step_pre_hook(before_step)
    return queues


def _check_intact(operand: Tensor, version: int) -> None:
    freed = operand.numel() > 0 and operand.untyped_storage().nbytes() == 0
    if freed or operand._version != version:
        raise RuntimeError(
            f"A {tuple(operand.shape)} tensor that backward_dw() needs (the layer's input, its "
            f"probs or its output gradient) was {'freed' if freed else 'modified in place'} after "
            "backward. Call backward_dw() first, give the layer a copy, or turn delay_wgrad off."
        )
