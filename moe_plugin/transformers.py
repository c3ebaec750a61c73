"""The experts of transformers' models, as `experts_implementation="moe_plugin"`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_plugin.backends.interface import ACTIVATIONS, Activation
from moe_plugin.backends.interleaving import gate_first, interleaved
from moe_plugin.backends.torch.kernels import activate
from moe_plugin.errors import SettingError
from moe_plugin.layer.routed_experts import routed_experts

__all__ = ["register"]
_NAME = "moe_plugin"
_FAR = 1e6  # beyond any clamp


def register() -> None:
    """Add "moe_plugin" to transformers' implementations of experts."""
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        raise SettingError(
            f"transformers {transformers.__version__} has no registry of experts; "
            "pip install 'moe_plugin[transformers]'."
        )
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    w1, w2 = getattr(experts, first), experts.down_proj
    b1, b2 = (
        (getattr(experts, f"{first}_bias"), experts.down_proj_bias)
        if experts.has_bias
        else (None, None)
    )
    # Only now: recomputation must evaluate peft's weights in the order that forward did.
    activation, clamp, offset, alternates = _mathematics_of(experts)
    order = experts.is_transposed, w1.is_cpu
    w1, w2 = _in_our_order(w1, alternates, *order), _in_our_order(w2, False, *order)
    if alternates and b1 is not None:
        b1 = gate_first(b1, 1, axis=1)
    # Expert parallelism marks another rank's slot with an index past the last.
    indices = top_k_index.masked_fill(top_k_index >= w1.shape[0], -1)
    return routed_experts(
        *(hidden_states, indices, top_k_weights, w1, w2, b1, b2),
        activation=activation,
        clamp=clamp,
        linear_offset=offset,
    ).to(hidden_states.dtype)


def _in_our_order(weight: Tensor, alternates: bool, transposed: bool, any_strides: bool) -> Tensor:
    """With one copy at most. A CPU multiplies by a transpose much faster than it makes one."""
    if transposed and any_strides:
        return (gate_first(weight, 1, axis=2) if alternates else weight).mT
    weight = weight.mT if transposed else weight
    return (gate_first(weight, 1, axis=1) if alternates else weight).contiguous()


class _Mathematics(NamedTuple):
    activation: str
    clamp: float | None
    linear_offset: float
    alternates: bool  # gate and up, row by row


def _mathematics_of(experts: Any) -> _Mathematics:
    """A module's flags do not tell its activation, so it is run on numbers, once."""
    if not hasattr(experts, "_moe_plugin_mathematics"):
        # A plain tuple, so that a pickled model does not need this package.
        experts._moe_plugin_mathematics = (*_identify(experts),)
    return experts._moe_plugin_mathematics


@torch.compiler.disable(reason="moe_plugin must see the experts run once before they are compiled")
def _identify(experts: Any) -> _Mathematics:
    if getattr(experts, "has_post_expert_norm", False):
        raise _refusal(experts, "it has a norm after each expert")
    if others := [name for name, _ in experts.named_parameters() if "_proj" not in name]:
        raise _refusal(experts, f"it has a parameter of another kind, {others[0]}")
    width = experts.down_proj.shape[1 if experts.is_transposed else 2]
    for name, (_, gated) in ACTIVATIONS.items():
        for alternates in (False, True)[: 1 + gated] if gated == experts.has_gate else ():
            theirs = functools.partial(_their_activation, experts, width, alternates)
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                if found := _fitted(name, theirs):
                    return _Mathematics(name, found.clamp, found.linear_offset, alternates)
    raise _refusal(experts, f"its activation is none of {', '.join(ACTIVATIONS)}")


def _their_activation(experts: Any, width: int, alternates: bool, h: Tensor) -> Tensor:
    """Of rows with a gate and an up, or one value. Each row is as wide as the module expects."""
    h = h.repeat_interleave(width, dim=1)
    if not experts.has_gate:
        return experts.act_fn(h)[:, :1]
    return experts._apply_gate(interleaved(h, 1, axis=1) if alternates else h)[:, :1]


def _fitted(name: str, theirs: Callable[[Tensor], Tensor]) -> Activation | None:
    """The activation of this name, with whatever clamp and offset make it equal theirs."""
    on_cpu: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    ours = Activation.named(name)
    if ours.gated:  # f(gate) * (clip(up) + offset), at a gate too small to be clamped
        points = torch.tensor([[2**-6, 0], [2**-6, _FAR], [2**-6, 1]], **on_cpu)
        offset, far = (theirs(points[:2]) / activate(points[2:], ours)).flatten().tolist()
        clamp = round(far - offset, 6)
        if not clamp > 0:
            return None
        ours = Activation(
            ours.function, True, clamp if clamp < _FAR / 2 else None, round(offset, 6)
        )
    sizes = torch.logspace(-2, 3, 31, **on_cpu)
    values = torch.cat([-sizes, sizes])
    grid = torch.cartesian_prod(values, values) if ours.gated else values[:, None]
    return ours if torch.allclose(theirs(grid).double(), activate(grid, ours), 1e-6, 1e-6) else None


def _refusal(experts: nn.Module, reason: str) -> SettingError:
    return SettingError(
        f"{type(experts).__name__} cannot run on experts_implementation={_NAME!r}: {reason}. "
        "Use 'grouped_mm' or 'eager'."
    )
