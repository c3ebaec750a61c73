"""Finds out which of our activations a transformers module of experts computes.

A module's flags do not say, and an attribute, a method or `act_fn` may change at any time. So its
activation runs on the CPU at every call, on a few hundred fixed points. Fitting one of ours to the
outputs is slower, and is cached by those outputs.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from moe_plugin.backends.activation import ACTIVATIONS, Activation
from moe_plugin.backends.interleaving import interleaved
from moe_plugin.backends.torch.activations import activate

_SMALL = 2**-6  # A gate below any clamp.
_FAR = 1e6  # A value beyond any clamp.


class Match(NamedTuple):
    options: dict[str, Any]  # The arguments of `routed_experts` that describe the activation.
    interleaved: bool  # Whether the rows of gate and up alternate.


def match_activation(experts: Any, width: int) -> Match | None:
    """Return what the experts compute now, or None if it is none of our activations."""
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    if torch.compiler.is_compiling():
        # Tracing the activation makes the compiler guard all that it reads. The result is used
        # only while tracing, so these operations are dropped from the compiled graph.
        _specialise_floats(experts)
        with torch.no_grad():
            outputs = activation(_inputs.__wrapped__(guard_scalar(width), experts.has_gate))
    else:
        with _unobserved(), torch.no_grad():
            outputs = activation(_inputs(width, experts.has_gate).clone())
    found = _match_outputs(outputs, experts.has_gate)
    return None if found is None else Match(dict(found[0]), found[1])


def _unobserved() -> contextlib.AbstractContextManager:
    """Hide operations from FLOP counters, fake tensors and selective checkpointing."""
    return _disable_current_modes() if _get_current_dispatch_mode() else contextlib.nullcontext()


def _specialise_floats(experts: Any) -> None:
    """The compiler would turn a float that has changed into an input, and stop guarding it."""
    for owner in (experts.config, *experts.modules()):
        for value in vars(owner).values():
            if isinstance(value, float):
                guard_scalar(value)


def _points() -> Tensor:
    """Pairs of a gate and an up. The first two reveal the linear offset and the clamp."""
    sizes = torch.logspace(-2, 3, 31, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    ones = torch.ones_like(values)
    gate = torch.cat([values.new_tensor([_SMALL, _SMALL]), values, ones, values, values])
    up = torch.cat([values.new_tensor([0, _FAR]), ones, values, values, -values])
    return torch.stack([gate, up], dim=1)


@functools.cache
def _inputs(width: int, gated: bool) -> Tensor:
    """The points, in rows as wide as the module expects: gate first, and then interleaved."""
    points = _points()
    rows = -(-len(points) // width)
    repeated = points[torch.arange(rows * width, device="cpu") % len(points)]
    gate, up = repeated.view(rows, width, 2).unbind(2)
    if not gated:
        return gate
    gate_first = torch.cat([gate, up], dim=1)
    return torch.cat([gate_first, interleaved(gate_first, 1, axis=1)])


_POINTS = _points()


@torch.compiler.assume_constant_result
def _match_outputs(outputs: Tensor, gated: bool) -> tuple[tuple, bool] | None:
    """Plain tuples, because the compiler takes no other result as a constant."""
    with _unobserved():
        by_order = outputs.double().numpy().reshape(1 + gated, -1)[:, : len(_POINTS)]
        return _match(by_order.tobytes(), gated)


@functools.lru_cache(maxsize=256)
def _match(outputs: bytes, gated: bool) -> tuple[tuple, bool] | None:
    by_order = torch.frombuffer(bytearray(outputs), dtype=torch.float64).view(1 + gated, -1)
    for is_interleaved, theirs in zip((False, True), by_order, strict=False):
        for name, (_, is_gated) in ACTIVATIONS.items():
            if is_gated == gated and (options := _fit(name, theirs)):
                return tuple(options.items()), is_interleaved
    return None


def _fit(name: str, theirs: Tensor) -> dict[str, Any] | None:
    """Return the options with which the activation of this name gives these outputs, if any do."""
    plain, options = Activation.named(name), {}
    if plain.gated:  # It computes f(gate) * (clip(up) + offset).
        at_small_gate = activate(_POINTS.new_tensor([[_SMALL, 1]]), plain).item()
        offset, far = (theirs[:2] / at_small_gate).tolist()
        clamp = round(far - offset, 6)
        if not 0 < clamp < 2 * _FAR:
            return None
        options = {"clamp": clamp if clamp < _FAR / 2 else None, "linear_offset": round(offset, 6)}
    ours = activate(_POINTS[:, : 1 + plain.gated], Activation.named(name, **options))
    agrees = torch.allclose(theirs, ours.flatten(), rtol=1e-6, atol=1e-6)
    return {"activation": name, **options} if agrees else None
