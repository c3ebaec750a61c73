"""What the trainer takes for the fields of Megatron's configs, one field at a time."""

from typing import Annotated, Any, Literal

import torch
from megatron.core.transformer import TransformerConfig
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from moe_plugin.errors import SettingError
from moe_plugin.megatron.settings import ACTIVATION_FUNCS
from moe_plugin.training.config.validation import shown, typed_values

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_NAMED = {"activation_func": ACTIVATION_FUNCS, torch.dtype: _DTYPES}

# Fields that need a model or a loop which this trainer does not build, with their idle values.
_UNSUPPORTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "model": {
        "context_parallel_size": (1,),
        "hybrid_context_parallel": (False,),
        "tensor_parallel_num_weight_shards": (None,),
        "tensor_parallel_num_sequence_shards": (None,),
        "expert_tensor_parallel_num_weight_shards": (None,),
        "gtp_weight_remat_size": (1,),
        "expert_gtp_weight_remat_size": (1,),
        "cuda_graph_scope": (None,),
        "cuda_graph_modules": ("full",),
        "moe_token_dropping": (False,),
        "perform_initialization": (True,),
        "moe_router_topk_limited_devices": (None,),
        "symmetric_ar_type": (None,),
        "use_kitchen": (False,),
        "mtp_num_layers": (None, 0),
        "multi_latent_attention": (False,),
        "experimental_attention_variant": (None,),
        "is_hybrid_model": (False,),
        "transformer_impl": ("local", "transformer_engine"),
        "heterogeneous_block_specs": (False,),
        "enable_mhc_connections": (False,),
        "moe_shortcut_connection": (False,),
        "tp_comm_overlap": (False,),
        "use_te_rng_tracker": (False,),
        "pipeline_model_parallel_comm_backend": (None,),
        "use_mup": (False,),
        "qk_clip": (False,),
        "fp4": (None,),
        # Megatron imports and calls what these name, and a config must run no code.
        "fp8_quantizer_factory": (None,),
        "fp4_quantizer_factory": (None,),
    },
    "optimizer": {
        "optimizer": ("adam",),  # Megatron can save SGD's state, but not load it
        "embedding_min_norm": (None,),
        "decoupled_lr": (None,),
        "decoupled_min_lr": (None,),
        "overlap_param_gather_with_optimizer_step": (False,),
        "use_layer_wise_distributed_optimizer": (False,),
        "optimizer_cuda_graph": (False,),
        "reuse_grad_buf_for_mxfp8_param_ag": (False,),
    },
    "ddp": {
        "use_megatron_fsdp": (False,),
        "use_custom_fsdp": (False,),
        "num_distributed_optimizer_instances": (1,),
        "align_param_gather": (False,),
        "nccl_ub": (False,),
    },
}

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
    "recompute_num_layers bucket_size hysteresis": Size,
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
}
_NARROWED = {name: kind for names, kind in _TYPES.items() for name in names.split()}


def typed_section(name: str, values: dict[str, Any], *schemas: type) -> dict[str, Any]:
    typed = typed_values(name, values, *schemas, named=_NAMED, narrowed=_NARROWED)
    for key, allowed in _UNSUPPORTED[name].items():
        if key in typed and typed[key] not in allowed:
            raise SettingError(
                f"{name}.{key}={shown(values[key])} is not supported by this trainer; "
                f"use {' or '.join(map(str, allowed))}."
            )
    return typed
