"""Reads the layer's arguments from a `TransformerConfig`."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.activations import fast_gelu, squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization
from megatron.core.transformer.utils import openai_gelu

from moe_plugin.errors import SettingError
from moe_plugin.installed import current_device
from moe_plugin.layer.activation_fit import POINTS, fit_activation
from moe_plugin.megatron.versions import megatron_at_least

ACTIVATION_FUNCS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "fast_gelu": fast_gelu,
    "quick_gelu": quick_gelu,
    "squared_relu": squared_relu,
}

# By (activation_func, gated_linear_unit).
_ACTIVATIONS = {
    (F.silu, True): "swiglu",
    (F.gelu, True): "geglu",
    (quick_gelu, True): "quick_geglu",
    (activations.quick_gelu, True): "quick_geglu",
    (fast_gelu, True): "tanh_geglu",
    (openai_gelu, True): "tanh_geglu",
    (F.gelu, False): "gelu",
    (fast_gelu, False): "tanh_gelu",
    (openai_gelu, False): "tanh_gelu",
    (squared_relu, False): "squared_relu",
}


def activation_options(config: TransformerConfig, builder: Any = None) -> dict[str, Any]:
    """`GroupedMLP`'s arguments for the config's activation, or for the spec's `builder` of one."""
    function, gated = config.activation_func, config.gated_linear_unit
    is_module = config.use_te_activation_func and builder is not None
    if is_module and getattr(builder, "__name__", None) != "TEActivationOp":
        return _options_of_module(builder(config=config), gated)
    if is_module and function is F.gelu:
        function = fast_gelu  # TE's GELU is the tanh form.
    if (function, gated) not in _ACTIVATIONS:
        raise SettingError(
            f"activation_func={getattr(function, '__name__', function)} with "
            f"gated_linear_unit={gated} is not supported by the fused experts; use silu, gelu, "
            "fast_gelu or quick_gelu with gating, or gelu, fast_gelu or squared_relu without."
        )
    for name in ("activation_func_clamp_value", "glu_linear_offset"):
        if not (value := getattr(config, name)):
            continue
        if is_module:
            raise SettingError(
                f"use_te_activation_func=True would ignore {name}={value}; unset one."
            )
        if not gated:
            raise SettingError(
                f"{name}={value} needs gated_linear_unit=True; set that, or unset it."
            )
        if function is F.silu and config.bias_activation_fusion:
            warnings.warn(
                f"The fused experts apply {name}={value}. Megatron's fused SwiGLU "
                "(bias_activation_fusion) may ignore it, so a run made with that can differ.",
                stacklevel=1,
            )
    activation, softcaps = _ACTIVATIONS[function, gated], None
    if (cap := getattr(config, "activation_func_tanh_clamp_scale", None)) is not None:
        if activation != "swiglu":
            raise SettingError(
                f"activation_func_tanh_clamp_scale={cap} is supported by the fused experts only as "
                "SiTU-GLU; use silu with gating, or Megatron's own experts."
            )
        activation, softcaps = "situ_glu", (cap, config.activation_func_tanh_clamp_scale_linear)
    return {
        "activation": activation,
        "clamp": config.activation_func_clamp_value,
        "linear_offset": config.glu_linear_offset,
        "softcaps": softcaps,
    }


def _options_of_module(module: torch.nn.Module, gated: bool) -> dict[str, Any]:
    """A family's own module, such as Kimi K3's, is known only by what it computes."""
    options = None
    if not module.state_dict():  # Whatever it computes now, it could learn to compute another.
        with torch.compiler.set_stance("force_eager"):
            outputs = module(POINTS.T[: 1 + gated].reshape(1, -1).clone())
        options = fit_activation(outputs.double().flatten(), gated)
    if options is None:
        raise SettingError(
            f"The experts' activation, {type(module).__name__}, is none that the fused experts "
            "have; use Megatron's own experts."
        )
    return options


def resolve_layout(config: TransformerConfig, requested: str | None) -> str:
    for name in ("moe_single_grouped_weight", "moe_single_grouped_bias"):
        if getattr(config, name, False):
            if requested == "per_expert":
                raise SettingError(f"layout='per_expert' contradicts {name}=True; unset one.")
            return "stacked"
    return requested or "per_expert"


def interleave_size(config: TransformerConfig) -> int | None:
    size = getattr(config, "moe_mlp_glu_interleave_size", None)
    return size if config.gated_linear_unit else None


def initial_device(config: TransformerConfig) -> str | torch.device:
    if config.use_cpu_initialization:
        return "cpu"
    return "meta" if config.init_model_with_meta_device else current_device()


def _delivers_sorted_rows(config: TransformerConfig) -> bool:
    """Whether the dispatch's own buffer goes to the experts, padded as their recipe needs."""
    is_flex = config.moe_token_dispatcher_type == "flex"
    return is_flex and config.moe_flex_dispatcher_backend in ("hybridep", "ncclep")


def count_alignment(config: TransformerConfig) -> int:
    return (_delivers_sorted_rows(config) and get_align_size_for_quantization(config)) or 1


def may_overflow(config: TransformerConfig) -> bool:
    """Whether the counts may include rows that the dispatcher dropped for lack of room."""
    return getattr(config, "moe_expert_rank_capacity_factor", None) is not None


def schedule_empties_dispatched_tokens(config: TransformerConfig) -> bool:
    """Older 1F1B overlaps empty them after forward, whoever has saved them."""
    return config.overlap_moe_expert_parallel_comm and not megatron_at_least("0.20.1")


def schedule_frees_input(config: TransformerConfig, num_local_experts: int) -> bool:
    """Whether the tokens that the schedule empties are the experts' own input."""
    if not schedule_empties_dispatched_tokens(config):
        return False
    if _delivers_sorted_rows(config):
        return bool(config.fp8 or config.fp4)
    return num_local_experts == 1  # with nothing to sort, it is the dispatch's own buffer


def megatron_runs_wgrad(config: TransformerConfig) -> bool:
    """Whether Megatron's schedule or `MoELayer` calls the experts' `backward_dw()`."""
    return config.delay_wgrad_compute or getattr(
        config, "overlap_dispatch_backward_with_experts_wgrad", False
    )
