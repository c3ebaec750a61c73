"""Runs the experts of transformers' models, given `experts_implementation="moe_plugin"`."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from moe_plugin.backends import Needs
from moe_plugin.backends.activation import ACTIVATIONS
from moe_plugin.backends.interface import Factors, Projection, Weights
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.storage import Storage
from moe_plugin.errors import SettingError
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.functional.ops import Plan
from moe_plugin.functional.plans import plan_for
from moe_plugin.installed import require_transformers_5
from moe_plugin.layer.options import Options
from moe_plugin.layer.peft_lora import patch_peft
from moe_plugin.layer.routed_experts import run_experts
from moe_plugin.transformers import coverage, packed
from moe_plugin.transformers.activation import match_activation
from moe_plugin.transformers.coverage import NAME, refusal
from moe_plugin.transformers.loading import watch_loading
from moe_plugin.transformers.lora import takes_factors
from moe_plugin.transformers.packed_peft import guard_packed_weights

__all__ = ["register"]
_options = Options()


def register() -> None:
    """Make transformers accept `experts_implementation="moe_plugin"`.

    Call this before loading the model. `moe_plugin.enable()` does the same, and also converts
    Megatron's MoE layers and reads the plugin's options.
    """
    import transformers

    require_transformers_5(transformers.__version__)
    from transformers.integrations import finegrained_fp8
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    if hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"):  # transformers 5.3 lacks it.
        finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _refuse_fp8)
    coverage.watch_models()
    watch_loading()
    guard_packed_weights()
    patch_peft(takes_factors)


def register_for_job(options: Options) -> None:
    """For `enable()`."""
    global _options
    register()
    _options, coverage.is_expected = options, True


def _refuse_fp8(experts: Any, *_: Any, **__: Any) -> NoReturn:
    """For the module that transformers' own quantiser makes, where ours did not load the model."""
    raise SettingError(
        f"{type(experts).__name__} cannot run on experts_implementation={NAME!r}. Pass that "
        "argument to from_pretrained, with a checkpoint that is already in block FP8, or pass "
        "quantization_config=FineGrainedFP8Config(dequantize=True)."
    )


def _forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    lora: Mapping[str, Factors] | None = None,
) -> Tensor:
    """`lora` comes from peft's wrappers, by parameter name. B's rows are in the module's order."""
    _check_supported(experts)
    num_experts, hidden, width = packed.matrices_shape(experts, "down_proj")
    if (match := match_activation(experts, width)) is None:
        raise refusal(experts, f"its activation is none of {', '.join(ACTIVATIONS)}")
    first, second = packed.weight_names(experts)
    weights = Weights(_projection(experts, first, lora), _projection(experts, second, lora))
    choice = EngineChoice(
        _options.backend,
        (num_experts, hidden, width),
        match.activation,
        Needs(bias=experts.has_bias),
        interleave=1 if match.interleaved else None,
        ranks=weights.ranks,
        storage=_storage(experts, match.interleaved),
    )
    # Expert parallelism marks another rank's slot with an index past the last.
    indices = top_k_index.masked_fill(top_k_index >= num_experts, -1)
    batch = Batch(hidden_states, top_k_weights, Routing(indices))
    if (torch.compiler.is_compiling() or not coverage.has_reported) and not weights.first.is_meta:
        _report(plan_for(choice, batch, weights)[0])
    return run_experts(choice, batch, weights).to(hidden_states.dtype)


def _projection(experts: Any, name: str, lora: Mapping[str, Factors] | None) -> Projection:
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return Projection(packed.weight_of(experts, name), bias, lora.get(name) if lora else None)


def _storage(experts: Any, interleaved: bool) -> Storage | None:
    """None if the GEMMs can read the weights where they lie."""
    if (packing := packed.packing_of(experts)) is not None:
        return packing.storage
    if experts.is_transposed or interleaved:
        return Storage(transposed=experts.is_transposed)
    return None


@torch.compiler.assume_constant_result  # So it runs while tracing, and leaves nothing in the graph.
def _report(plan: str) -> bool:
    if not coverage.has_reported:
        coverage.report(Plan.parse(plan).engine.name)
    return True


def _check_supported(experts: Any) -> None:
    for option in ("fp8", "verify"):
        if value := getattr(_options, option):
            raise refusal(experts, f"the option {option}={value} works only in Megatron")
    if getattr(experts, "has_post_expert_norm", False):
        raise refusal(experts, "it has a norm after each expert")
    for name, _ in experts.named_parameters():
        if "_proj" not in name:
            raise refusal(experts, f"it has a parameter of another kind, {name}")
