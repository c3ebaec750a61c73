"""What the trainer takes for the fields of Megatron's configs, one field at a time."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import torch
from megatron.core.transformer import TransformerConfig
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from moe_plugin.errors import SettingError
from moe_plugin.megatron.settings import ACTIVATION_FUNCS
from moe_plugin.training.config.effects import NEEDS
from moe_plugin.training.config.validation import shown, typed_values

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# Values that a field may have though it takes no effect, besides its default.
_IDLE: dict[str, tuple[Any, ...]] = {"mtp_num_layers": (0,), "cuda_graph_scope": (None,)}

Size = Annotated[int, Field(gt=0, lt=2**31)]
_Count = Annotated[int, Field(gt=0, le=2**16)]  # of things that are built one by one
_Share = Annotated[float, Field(ge=0, lt=1)]
_Word = Annotated[str, AfterValidator(str.lower)]
_Layers = list[Annotated[int, Field(ge=0, le=1)]] | Size  # a switch for each, or a period
_Balancing: Any = Literal["aux_loss", "seq_aux_loss", "global_aux_loss", "sinkhorn", "none"]
if hasattr(TransformerConfig, "moe_router_quantile_balancing_ema"):
    _Balancing = Literal[_Balancing, "quantile_balancing"]

# Megatron's own types let through values that fail late or, like a misspelt kind of load
# balancing, are ignored. A field whose default is None takes that too.
_TYPES: dict[str, Any] = {
    "num_layers num_moe_experts tensor_model_parallel_size pipeline_model_parallel_size "
    "virtual_pipeline_model_parallel_size expert_model_parallel_size "
    "expert_tensor_parallel_size": _Count,
    "hidden_size ffn_hidden_size moe_ffn_hidden_size moe_latent_size num_attention_heads "
    "num_query_groups kv_channels moe_router_topk moe_router_num_groups moe_router_group_topk "
    "recompute_num_layers bucket_size hysteresis mlp_chunks_for_training": Size,
    "lr layernorm_epsilon activation_func_clamp_value moe_router_topk_scaling_factor "
    "softmax_scale moe_expert_capacity_factor loss_scale initial_loss_scale min_loss_scale "
    "loss_scale_window": PositiveFloat,
    "min_lr weight_decay clip_grad init_method_std embedding_init_method_std moe_z_loss_coeff "
    "adam_eps moe_input_jitter_eps moe_router_bias_update_rate": NonNegativeFloat,
    "hidden_dropout attention_dropout adam_beta1 adam_beta2": _Share,
    "moe_layer_freq window_attn_skip_freq no_rope_freq": _Layers,
    "moe_aux_loss_coeff": NonNegativeFloat | list[NonNegativeFloat],
    "moe_router_load_balancing_type": _Balancing | list[_Balancing],
    "recompute_modules": list[_Word],
    "optimizer": _Word,
    "transformer_impl": Literal["local", "transformer_engine"],
}
_NARROWED = {name: kind for names, kind in _TYPES.items() for name in names.split()}


def typed_section(name: str, values: dict[str, Any], schema: type, *own: type) -> dict[str, Any]:
    """The section's values, for Megatron's `schema` and any of our `own`."""
    typed = typed_values(name, values, schema, *own, retype=_type_in_yaml)
    for setting, default in changed_fields(name, typed, schema).items():
        key = setting.partition(".")[2]
        if setting not in NEEDS and typed[key] not in _IDLE.get(key, ()):
            raise SettingError(
                f"{setting}={shown(values[key])} is not supported by this trainer; "
                f"use {default}, or remove it."
            )
    return typed


def changed_fields(name: str, typed: dict[str, Any], *schemas: Any) -> dict[str, Any]:
    """The default of each field that the section gives another value, by `section.key`."""
    defaults = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for schema in schemas
        for field in dataclasses.fields(schema)
    }
    return {
        f"{name}.{key}": default
        for key, default in defaults.items()
        if typed.get(key, default) != default
    }


def _type_in_yaml(name: str, annotation: Any) -> Any:
    """YAML refers to a function, a dtype or a member of an enum by its name."""
    if name == "activation_func":
        return _one_of(ACTIVATION_FUNCS)
    options = (annotation, *get_args(annotation))
    for option in options:
        if option is torch.dtype:
            return _one_of(_DTYPES)
        if isinstance(option, enum.EnumType) and str not in options:
            return _one_of(option.__members__)
    return _NARROWED.get(name, annotation)


def _one_of(named: Mapping[str, Any]) -> Any:
    return Annotated[Literal[(*named,)], AfterValidator(lambda name: named[name])]
