"""The experts of transformers' models, as `experts_implementation="moe_plugin"`."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from moe_plugin.backends import Needs
from moe_plugin.backends.activation import ACTIVATIONS, Activation
from moe_plugin.backends.interface import Factors
from moe_plugin.backends.interleaving import gate_first
from moe_plugin.errors import SettingError
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.layer.options import Options
from moe_plugin.layer.routed_experts import routed_experts
from moe_plugin.transformers import coverage
from moe_plugin.transformers.activation import match_activation
from moe_plugin.transformers.coverage import NAME, refusal
from moe_plugin.transformers.lora import watch_peft

__all__ = ["register"]
_options = Options()


def register() -> None:
    """Add "moe_plugin" to transformers' implementations of experts."""
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        raise SettingError(
            f"transformers {transformers.__version__} has no registry of experts; "
            "pip install 'transformers>=5'."
        )
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _refuse_fp8)
    coverage.watch_models()
    watch_peft()


def register_for_job(options: Options) -> None:
    """For `enable()`."""
    global _options
    register()
    _options, coverage.is_expected = options, True


def _refuse_fp8(experts: Any, *_: Any, **__: Any) -> NoReturn:
    raise refusal(experts, "its weights are stored in FP8, and were not dequantised")


def _forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    lora: Mapping[str, Factors] | None = None,
) -> Tensor:
    """`lora` comes from peft's wrappers, by parameter name. B's rows are in the module's order."""
    _check_supported(experts)
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    w1, w2 = getattr(experts, first), experts.down_proj
    b1, b2 = (
        (getattr(experts, f"{first}_bias"), experts.down_proj_bias)
        if experts.has_bias
        else (None, None)
    )
    match = match_activation(experts, width=w2.shape[1 if experts.is_transposed else 2])
    if match is None:
        raise refusal(experts, f"its activation is none of {', '.join(ACTIVATIONS)}")
    order = experts.is_transposed, w1.is_cpu
    w1, w2 = _in_our_order(w1, match.interleaved, *order), _in_our_order(w2, False, *order)
    if match.interleaved and b1 is not None:
        b1 = gate_first(b1, 1, axis=1)
    fc1, fc2 = (lora.get(first), lora.get("down_proj")) if lora else (None, None)
    if match.interleaved and fc1 is not None:
        fc1 = Factors(fc1.a, gate_first(fc1.b, 1, axis=1))
    # Expert parallelism marks another rank's slot with an index past the last.
    indices = top_k_index.masked_fill(top_k_index >= w1.shape[0], -1)
    if not w2.is_meta:
        _report(tuple(w2.shape), w2.device, w2.dtype, b1 is not None, *match.options.values())
    arguments = hidden_states, indices, top_k_weights, w1, w2, b1, b2
    output = routed_experts(*arguments, **match.options, backend=_options.backend, lora=(fc1, fc2))
    return output.to(hidden_states.dtype)


@torch.compiler.assume_constant_result  # So it runs while tracing, and leaves nothing in the graph.
def _report(
    sizes: tuple, device: torch.device, dtype: torch.dtype, bias: bool, *activation: Any
) -> bool:
    if not coverage.has_reported:
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        call = EngineChoice(
            _options.backend, sizes, Activation.named(*activation), Needs(bias=bias)
        )
        coverage.report(call.engine_on(device, dtype).name)
    return True


def _in_our_order(weight: Tensor, interleaved: bool, transposed: bool, any_strides: bool) -> Tensor:
    """With one copy at most. A CPU multiplies by a transpose much faster than it makes one."""
    if transposed and any_strides:
        return (gate_first(weight, 1, axis=2) if interleaved else weight).mT
    weight = weight.mT if transposed else weight
    return (gate_first(weight, 1, axis=1) if interleaved else weight).contiguous()


def _check_supported(experts: Any) -> None:
    if _options.fp8:
        raise refusal(experts, f"the option fp8={_options.fp8} works only in Megatron")
    if getattr(experts, "has_post_expert_norm", False):
        raise refusal(experts, "it has a norm after each expert")
    for name, _ in experts.named_parameters():
        if "_proj" not in name:
            raise refusal(experts, f"it has a parameter of another kind, {name}")
