"""The step as `torch.library` operations, for whoever traces it or chooses what to recompute.

Forward returns h beside y. Backward gets h and the inputs, and derives all else from them again.
Eager calls on parameters do not come here, because the dispatcher costs more than the launches.
"""

import functools
import json
from collections.abc import Sequence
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
    Factors,
    Problem,
    Projection,
    ProjectionDestinations,
    Weights,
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
        *fields, device, dtype, is_routed, top_k = json.loads(text)
        sizes, activation, needs, ranks, storage, (backend, fp8, interleave) = fields
        options = fp8, interleave, tuple(ranks), Storage(*storage) if storage else None
        choice = EngineChoice(
            backend, tuple(sizes), Activation(*activation), Needs(*needs), *options
        )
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


def _forward(
    plan: str,
    x: Tensor,
    assignment: Tensor,
    probs: Tensor,
    w1: list[Tensor],
    b1: list[Tensor],
    w2: list[Tensor],
    b2: list[Tensor],
    factors: list[Tensor],
) -> tuple[Tensor, Tensor]:
    parsed = Plan.parse(plan)
    weights = _weights(w1, b1, w2, b2).with_factors(parsed.choice.ranks, factors)
    check_weights(parsed.problem, weights)
    request = Request(weights, Wanted(backward=False))
    y, saved = step.forward(parsed.engine, request, parsed.batch(x, assignment, probs))
    assert saved.h is not None, "a traceable engine returns it"
    return y, saved.h


def _fake_forward(
    plan: str, x: Tensor, assignment: Tensor, probs: Tensor, *weights: list[Tensor]
) -> tuple[Tensor, Tensor]:
    parsed = Plan.parse(plan)
    (width, _), _ = parsed.problem.weight_shapes()
    return x.new_empty(x.shape), x.new_empty(parsed.num_rows(probs), width)


def _backward(
    plan: str,
    needed: list[bool],
    dy: Tensor,
    h: Tensor,
    x: Tensor,
    assignment: Tensor,
    probs: Tensor,
    w1: list[Tensor],
    b1: list[Tensor],
    w2: list[Tensor],
    b2: list[Tensor],
    factors: list[Tensor],
) -> list[Tensor]:
    """Return dp, then the `needed` gradients of x, of w1, b1, w2 and b2, and of the factors."""
    parsed, wanted, dy = Plan.parse(plan), _wanted(needed), dy.contiguous()
    weights = _weights(w1, b1, w2, b2).with_factors(parsed.choice.ranks, factors)
    engine, request = parsed.engine, Request(weights, wanted)
    # If nothing reads x, it was not kept, and dy has the same shape.
    batch = parsed.batch(x if wanted.reads_x else dy, assignment, probs)
    gradients = _empty_gradients((w1, b1, w2, b2), needed)
    dw1, db1, dw2, db2 = (None if each is None else Destination(each, False) for each in gradients)
    into = Destinations(ProjectionDestinations(dw1, db1), ProjectionDestinations(dw2, db2))
    saved = step.saved_again(engine, batch, h.contiguous())
    dx, dp, _, dfactors = step.backward(engine, request, dy, saved, into)
    gradients += [each.contiguous() for each in dfactors if each is not None]
    return [dp, *(each for each in (dx, *gradients) if each is not None)]


def _fake_backward(
    plan: str,
    needed: list[bool],
    dy: Tensor,
    h: Tensor,
    x: Tensor,
    assignment: Tensor,
    probs: Tensor,
    *weights: list[Tensor],
) -> list[Tensor]:
    *parameters, factors = weights
    dx = dy.new_empty(dy.shape) if needed[0] else None
    gradients = [dx, *_empty_gradients(parameters, needed)]
    gradients += [each.new_empty(each.shape) for each in compress(factors, _trained(plan, needed))]
    return [probs.new_empty(probs.shape), *(each for each in gradients if each is not None)]


def _wanted(needed: list[bool]) -> Wanted:
    x, w1, b1, w2, b2, fc1_factors, fc2_factors = needed
    return Wanted(True, x, w1 or b1, w2 or b2, fc1_factors, fc2_factors)


def _trained(plan: str, needed: list[bool]) -> list[bool]:
    """For each factor, whether it gets a gradient."""
    pairs = compress(needed[-2:], Plan.parse(plan).choice.ranks)
    return [is_needed for is_needed in pairs for _ in Factors._fields]


def _weights(w1: list[Tensor], b1: list[Tensor], w2: list[Tensor], b2: list[Tensor]) -> Weights:
    def held(tensors: list[Tensor]) -> ExpertTensors:
        if not _are_stacked(w1):
            return tuple(tensors)
        return tensors[0] if len(tensors) == 1 else Packed(*tensors)

    return Weights(*(Projection(held(w), held(b) if b else None) for w, b in ((w1, b1), (w2, b2))))


def _are_stacked(weights: list[Tensor]) -> bool:
    return weights[0].dim() > 2


def _empty_gradients(weights: Sequence[list[Tensor]], needed: list[bool]) -> list[Tensor | None]:
    experts = () if _are_stacked(weights[0]) else (len(weights[0]),)
    return [
        each[0].new_empty(*experts, *each[0].shape) if is_needed else None
        for each, is_needed in zip(weights, needed[1:5], strict=True)
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.plan, x, assignment, probs, *weights = inputs
    (*parameters, factors), (r1, r2) = weights, Plan.parse(ctx.plan).choice.ranks
    groups = ([x], *parameters, factors[:2] if r1 else [], factors[-2:] if r2 else [])
    ctx.needed = [any(t.requires_grad for t in each) for each in groups]
    ctx.lengths = [*map(len, weights)]
    _, h = output
    ctx.mark_non_differentiable(h)
    ctx.set_materialize_grads(False)
    kept = x if _wanted(ctx.needed).reads_x else x.new_empty(0)
    ctx.save_for_backward(h, kept, assignment, probs, *(t for each in weights for t in each))


def _differentiate(backward: CustomOpDef, ctx: Any, dy: Tensor, _: None) -> tuple[object, ...]:
    h, x, assignment, probs, *flat = ctx.saved_tensors
    weights = [[flat.pop(0) for _ in range(length)] for length in ctx.lengths]
    wanted, plan = _wanted(ctx.needed), Plan.parse(ctx.plan)
    report_flops(
        plan.problem, plan.num_rows(probs), wanted.dx + wanted.fc1, 1 + wanted.fc2, low_rank=2
    )
    dp, *given = backward(ctx.plan, ctx.needed, dy, h, x, assignment, probs, *weights)
    dx, *gradients = (given.pop(0) if is_needed else None for is_needed in ctx.needed[:5])
    dfactors = [given.pop(0) if each else None for each in _trained(ctx.plan, ctx.needed)]
    is_stacked = _are_stacked(weights[0])
    each = (
        [None] * length if gradient is None else [gradient] if is_stacked else [*gradient.unbind()]
        for gradient, length in zip(gradients, ctx.lengths[:4], strict=True)
    )
    return None, dx, None, dp, *each, dfactors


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
