"""The layer's computation as a function of tensors, whoever owns the weights."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends import step
from moe_plugin.backends.engine import Engine, Request, Wanted
from moe_plugin.backends.interface import Weights
from moe_plugin.backends.step import Batch
from moe_plugin.backends.weight_cache import WeightSource
from moe_plugin.functional.flops import report_flops
from moe_plugin.functional.gradients import GradientPolicy, Unchanged
from moe_plugin.functional.inputs import check_weights, checked_batch


def experts(
    engine: Engine,
    batch: Batch,
    weights: Weights,
    policy: GradientPolicy,
    cache: WeightSource | None = None,
) -> Tensor:
    """Run the experts in eager mode. `ops` does the same as a custom op."""
    check_weights(engine.problem, weights)
    batch = checked_batch(engine.problem, batch)
    request = Request(weights, wanted_for(weights, batch.x.requires_grad), cache)
    call = _Call(engine, request, policy)
    inputs = (*weights.flat_factors(), *policy.graph_inputs(weights))
    return _GroupedMLP.apply(call, batch, batch.x, batch.probs, *inputs)


def wanted_for(weights: Weights, dx: bool) -> Wanted:
    fc1, fc2 = weights
    return Wanted(
        torch.is_grad_enabled(),
        dx,
        _are_trained(fc1.flat()),
        _are_trained(fc2.flat()),
        _are_trained(fc1.factors or ()),
        _are_trained(fc2.factors or ()),
    )


def _are_trained(tensors: Sequence[Tensor]) -> bool:
    for each in tensors:  # noqa: SIM110 (a generator would cost more than the test)
        if each.requires_grad and not each.is_inference():
            return True
    return False


class _Call(NamedTuple):
    """It holds the weights by identity, for their owner's sake. Offloading hooks never see them."""

    engine: Engine
    request: Request
    policy: GradientPolicy

    def with_factors(self, ranks: tuple[int, int], factors: Sequence[Tensor]) -> "_Call":
        weights = self.request.weights.with_factors(ranks, factors)
        return self._replace(request=self.request._replace(weights=weights))


class _GroupedMLP(torch.autograd.Function):
    @classmethod
    def apply(cls, *inputs: object) -> Tensor:
        """`Function.apply` only prepares each input for functorch, and there can be hundreds."""
        if torch._C._are_functorch_transforms_active():
            return super().apply(*inputs)  # which refuses, and says why
        return super(torch.autograd.Function, cls).apply(*inputs)  # type: ignore[misc]

    @staticmethod
    def forward(ctx: Any, call: _Call, batch: Batch, *graph_inputs: Tensor) -> Tensor:
        engine, request, _ = call
        y, saved = step.forward(engine, request, batch)
        report_flops(engine.problem, saved.probs.shape[0])
        ctx.save_for_backward(*(factors := request.weights.flat_factors()), *saved.tensors())
        if factors:  # They are often temporary, so only autograd holds them, and can free them.
            call = call.with_factors((0, 0), ())
        ctx.call, ctx.outline, ctx.num_factors = call, saved.outline(), len(factors)
        if request.wanted.backward:
            ctx.parameters = Unchanged([p for p in request.weights.flat() if not p.is_inference()])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        (engine, request, policy), tensors, num_factors = call, ctx.saved_tensors, ctx.num_factors
        if num_factors:
            request = call.with_factors(engine.problem.ranks, tensors[:num_factors]).request
        _check_backward(ctx.parameters)
        saved, wanted = ctx.outline.filled(tensors[num_factors:]), request.wanted
        report_flops(engine.problem, saved.probs.shape[0], wanted)
        nodes = [node for node, _ in ctx.next_functions[2 + num_factors :]]
        run = functools.partial(step.backward, engine, request, dy.contiguous(), saved)
        (dx, dp, _, factors), gradients = policy.backward(run, call.request.weights, nodes)
        needs_dx, needs_dp = ctx.needs_input_grad[2:4]
        return None, None, dx if needs_dx else None, dp if needs_dp else None, *factors, *gradients


def _check_backward(parameters: Unchanged) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "GroupedMLP has no second derivative; run backward without create_graph=True."
        )
    if not parameters.holds():
        raise RuntimeError(
            "A parameter of GroupedMLP was modified by an inplace operation between forward and "
            "backward; step the optimizer after backward."
        )
