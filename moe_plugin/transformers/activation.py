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

from moe_plugin.backends.activation import Activation
from moe_plugin.backends.interleaving import interleaved
from moe_plugin.layer.activation_fit import POINTS, fit_activation, points


class Match(NamedTuple):
    options: dict[str, Any]  # The arguments of `routed_experts` that describe the activation.
    interleaved: bool  # Whether the rows of gate and up alternate.

    @property
    def activation(self) -> Activation:
        others = {name: value for name, value in self.options.items() if name != "activation"}
        return Activation.named(self.options["activation"], **others)


def match_activation(experts: Any, width: int) -> Match | None:
    """Return what the experts compute now, or None if it is none of our activations."""
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    if torch.compiler.is_compiling():
        # Tracing the activation makes the compiler guard all that it reads. The result is used
        # only while tracing, so these operations are dropped from the compiled graph.
        previous = _specialise_floats(True)
        with torch.no_grad():
            outputs = activation(_inputs.__wrapped__(guard_scalar(width), experts.has_gate))
        _specialise_floats(previous)
    else:
        with _unobserved(), torch.no_grad():
            outputs = activation(_inputs(width, experts.has_gate).clone())
    found = _match_outputs(outputs, experts.has_gate)
    return None if found is None else Match(dict(found[0]), found[1])


def _unobserved() -> contextlib.AbstractContextManager:
    """Hide operations from FLOP counters, fake tensors and selective checkpointing."""
    return _disable_current_modes() if _get_current_dispatch_mode() else contextlib.nullcontext()


@torch.compiler.assume_constant_result
def _specialise_floats(wanted: bool) -> bool:
    """Set the compiler's option while it traces, and return the value that it had.

    Without it, a float that has changed would become an input, and no longer be guarded.
    """
    previous = torch._dynamo.config.specialize_float
    torch._dynamo.config.specialize_float = wanted
    return previous


@functools.cache
def _inputs(width: int, gated: bool) -> Tensor:
    """The points, in rows as wide as the module expects: gate first, and then interleaved."""
    pairs = points()
    rows = -(-len(pairs) // width)
    repeated = pairs[torch.arange(rows * width, device="cpu") % len(pairs)]
    gate, up = repeated.view(rows, width, 2).unbind(2)
    if not gated:
        return gate
    gate_first = torch.cat([gate, up], dim=1)
    return torch.cat([gate_first, interleaved(gate_first, 1, axis=1)])


@torch.compiler.assume_constant_result
def _match_outputs(outputs: Tensor, gated: bool) -> tuple[tuple, bool] | None:
    """Plain tuples, because the compiler takes no other result as a constant."""
    with _unobserved():
        by_order = outputs.double().numpy().reshape(1 + gated, -1)[:, : len(POINTS)]
        return _match(by_order.tobytes(), gated)


@functools.lru_cache(maxsize=256)
def _match(outputs: bytes, gated: bool) -> tuple[tuple, bool] | None:
    by_order = torch.frombuffer(bytearray(outputs), dtype=torch.float64).view(1 + gated, -1)
    for is_interleaved, theirs in zip((False, True), by_order, strict=False):
        if options := fit_activation(theirs, gated):
            return tuple(options.items()), is_interleaved
    return None
