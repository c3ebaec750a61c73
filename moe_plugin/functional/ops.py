"""The step as `torch.library` operations, for whoever traces it or chooses what to recompute.

Forward returns h beside y. Backward gets h and the inputs, and derives all else from them again.
Eager calls on parameters do not come here, because the dispatcher costs more than the launches.
"""

import functools
import json
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import CustomOpDef, custom_op

from moe_plugin.backends import Needs, step
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.engine import Destinations, Engine, Request, Wanted
from moe_plugin.backends.interface import (
    Destination,
    ExpertTensors,
    Problem,
    Projection,
    ProjectionDestinations,
    Weights,
    whole_tensors,
)
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.storage import Packed, Storage
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.functional.flops import report_flops
from moe_plugin.functional.inputs import check_weights, checked_batch


class Plan(NamedTuple):
    """What an operation runs. A graph holds it as text."""

    choice: EngineChoice
    device: torch.device
    dtype: torch.dtype
    is_routed: bool
    top_k: int | None = None  # if it is routed by a map

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Plan":
        """The inverse of `plans.plan_for`."""
        *fields, (is_routed, top_k), device, dtype = json.loads(text)
        sizes, activation, needs, ranks, storage, (backend, fp8, interleave) = fields
        sizes, activation, needs = tuple(sizes), Activation(*activation), Needs(*needs)
        ranks, storage = tuple(ranks), Storage(*storage) if storage else None
        choice = EngineChoice(backend, sizes, activation, needs, fp8, interleave, ranks, storage)
        dtype = getattr(torch, dtype.removeprefix("torch."))
        return Plan(choice, torch.device(device), dtype, is_routed, top_k)

    @property
    def problem(self) -> Problem:
        return self.choice.problem_on(self.device, self.dtype)

    @property
    def engine(self) -> Engine:
        return self.choice.engine_on(self.device, self.dtype)

    def batch(self, x: Tensor, assignment: Tensor, probs: Tensor) -> Batch:
        routing = Routing(assignment, top_k=self.top_k) if self.is_routed else None
        return checked_batch(self.problem, Batch(x, probs, routing or assignment))

    def num_rows(self, probs: Tensor) -> int:
        return probs.shape[0] * self.top_k if self.top_k else probs.numel()

    def weights(self, tensors: list[Tensor]) -> Weights:
        """From `Weights.flat()` and then `flat_factors()`."""
        ranks = self.choice.ranks
        end = len(tensors) - sum(2 for rank in ranks if rank)  # of the weights and biases
        fc1, fc2 = self._projection(tensors[: end // 2]), self._projection(tensors[end // 2 : end])
        return Weights(fc1, fc2).with_factors(ranks, tensors[end:])

    def _projection(self, tensors: list[Tensor]) -> Projection:
        experts, storage = self.choice.sizes[0], self.choice.storage
        if tensors[0].dim() == 2:  # Each expert has its own.
            return Projection(tuple(tensors[:experts]), tuple(tensors[experts:]) or None)
        weight = Packed(*tensors[:2]) if storage and storage.codes else tensors[0]
        has_bias = len(tensors) > len(whole_tensors(weight))
        return Projection(weight, tensors[-1] if has_bias else None)


def _forward(
    plan: str, x: Tensor, assignment: Tensor, probs: Tensor, tensors: list[Tensor]
) -> tuple[Tensor, Tensor]:
    parsed = Plan.parse(plan)
    request = Request(parsed.weights(tensors), Wanted(backward=False))
    check_weights(parsed.problem, request.weights)
    y, saved = step.forward(parsed.engine, request, parsed.batch(x, assignment, probs))
    assert saved.h is not None, "a traceable engine returns it"
    return y, saved.h


def _fake_forward(plan: str, x: Tensor, assignment: Tensor, probs: Tensor, tensors: object) -> Any:
    parsed = Plan.parse(plan)
    (width, _), _ = parsed.problem.weight_shapes()
    return x.new_empty(x.shape), x.new_empty(parsed.num_rows(probs), width)


def _backward(
    plan: str, needed: list[bool], dy: Tensor, saved: list[Tensor], tensors: list[Tensor]
) -> list[Tensor]:
    """`saved` is h and the batch. Return dp, and the gradient of each `needed` one of `_groups`."""
    parsed, (h, x, assignment, probs), dy = Plan.parse(plan), saved, dy.contiguous()
    weights = parsed.weights(tensors)
    request = Request(weights, _wanted(needed, weights))
    # If nothing reads x, it was not kept, and dy has the same shape.
    batch = parsed.batch(x if request.wanted.reads_x else dy, assignment, probs)
    each = zip(_groups(x, weights)[1:5], needed[1:5], strict=True)
    gradients = [_empty_gradient(group) if is_needed else None for group, is_needed in each]
    dw1, db1, dw2, db2 = (None if each is None else Destination(each, False) for each in gradients)
    into = Destinations(ProjectionDestinations(dw1, db1), ProjectionDestinations(dw2, db2))
    again = step.saved_again(parsed.engine, batch, h.contiguous())
    dx, dp, _, dfactors = step.backward(parsed.engine, request, dy, again, into)
    results: Any = compress((dx, *gradients, *dfactors), needed)
    return [dp, *(result.contiguous() for result in results)]


def _fake_backward(
    plan: str, needed: list[bool], dy: Tensor, saved: list[Tensor], tensors: list[Tensor]
) -> list[Tensor]:
    groups = compress(_groups(dy, Plan.parse(plan).weights(tensors)), needed)
    return [*map(_empty_gradient, (saved[-1], *groups))]


def _groups(x: Tensor, weights: Weights) -> tuple[Any, ...]:
    """The inputs that get one gradient each, stacked if the experts have tensors of their own."""
    return x, *weights.fc1.parameters(), *weights.fc2.parameters(), *weights.flat_factors()


def _empty_gradient(group: ExpertTensors) -> Tensor:
    if isinstance(group, Tensor):
        return group.new_empty(group.shape)
    return group[0].new_empty(len(group), *group[0].shape)


def _wanted(needed: list[bool], weights: Weights) -> Wanted:
    x, w1, b1, w2, b2, *factors = needed
    split = len(weights.fc1.factors or ())
    return Wanted(True, x, w1 or b1, w2 or b2, any(factors[:split]), any(factors[split:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (ctx.plan, x, assignment, probs, tensors), (_, h) = inputs, output
    groups = _groups(x, weights := Plan.parse(ctx.plan).weights(tensors))
    ctx.needed = [any(each.requires_grad for each in whole_tensors(group)) for group in groups]
    ctx.wanted = _wanted(ctx.needed, weights)
    ctx.mark_non_differentiable(h)
    ctx.set_materialize_grads(False)
    kept = x if ctx.wanted.reads_x else x.new_empty(0)
    ctx.save_for_backward(h, kept, assignment, probs, *tensors)


def _differentiate(backward: CustomOpDef, ctx: Any, dy: Tensor, _: None) -> tuple[object, ...]:
    plan, (h, x, assignment, probs, *tensors) = Plan.parse(ctx.plan), ctx.saved_tensors
    report_flops(plan.problem, plan.num_rows(probs), ctx.wanted)
    dp, *given = backward(ctx.plan, ctx.needed, dy, [h, x, assignment, probs], tensors)
    gradients: list[Tensor | None] = []
    for group, is_needed in zip(_groups(x, plan.weights(tensors)), ctx.needed, strict=True):
        if not is_needed:
            gradients += [None] * len(whole_tensors(group))
        else:
            gradients += [given.pop(0)] if isinstance(group, Tensor) else given.pop(0).unbind()
    return None, gradients[0], None, dp, gradients[1:]


def _register(name: str, *tags: torch.Tag) -> tuple[CustomOpDef, CustomOpDef]:
    forward = custom_op(f"moe_plugin::{name}", _forward, mutates_args=(), tags=tags)
    backward = custom_op(f"moe_plugin::{name}_backward", _backward, mutates_args=(), tags=tags)
    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)
    forward.register_autograd(functools.partial(_differentiate, backward), setup_context=_save)
    return forward, backward


experts, experts_backward = _register("experts")
# For calls whose counts pass through the host. Inductor keeps these out of its CUDA graphs, which
# would replay the counts of the call that they captured.
uncapturable_experts, _ = _register("uncapturable_experts", torch.Tag.cudagraph_unsafe)
