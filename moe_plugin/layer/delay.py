"""The gradient policy of `delay_wgrad`: it decides whether a backward pass's wgrads may wait."""

import functools
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle
from wrapt import register_post_import_hook

from moe_plugin.backends.engine import Destinations
from moe_plugin.backends.interface import Weights
from moe_plugin.functional.gradients import BUFFER_LOCK, Backward, Delivered, Demand, Nodes
from moe_plugin.layer.main_grad import MainGradPolicy
from moe_plugin.layer.wgrad_queue import WgradQueue

_probes = 0  # how many hooks `_has_hooks` has registered


class DelayingPolicy:
    """For one call. The gradients go where `owner` says, but later."""

    def __init__(self, owner: MainGradPolicy, queue: WgradQueue) -> None:
        self._owner, self._queue = owner, queue
        self._hidden: list[bool] | None = None  # which parameters are trained, if they are hidden

    def graph_inputs(self, weights: Weights) -> Sequence[Tensor]:
        """An anchor stands for parameters that Megatron would reduce at autograd's first visit."""
        if not are_hidden(parameters := self._owner.graph_inputs(weights), self._owner):
            return parameters
        _guard_megatrons_reductions()
        self._hidden = [parameter.requires_grad for parameter in parameters]
        self._is_linked, self._queue.next_call_is_linked = self._queue.next_call_is_linked, False
        return (torch.empty((), device="cpu", requires_grad=True),)

    def backward(self, run: Backward, weights: Weights, nodes: Nodes) -> Delivered:
        parameters = (weights := self._owner.leaders(weights)).flat()
        if self._hidden is not None:
            wanted = _wanted_behind(nodes[0], parameters, self._hidden, self._is_linked)
        else:
            wanted, is_returned = Demand.of(parameters, nodes)
            if is_returned or self._must_run_now(parameters, nodes, wanted):
                self._queue.expect_idle_call()
                return self._owner.backward(run, weights, nodes)
        dgrads = run(None if any(wanted) else Destinations())
        if dgrads.wgrad is not None:
            self._queue.put(dgrads.wgrad, weights, wanted, self._owner)
        return dgrads, [None] * len(nodes)

    def _must_run_now(self, parameters: Sequence[Tensor], nodes: Nodes, wanted: list[bool]) -> bool:
        """Whether something takes a gradient by a path on which its guard would not notice."""
        trained = [*compress(parameters, wanted)]
        reason = _unguarded_path(trained)
        # Looking for hooks is slow. It finds nothing new until some hook is registered somewhere.
        with BUFFER_LOCK:
            state = RemovableHandle.next_id - _probes, [*map(id, trained)]
        if not reason and state != self._queue.last_found_unhooked:
            if any(map(_has_hooks, trained, compress(nodes, wanted))):
                reason = "a parameter has a hook"
            else:
                self._queue.last_found_unhooked = state
        if reason:
            warnings.warn(
                f"delay_wgrad: {reason}, so the experts' gradients are computed during backward. "
                "Results are right, and backward_dw() has nothing left to overlap.",
                stacklevel=1,
            )
        return bool(reason)


@functools.cache
def _guard_megatrons_reductions() -> None:
    """Megatron reduces the buffer behind `main_grad`, which no stand-in for a gradient can see.

    A bare layer may be all that a job has of the plugin, so it asks for that one patch itself. It
    names the patch, because this package must not import Megatron.
    """
    register_post_import_hook("moe_plugin.megatron.compat:guard_reductions", "megatron.core")


def are_hidden(parameters: Sequence[Tensor], owner: MainGradPolicy) -> bool:
    """Whether a delayed call keeps the parameters out of autograd's graph."""
    is_any_trained = False
    for parameter in parameters:
        if parameter.requires_grad:
            if not owner.is_reduced_by_hook(parameter):
                return False
            is_any_trained = True
    return is_any_trained


def _wanted_behind(
    anchor: Node | None, parameters: Sequence[Tensor], trained: list[bool], is_linked: bool
) -> list[bool]:
    trained = [was and p.requires_grad for p, was in zip(parameters, trained, strict=True)]
    if all(Demand.at([anchor]).wanted):  # The pass is for every leaf.
        return trained
    nodes = [get_gradient_edge(p).node if trained[i] else None for i, p in enumerate(parameters)]
    demand = Demand.at(nodes)
    if demand.is_returned or not is_linked:  # Autograd answers only for nodes in its graph.
        raise RuntimeError(
            "Under Megatron's DDP, experts with delay_wgrad cannot serve this torch.autograd.grad "
            "or backward(inputs=...); call a plain backward(), or turn delay_wgrad off."
        )
    return demand.wanted


def _unguarded_path(parameters: Sequence[Tensor]) -> str:
    for parameter in parameters:
        if not parameter.is_leaf:
            return "the weights are computed"
        if (grad := parameter.grad) is not None and grad._base is not None:
            return "a parameter's .grad is part of another tensor"
    return ""


def _has_hooks(parameter: Tensor, node: Any) -> bool:
    """A node does not list its hooks, but the handle of a new one shows the others."""
    global _probes
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        return True
    for register in (node.register_prehook, node.register_hook):
        with BUFFER_LOCK, register(lambda *_: None) as handle:
            _probes += 1
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False
