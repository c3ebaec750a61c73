"""Megatron-Bridge's LoRA on the fused experts.

Bridge wraps `linear_fc1` and `linear_fc2` as it wraps Megatron's own, and its adapters hold the
parameters. So checkpoints, merging and export stay Bridge's. The wrappers are never called: the
experts read the factors, and the kernels add their product.
"""

from typing import Any

from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group
from torch import nn

from moe_plugin.backends.interface import Factors, Projection
from moe_plugin.errors import SettingError
from moe_plugin.megatron.linear import ExpertLinear
from moe_plugin.megatron.sharding import Offsets

_PACKAGE = "megatron.bridge.peft"
# Exactly these classes, because a subclass may compute something else.
_WRAPPERS = {f"{_PACKAGE}.lora_layers.{name}" for name in ("LoRALinear", "TEFusedLoRAMergeLinear")}
_ADAPTERS = {
    f"{_PACKAGE}.utils.ParallelLinearAdapter",
    f"{_PACKAGE}.utils.GroupedExpertLinearAdapter",
    f"{_PACKAGE}.utils.SharedOuterGroupedExpertAdapter",
}


def refusal(what: str, remedy: str) -> SettingError:
    return SettingError(
        f"The fused experts cannot train adapters with {what}. {remedy}, adapt only "
        "target_modules=['linear_qkv', 'linear_proj'], or run without the plugin."
    )


def check_wrapper(wrapper: Any) -> None:
    """Refuse anything in a projection's place that does not compute with W + B·A."""
    if _class_of(wrapper) not in _WRAPPERS:
        raise unknown_class(wrapper)
    adapter, linear = wrapper.adapter, wrapper.to_wrap
    if _class_of(adapter) not in _ADAPTERS:
        raise unknown_class(adapter)
    if rate := getattr(adapter.dropout, "p", 0):
        raise refusal(f"dropout={rate}", "Set LoRA's dropout to 0")
    if not isinstance(adapter.activation, nn.Identity):
        raise refusal(f"the activation {adapter.activation}", "Use activation='identity'")
    if (size := linear.tp_group.size()) > 1:
        raise refusal(f"expert_tensor_parallel_size={size}", "Set that to 1")
    # Its optimizer state would load scrambled, and an adapter checkpoint lacks the experts' mark.
    if not linear.replaces_grouped:
        raise refusal(
            "moe_grouped_gemm=False, because SequentialMLP's adapters are other parameters",
            "Start a new run with moe_grouped_gemm=True",
        )


def _class_of(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def unknown_class(module: nn.Module) -> SettingError:
    return refusal(type(module).__name__, "Use Megatron-Bridge's LoRA or CanonicalLoRA")


def run_pre_hooks(wrapper: nn.Module) -> None:
    """DDP waits for its parameter gathers in these. Megatron's own fused MLP does the same."""
    for module in wrapper.modules():
        for hook in [*module._forward_pre_hooks.values()]:
            hook(module, ())


def projection_of(linear: Any) -> Projection:
    """A linear's parameters, with the factors of its adapter if it has one that is enabled."""
    if isinstance(linear, ExpertLinear):
        return linear.projection()
    projection, adapter = linear.to_wrap.projection(), linear.adapter
    if not linear._adapter_enabled:
        return projection
    a, scale = adapter.linear_in.weight, adapter.alpha / adapter.dim
    factors = Factors(a if scale == 1 else a * scale, adapter.linear_out.weight)
    return projection._replace(factors=factors)


def sharded_state(
    wrapper: Any, prefix: str, name: str, offsets: Offsets, metadata: dict
) -> dict[str, Any]:
    """The adapter's entries, with the keys that they have in `TEGroupedMLP`."""
    metadata = ensure_metadata_has_dp_cp_group(metadata)
    state = wrapper.adapter.sharded_state_dict(f"{name}.adapter.", offsets, metadata)
    replace_prefix_for_sharding(state, "", f"{prefix}experts.")
    return {prefix + key: value for key, value in state.items()}
