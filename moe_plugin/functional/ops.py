"""The step as `torch.library` operations, for whoever traces it or chooses what to recompute.

Forward returns h beside y. Backward gets h and the inputs, and derives all else from them again.
Eager calls on parameters do not come here: the dispatcher costs the host more than the launches.
"""

import functools
import json
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moe_plugin.backends import Needs, engine_for
from moe_plugin.backends.engine import Wanted
from moe_plugin.backends.interface import (
    Activation,
    Destination,
    Problem,
    Projection,
    Weights,
    whole_tensors,
)
from moe_plugin.backends.routing import Routed
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.functional import Call
from moe_plugin.functional.inputs import check_weights, checked_counts, checked_routes, checked_rows


def plan_for(call: Call, weight: Tensor, routed: bool) -> str:
    """What the operations are to run, as text that a graph can hold. "" if they cannot."""
    device, dtype = weight.device, weight.dtype
    if device.type != "meta" and torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
    activation = call.activation
    numbers = (*call.sizes, activation.clamp or 0.0, activation.linear_offset, call.interleave or 0)
    words = (call.backend, activation.function, activation.gated, call.fp8, routed)
    return _plan(
        tuple(guard_scalar(number) for number in numbers), words, (*call.needs,), dtype, device
    )


@torch.compiler.assume_constant_result
def _plan(numbers: Any, words: Any, needs: Any, dtype: torch.dtype, device: torch.device) -> str:
    plan = json.dumps([numbers, words, needs, str(dtype).removeprefix("torch."), str(device)])
    return plan if isinstance(_engines(plan)[0], SixGemms) else ""


def _engines(plan: str) -> tuple[Any, Any]:
    """The backend's, and the one to call: itself, or routing around it."""
    backend, problem, needs, routed = _parsed(plan)
    engine = engine_for(backend, problem, needs)
    return engine, Routed(engine) if routed else engine


@functools.cache
def _parsed(plan: str) -> tuple[str, Problem, Needs, bool]:
    (*sizes, clamp, offset, interleave), words, needs, dtype, device = json.loads(plan)
    backend, function, gated, fp8, routed = words
    experts, hidden, width = sizes
    activation, place = Activation(function, gated, clamp or None, offset), torch.device(device)
    problem = Problem(
        experts, hidden, width, activation, getattr(torch, dtype), place, fp8, interleave or None
    )
    return backend, problem, Needs(*needs), routed


def run(plan: str, x: Tensor, choices: Tensor, probs: Tensor, weights: Weights) -> Tensor:
    """`choices` are the counts or, in a plan that is routed, the indices."""
    if (
        x.device.type != "meta"
        and torch.is_autocast_enabled(x.device.type)
        and x.dtype != torch.float64
    ):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    lists = [[*whole_tensors(tensors)] for projection in weights for tensors in projection]
    return torch.ops.moe_plugin.experts(plan, x, choices, probs, *lists)[0]


def _weights(*lists: list[Tensor]) -> Weights:
    is_stacked = lists[0][0].dim() == 3
    w1, b1, w2, b2 = ((each[0] if is_stacked else tuple(each)) if each else None for each in lists)
    assert w1 is not None
    assert w2 is not None
    return Weights(Projection(w1, b1), Projection(w2, b2))


def _checked(plan: str, x: Tensor, choices: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In the order in which an engine takes them."""
    _, problem, _, routed = _parsed(plan)
    if routed:
        x, choices, probs = checked_routes(problem, x, choices, probs)
        return x, probs, choices
    x, probs = checked_rows(problem, x, probs)
    return x, probs, checked_counts(choices, problem.num_experts, len(x))


@torch.library.custom_op("moe_plugin::experts", mutates_args=())
def experts(
    plan: str,
    x: Tensor,
    choices: Tensor,
    probs: Tensor,
    w1: list[Tensor],
    b1: list[Tensor],
    w2: list[Tensor],
    b2: list[Tensor],
) -> tuple[Tensor, Tensor]:
    (inner, engine), weights = _engines(plan), _weights(w1, b1, w2, b2)
    check_weights(inner.problem, weights)
    y, saved, _ = engine.forward(*_checked(plan, x, choices, probs), weights, Wanted(False))
    return y, saved[-1]  # with no x to keep, h comes last


@experts.register_fake
def _(plan: str, x: Tensor, choices: Tensor, probs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    width = _parsed(plan)[1].weight_shapes()[0][0]
    return x.new_empty(x.shape), x.new_empty(probs.numel(), width)


@torch.library.custom_op("moe_plugin::experts_backward", mutates_args=())
def experts_backward(
    plan: str,
    x: Tensor,
    choices: Tensor,
    probs: Tensor,
    w1: list[Tensor],
    b1: list[Tensor],
    w2: list[Tensor],
    b2: list[Tensor],
    h: Tensor,
    dy: Tensor,
    needed: list[bool],
) -> list[Tensor]:
    """dp, then those `needed` among the gradients of x, w1, b1, w2 and b2, each stacked.

    If neither of fc1's is, x is not read.
    """
    (_, engine), lists, dy = _engines(plan), (w1, b1, w2, b2), dy.contiguous()
    wanted = Wanted(True, needed[0], any(needed[1:3]), any(needed[3:]))
    inputs = _checked(plan, x if wanted.fc1 else dy, choices, probs)
    saved, memo = engine.restore(*inputs, _weights(*lists), wanted, h.contiguous())
    grads = _empty_grads(lists, needed[1:])
    into = [None if grad is None else Destination(grad, accumulate=False) for grad in grads]
    dx, dp, _ = engine.backward(memo, dy, saved, (into[:2], into[2:]))
    return [dp, *(grad for grad in (dx, *grads) if grad is not None)]


@experts_backward.register_fake
def _(plan: str, x: Tensor, choices: Tensor, probs: Tensor, *rest: Any) -> list[Tensor]:
    *lists, _, dy, needed = rest
    grads = [dy.new_empty(dy.shape) if needed[0] else None, *_empty_grads(lists, needed[1:])]
    return [probs.new_empty(probs.shape), *(grad for grad in grads if grad is not None)]


def _empty_grads(lists: Any, needed: list[bool]) -> list[Tensor | None]:
    experts = () if lists[0][0].dim() == 3 else (len(lists[0]),)
    return [
        each[0].new_empty(*experts, *each[0].shape) if is_needed else None
        for each, is_needed in zip(lists, needed, strict=True)
    ]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.plan, x, choices, probs, *lists = inputs
    ctx.needed = [x.requires_grad, *(any(t.requires_grad for t in each) for each in lists)]
    ctx.lengths = [*map(len, lists)]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    kept = x if any(ctx.needed[1:3]) else x.new_empty(0)
    ctx.save_for_backward(kept, choices, probs, output[1], *(t for each in lists for t in each))


def _backward(ctx: Any, dy: Tensor, _: None) -> tuple[Any, ...]:
    x, choices, probs, h, *flat = ctx.saved_tensors
    lists = [[flat.pop(0) for _ in range(length)] for length in ctx.lengths]
    dp, *given = experts_backward(ctx.plan, x, choices, probs, *lists, h, dy, ctx.needed)
    dx, *grads = (given.pop(0) if is_needed else None for is_needed in ctx.needed)
    is_stacked = lists[0][0].dim() == 3
    each = (
        [None] * length if grad is None else [grad] if is_stacked else [*grad.unbind()]
        for grad, length in zip(grads, ctx.lengths, strict=True)
    )
    return None, dx, None, dp, *each


experts.register_autograd(_backward, setup_context=_keep)
