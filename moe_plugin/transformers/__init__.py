"""The experts of transformers' models, as `experts_implementation="moe_plugin"`."""

from typing import Any

from torch import Tensor, nn

from moe_plugin.backends.interface import ACTIVATIONS
from moe_plugin.backends.interleaving import gate_first
from moe_plugin.errors import SettingError
from moe_plugin.layer.routed_experts import routed_experts
from moe_plugin.transformers.activation import match_activation

__all__ = ["register"]
_NAME = "moe_plugin"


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
    _check_structure(experts)
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    w1, w2 = getattr(experts, first), experts.down_proj
    b1, b2 = (
        (getattr(experts, f"{first}_bias"), experts.down_proj_bias)
        if experts.has_bias
        else (None, None)
    )
    match = match_activation(experts, width=w2.shape[1 if experts.is_transposed else 2])
    if match is None:
        raise _refusal(experts, f"its activation is none of {', '.join(ACTIVATIONS)}")
    order = experts.is_transposed, w1.is_cpu
    w1, w2 = _in_our_order(w1, match.interleaved, *order), _in_our_order(w2, False, *order)
    if match.interleaved and b1 is not None:
        b1 = gate_first(b1, 1, axis=1)
    # Expert parallelism marks another rank's slot with an index past the last.
    indices = top_k_index.masked_fill(top_k_index >= w1.shape[0], -1)
    output = routed_experts(hidden_states, indices, top_k_weights, w1, w2, b1, b2, **match.options)
    return output.to(hidden_states.dtype)


def _in_our_order(weight: Tensor, interleaved: bool, transposed: bool, any_strides: bool) -> Tensor:
    """With one copy at most. A CPU multiplies by a transpose much faster than it makes one."""
    if transposed and any_strides:
        return (gate_first(weight, 1, axis=2) if interleaved else weight).mT
    weight = weight.mT if transposed else weight
    return (gate_first(weight, 1, axis=1) if interleaved else weight).contiguous()


def _check_structure(experts: Any) -> None:
    if getattr(experts, "has_post_expert_norm", False):
        raise _refusal(experts, "it has a norm after each expert")
    for name, _ in experts.named_parameters():
        if "_proj" not in name:
            raise _refusal(experts, f"it has a parameter of another kind, {name}")


def _refusal(experts: nn.Module, reason: str) -> SettingError:
    return SettingError(
        f"{type(experts).__name__} cannot run on experts_implementation={_NAME!r}: {reason}. "
        "Use 'grouped_mm' or 'eager'."
    )
