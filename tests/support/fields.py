"""Tries one of Megatron's fields at a time on the tiny model."""

import dataclasses
import enum
import sys
import typing

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from moe_plugin.errors import SettingError
from moe_plugin.training.config import load_config
from tests.support.training import EP, PP, TINY, TP, train_here

SCHEMAS = {
    "model": TransformerConfig,
    "optimizer": OptimizerConfig,
    "ddp": DistributedDataParallelConfig,
}
FIELDS = {
    f"{section}.{field.name}": field
    for section, schema in SCHEMAS.items()
    for field in dataclasses.fields(schema)
    if field.init and not field.name.startswith("_")
}
# Overrides that meet each need which a CPU can.
COMPANY = {
    "": "",
    "model.position_embedding_type=rope|yarn": "",
    "model.gated_linear_unit": "model.activation_func=quick_gelu",
    "model.moe_router_group_topk": "model.moe_router_group_topk=1",
    "model.fp8 or experts.fp8": "experts.fp8=blockwise",
    "model.first_last_layers_bf16": "experts.fp8=blockwise model.first_last_layers_bf16=true "
    "model.num_layers=4",  # so that some are in FP8
    "model.batch_p2p_comm": f"{PP} model.batch_p2p_comm=true",
    "model.sequence_parallel": " ".join([*TP, "model.add_bias_linear=false"]),
    "pipeline parallelism": f"{PP} model.num_layers=4 model.virtual_pipeline_model_parallel_size=2",
    "model.overlap_moe_expert_parallel_comm": f"{EP} model.bf16=true "
    "model.overlap_moe_expert_parallel_comm=true",
    "model.recompute_granularity=full": "model.recompute_granularity=full "
    "model.recompute_method=block model.recompute_num_layers=1",
    "model.recompute_granularity=selective": "model.recompute_granularity=selective",
    "model.cross_entropy_loss_fusion": "model.cross_entropy_loss_fusion=true",
    "model.window_size": "model.window_size=[3,0]",
    "model.moe_latent_size": "model.moe_latent_size=32",
    "model.moe_shared_expert_intermediate_size": "model.moe_shared_expert_intermediate_size=32",
    "model.moe_router_load_balancing_type=aux_loss|seq_aux_loss|global_aux_loss": "",
    "model.moe_router_load_balancing_type=quantile_balancing": "model.moe_aux_loss_coeff=0 "
    "model.moe_router_load_balancing_type=quantile_balancing",
    "model.moe_router_enable_expert_bias": "model.moe_router_enable_expert_bias=true "
    "model.moe_router_score_function=sigmoid",
    "model.moe_expert_capacity_factor": "model.moe_expert_capacity_factor=1",
    "model.fp16": "model.fp16=true",
    "model.fp16 or model.bf16": "model.fp16=true",
    "ddp.overlap_grad_reduce": "ddp.overlap_grad_reduce=true",
    "ddp.use_distributed_optimizer": "ddp.use_distributed_optimizer=true",
}
_NO_BIAS = "model.add_bias_linear=false"
_SPLIT = " ".join([*TP, _NO_BIAS])
_INTERLEAVED = COMPANY["pipeline parallelism"]
_SHARED = "model.moe_shared_expert_intermediate_size=32"
_CLAMPED = "model.activation_func_tanh_clamp_scale=2"
# What else a field cannot train without, by its name or as `name=value`.
ALSO = {
    "tensor_model_parallel_size sequence_parallel expert_tensor_parallel_size": _SPLIT,
    "virtual_pipeline_model_parallel_size": _INTERLEAVED,
    "overlap_moe_expert_parallel_comm": EP,
    "delay_wgrad_compute": COMPANY["model.overlap_moe_expert_parallel_comm"],
    "variable_seq_lengths": "model.virtual_pipeline_model_parallel_size=null",
    "overlap_p2p_comm_warmup_flush": "model.overlap_p2p_comm=true",
    "gated_linear_unit": "model.activation_func=gelu",
    "recompute_granularity=full": COMPANY["model.recompute_granularity=full"],
    "recompute_modules=[moe_act]": "model.moe_grouped_gemm=true",
    "moe_shared_expert_intermediate_size moe_shared_expert_gate": _NO_BIAS,
    "moe_shared_expert_overlap recompute_modules": f"{_NO_BIAS} {_SHARED}",
    "moe_router_load_balancing_type": "model.moe_aux_loss_coeff=0",
    "moe_router_group_topk": "model.moe_router_num_groups=4",
    "moe_router_enable_expert_bias": "model.moe_router_score_function=sigmoid",
    "moe_router_quantile_balancing_estimation_scope": "model.moe_router_score_function=sigmoid",
    "activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear": _CLAMPED,
    "overlap_param_gather": "ddp.use_distributed_optimizer=true ddp.overlap_grad_reduce=true",
    "param_name_patterns_for_fp32_local_accumulation": "ddp.grad_reduce_in_fp32=false",
}
ALSO = {name: overrides for names, overrides in ALSO.items() for name in names.split()}
_VALUES = {
    "initial_loss_scale": [1024],
    "transformer_impl": ["local", "transformer_engine"],
    "activation_func": ["gelu", "fast_gelu"],
    "params_dtype": ["bfloat16"],
    "autocast_dtype": ["bfloat16"],
    "pipeline_dtype": ["bfloat16"],
    "window_size": ["[3,0]"],
    "recompute_modules": ["[moe]", "[mlp]", "[layernorm]", "[moe_act]", "[shared_experts]"],
    "config_logger_dir": ["logs"],
    "pipeline_model_parallel_layout": ["EttL"],
    "param_name_patterns_for_fp32_local_accumulation": ["[all]"],
    "moe_router_load_balancing_type": ["sinkhorn", "none", "global_aux_loss"],
    "vocab_size": [512],
    **{name: [32] for name in ("hidden_size", "moe_latent_size", "moe_ffn_hidden_size")},
}


def other_values(key):
    """Some that are neither Megatron's default nor the tiny config's."""
    section, name = key.split(".")
    now = getattr(load_config(TINY), section).get(name, FIELDS[key].default)
    kinds = [typing.get_type_hints(SCHEMAS[section])[name]]
    kinds += [] if typing.get_origin(kinds[0]) is typing.Literal else typing.get_args(kinds[0])
    for kind in kinds:
        if name in _VALUES:
            return _VALUES[name]
        if typing.get_origin(kind) is typing.Literal:
            return [word for word in typing.get_args(kind) if word != now]
        if isinstance(kind, enum.EnumType):
            return [member.name for member in kind if member != now]
        if kind in (bool, int, float):
            return [{bool: not now, int: 4 if now == 2 else 2, float: 0.5 * min(now or 1, 1)}[kind]]
    raise LookupError(f"give {key} a value in _VALUES")


def outcome(folder, key, *overrides):
    """ "refused", "ignored" if nothing read the field once its config was made, or "read"."""
    section, name = key.split(".")
    readers = set()

    def watching(config, attribute):
        if attribute == name:
            readers.add(sys._getframe(1).f_code.co_name)
        return object.__getattribute__(config, attribute)

    SCHEMAS[section].__getattribute__ = watching
    try:
        train_here(folder, "training.steps=1", "training.global_batch_size=4", *overrides)
    except SettingError as error:
        return f"refused: {error}"
    return (
        "read" if readers - {"__post_init__", "_asdict_inner", "replace", "validate"} else "ignored"
    )
