"""The layer's computation as a function of tensors, whoever owns the weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.engine import Engine, Wanted
from moe_plugin.backends.interface import Weights
from moe_plugin.functional.gradients import DelayedWgrad, Gradients, Route
from moe_plugin.functional.inputs import check_weights, checked_counts, checked_rows

Delay = Callable[[DelayedWgrad], None]


def grouped_mlp(
    engine: Engine,
    x: Tensor,
    tokens_per_expert: Tensor | Sequence[int],
    probs: Tensor,
    weights: Weights,
    delay: Delay | None = None,
) -> Tensor:
    """Run each expert on its rows. With `delay`, backward hands it the wgrads, still to run."""
    check_weights(engine.problem, weights)
    x, probs = checked_rows(engine.problem, x, probs)
    counts = checked_counts(tokens_per_expert, engine.problem.num_experts, x.shape[0])
    if x.is_meta:
        return torch.empty_like(x)
    tracked, wanted = weights.flat(), wanted_for(weights, x.requires_grad)
    if delay is not None:
        # One stand-in keeps the call in the graph, and the parameters' hooks out of it.
        tracked = (torch.empty((), device="cpu", requires_grad=wanted.fc1 or wanted.fc2),)
    return _GroupedMLP.apply((engine, weights, wanted, delay), counts, x, probs, *tracked)


def wanted_for(weights: Weights, dx: bool) -> Wanted:
    trained = (
        any(t.requires_grad and not t.is_inference() for t in each.flat()) for each in weights
    )
    return Wanted(torch.is_grad_enabled(), dx, *trained)


class _GroupedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Engine, Weights, Wanted, Delay | None],
        counts: Tensor,
        x: Tensor,
        probs: Tensor,
        *tracked: Tensor,
    ) -> Tensor:
        engine, weights, wanted, _ = ctx.call = call
        y, saved, ctx.memo = engine.forward(x, probs, counts, weights, wanted)
        ctx.save_for_backward(*saved)
        # Weights are held by identity, for their `main_grad`; offloading hooks never see them.
        ctx.tracked, ctx.versions = tracked, _versions(weights)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        engine, weights, wanted, delay = ctx.call
        _check_backward(weights, ctx.versions)
        nodes = [node for node, _ in ctx.next_functions[-len(ctx.tracked) :]]
        routes = [*map(Route.in_this_pass, ctx.tracked, nodes)]
        arguments = ctx.memo, dy.contiguous(), ctx.saved_tensors

        grads: list[Tensor | None] = [None]
        if delay is None:
            gradients = Gradients(weights, routes)
            dx, dp, _ = engine.backward(*arguments, gradients.destinations)
            grads = gradients.finish()
        else:
            dx, dp, wgrad = engine.backward(*arguments, None)
            if routes != [Route.NOWHERE]:
                delay(DelayedWgrad(wgrad, weights, wanted))
        needs_dx, needs_dp = ctx.needs_input_grad[2:4]
        return None, None, dx if needs_dx else None, dp if needs_dp else None, *grads


def _versions(weights: Weights) -> list[int]:
    return [tensor._version for tensor in weights.flat() if not tensor.is_inference()]


def _check_backward(weights: Weights, versions: list[int]) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "GroupedMLP has no second derivative; run backward without create_graph=True."
        )
    if versions != _versions(weights):
        raise RuntimeError(
            "A parameter of GroupedMLP was modified by an inplace operation between forward and "
            "backward; step the optimizer after backward."
        )
