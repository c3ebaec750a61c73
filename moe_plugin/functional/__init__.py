"""The layer's computation as a function of tensors, whoever owns the weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends import Needs, engine_for
from moe_plugin.backends.engine import Engine, Wanted
from moe_plugin.backends.interface import Activation, Problem, Weights
from moe_plugin.backends.routing import Routed
from moe_plugin.functional.delay import Delay, DelayedWgrad
from moe_plugin.functional.gradients import Gradients, Route
from moe_plugin.functional.inputs import (
    check_weights,
    checked_counts,
    checked_routes,
    checked_rows,
    compute_dtype,
)
from moe_plugin.functional.observed import Observed, is_counting_flops


class Call(NamedTuple):
    """All that chooses an engine, but for the device and the dtype."""

    backend: str
    sizes: tuple[int, ...]  # E, H and F
    activation: Activation
    needs: Needs
    fp8: str | None = None
    interleave: int | None = None

    def engine_for(self, weight: Tensor) -> Engine:
        return self.engine_on(weight.device, compute_dtype(weight))

    def engine_on(self, device: torch.device, dtype: torch.dtype) -> Engine:
        experts, hidden, width = self.sizes
        problem = Problem(
            experts, hidden, width, self.activation, dtype, device, self.fp8, self.interleave
        )
        return engine_for(self.backend, problem, self.needs)


class Routing(NamedTuple):
    """What a module gets in place of the counts when its rows are unsorted tokens."""

    indices: Tensor
    most_rows: int | None = None


def grouped_mlp(
    engine: Engine,
    x: Tensor,
    tokens_per_expert: Tensor | Sequence[int],
    probs: Tensor,
    weights: Weights,
    delay: Delay | None = None,
    replayed: bool = False,
) -> Tensor:
    """Run each expert on its rows.

    With a `delay`, backward may hand it the wgrads to run later. `replayed` says that Megatron
    captures the layer around the call as a CUDA graph.
    """
    check_weights(engine.problem, weights)
    x, probs = checked_rows(engine.problem, x, probs)
    counts = checked_counts(tokens_per_expert, engine.problem.num_experts, x.shape[0])
    return _apply(_observed(engine, x), x, counts, probs, weights, delay, replayed)


def routed_mlp(
    engine: Engine,
    tokens: Tensor,
    indices: Tensor,
    probs: Tensor,
    weights: Weights,
    delay: Delay | None = None,
    replayed: bool = False,
    most_rows: int | None = None,
) -> Tensor:
    """Run each token on its experts, and sum the results. At most `most_rows` slots are live."""
    check_weights(engine.problem, weights)
    tokens, indices, probs = checked_routes(engine.problem, tokens, indices, probs)
    routed = Routed(_observed(engine, tokens), most_rows)
    return _apply(routed, tokens, indices, probs, weights, delay, replayed)


def _observed(engine: Engine, x: Tensor) -> Any:
    return Observed(engine) if x.is_meta or is_counting_flops() else engine


def _apply(
    engine: Any,
    x: Tensor,
    counts: Tensor,
    probs: Tensor,
    weights: Weights,
    delay: Delay | None,
    replayed: bool,
) -> Tensor:
    call = engine, weights, wanted_for(weights, x.requires_grad), delay, replayed
    return _GroupedMLP.apply(call, counts, x, probs, *(delay.tracked if delay else weights.flat()))


def wanted_for(weights: Weights, dx: bool) -> Wanted:
    fc1, fc2 = any(map(_is_trained, weights.fc1.flat())), any(map(_is_trained, weights.fc2.flat()))
    return Wanted(torch.is_grad_enabled(), dx, fc1, fc2)


def _is_trained(weight: Tensor) -> bool:
    return weight.requires_grad and not weight.is_inference()


class _GroupedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Engine, Weights, Wanted, Delay | None, bool],
        counts: Tensor,
        x: Tensor,
        probs: Tensor,
        *tracked: Tensor,
    ) -> Tensor:
        engine, weights, wanted, *_ = ctx.call = call
        y, saved, ctx.memo = engine.forward(x, probs, counts, weights, wanted)
        ctx.save_for_backward(*saved)
        # Weights are held by identity, for their `main_grad`; offloading hooks never see them.
        ctx.tracked = tracked
        ctx.versions = [(each, each._version) for each in weights.flat() if not each.is_inference()]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        engine, weights, _, delay, replayed = ctx.call
        _check_backward(ctx.versions)
        nodes = [node for node, _ in ctx.next_functions[-len(ctx.tracked) :]]
        routes = [*map(Route.in_this_pass, ctx.tracked, nodes)]
        arguments = ctx.memo, dy.contiguous(), ctx.saved_tensors
        if delay is not None:
            routes = delay.routes(routes)
        elif replayed:
            routes = [*map(Route.for_replay, routes, ctx.tracked)]
        grads: list[Tensor | None] = [None] * len(ctx.tracked)
        if delay is not None and delay.may_wait and Route.CALLER not in routes:
            dx, dp, wgrad = engine.backward(*arguments, None)
            if any(asked := [route is not Route.NOWHERE for route in routes]):
                delay.put(DelayedWgrad(wgrad, weights, asked))
        else:
            gradients = Gradients(weights, routes)
            dx, dp, _ = engine.backward(*arguments, gradients.destinations)
            grads = gradients.finish()
            if delay is not None and any(route is not Route.NOWHERE for route in routes):
                delay.put(None)
        needs_dx, needs_dp = ctx.needs_input_grad[2:4]
        return None, None, dx if needs_dx else None, dp if needs_dp else None, *grads


def _check_backward(versions: list[tuple[Tensor, int]]) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "GroupedMLP has no second derivative; run backward without create_graph=True."
        )
    if any(weight._version != version for weight, version in versions):
        raise RuntimeError(
            "A parameter of GroupedMLP was modified by an inplace operation between forward and "
            "backward; step the optimizer after backward."
        )
