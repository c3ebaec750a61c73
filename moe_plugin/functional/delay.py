"""Whether a call's wgrads may wait, and how they reach their parameters when they do run.

They may unless something reads the gradient before `backward_dw()`. If something does, they run in
backward, as they would with no delay.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from moe_plugin.backends.engine import PendingWgrad
from moe_plugin.backends.interface import Weights
from moe_plugin.functional.gradients import TO_MAIN_GRAD, Gradients, Route, is_under_megatron_ddp

_MARK = "moe_plugin"


class DelayedWgrad(NamedTuple):
    pending: PendingWgrad
    weights: Weights
    asked: list[bool]  # for each parameter, whether its backward pass wanted the gradient

    def run(self, is_last: bool) -> None:
        """Megatron's DDP reduces when its hook fires, so it hears only of the last that waits."""
        parameters = self.weights.flat()
        pairs = zip(parameters, self.asked, strict=True)
        routes = [Route.of(parameter) if asked else Route.NOWHERE for parameter, asked in pairs]
        with torch.no_grad():
            grads = self._computed(Gradients(self.weights, routes))
        told = [
            route is Route.AUTOGRAD or (route in TO_MAIN_GRAD and is_last and _has_listeners(p))
            for p, route in zip(parameters, routes, strict=True)
        ]
        if any(told):
            grads = [*itertools.compress(grads, told)]
            with torch.enable_grad():
                root = _Deliver.apply(grads, *itertools.compress(parameters, told))
            root.backward(root.detach())

    def _computed(self, gradients: Gradients) -> list[Tensor | None]:
        self.pending.run(gradients.destinations)
        return gradients.finish()


class _Deliver(torch.autograd.Function):
    """Hands finished gradients to autograd, so that the parameters' hooks fire."""

    @staticmethod
    def forward(ctx: Any, grads: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.grads = grads
        return parameters[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # With no other reference left, autograd adopts each gradient instead of copying it.
        grads = tuple(ctx.grads)
        ctx.grads.clear()
        return None, *grads


class Delay:
    """For one call. `put` gets each backward pass's wgrads, or None if those have run already."""

    def __init__(
        self, weights: Weights, put: Callable[[DelayedWgrad | None], None], sharded: bool = False
    ) -> None:
        self.put, self.may_wait = put, True
        self._parameters = self.tracked = weights.flat()
        self._holds: list[Any] = []
        if not (trained := [tensor for tensor in self._parameters if tensor.requires_grad]):
            return
        in_megatron = all(map(is_under_megatron_ddp, trained))
        reader = "FSDP" if sharded else None if in_megatron else self._early_reader(trained)
        if reader:
            self.may_wait = False
            _warn_once(
                f"{reader} needs the experts' gradients during backward, so they are computed "
                "there. Results are right, and backward_dw() has nothing left to overlap."
            )
        elif in_megatron or any(map(_has_hooks, trained)):
            # Hooks would take a visit with no gradient for the real one. A stand-in keeps the call
            # in the graph, and the parameters out of it.
            self.tracked = (torch.empty((), device="cpu", requires_grad=True),)

    def routes(self, tracked: list[Route]) -> list[Route]:
        """For each parameter, given this pass's routes of what is `tracked`."""
        if self.tracked is self._parameters:
            return tracked
        if tracked != [Route.NOWHERE]:
            return [*map(Route.of, self._parameters)]
        _warn_once(
            "torch.autograd.grad and backward(inputs=...) cannot reach experts' parameters that "
            "have hooks or are under Megatron's DDP. If they are inputs, turn the delay off."
        )
        return [Route.NOWHERE] * len(self._parameters)

    def _early_reader(self, trained: Sequence[Tensor]) -> str | None:
        if not all(tensor.is_leaf for tensor in trained):
            return "the computation of its weights"
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        if distributed.get_world_size() > 1 and any(map(_has_hooks, trained)):
            return "a hook on a parameter, which may reduce it over the ranks,"
        in_ddp = DistributedDataParallel._get_active_ddp_module() is not None
        # A list, because each parameter's mark must be brought up to date.
        held = [self._is_held(p, in_ddp and not hasattr(p, "_ddp_ignored")) for p in trained]
        return "DistributedDataParallel or its like" if any(held) else None

    def _is_held(self, parameter: Tensor, known: bool) -> bool:
        """Whether a wrapper keeps the parameter's autograd node alive, as it must to hook it.

        Left to itself, the node dies with the last graph that has it, and its mark with it. So a
        mark that has outlived the graphs of our own calls gives any such wrapper away.
        """
        if _MARK not in (marks := _node(parameter).metadata) or known:
            marks[_MARK] = lambda: None
        node = _node(parameter)
        if _MARK not in node.metadata:
            self._holds.append(hold := _Hold(node))
            node.metadata[_MARK] = weakref.ref(hold)
        elif hold := node.metadata[_MARK]():
            self._holds.append(hold)
        return hold is None


class _Hold:
    """Lives, and keeps a node alive, for as long as the graph of any of our calls does."""

    def __init__(self, node: Any) -> None:
        self.node = node


def _has_listeners(parameter: Tensor) -> bool:
    return is_under_megatron_ddp(parameter) or _has_hooks(parameter)


def _has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _node(parameter: Tensor) -> Any:
    with torch.inference_mode(False):
        return get_gradient_edge(parameter).node


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"delay_wgrad: {message}", stacklevel=1)
