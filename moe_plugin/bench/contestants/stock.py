"""Megatron's `MoELayer` around its own experts or ours, over a workload's weights."""

import functools
import importlib.util
import re
from typing import Any

import torch
from torch import distributed

from moe_plugin.backends.activation import Activation
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.bench.contestants import optional
from moe_plugin.bench.contestants.peers import Experts, allow_many_compilations
from moe_plugin.bench.results import FP8_SUFFIX, backend_of, uses_grad
from moe_plugin.bench.worker import job, world_size
from moe_plugin.bench.workload import Workload
from moe_plugin.errors import SettingError

STOCK = ("sequential", "te_grouped", "te_op_fuser")
STOCK_DISPATCHER = "megatron_dispatcher"  # our experts, without fused routing
_FUNCTIONS = {"tanh_gelu": "fast_gelu", "situ": "silu"}  # Megatron's, where ours has another name
_SOFTCAP = "activation_func_tanh_clamp_scale"


def stock_experts(name: str, work: Workload) -> Experts:
    experts = moe_layer(name, work).experts
    # Megatron's dispatchers give the counts on the host.
    return Experts(
        lambda x, counts, probs: experts(x, counts.host, probs)[0], list(experts.parameters())
    )


def top_k(work: Workload) -> int:
    return work.top_k or min(max(work.shape.num_experts * world_size() // 4, 1), 8)


def moe_layer(name: str, work: Workload, layout: str | None = None) -> Any:
    """`name` is one of `STOCK`, or one of our contestants. The router is left uninitialised."""
    layer = unfilled_layer(name, work, layout or work.layout)
    for local_name, parameter in layer.experts.named_parameters():
        work.lend(parameter, *stacked_place(local_name), uses_grad(name))
    if name.endswith(FP8_SUFFIX) and backend_of(name) not in STOCK:  # TE caches by itself.
        layer.experts.cache_fp8_weights()
    return layer


def unfilled_layer(name: str, work: Workload, layout: str) -> Any:
    optional.require(backend_of(name))
    start_megatron()
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import ModuleSpec, build_module

    from moe_plugin.megatron import with_fused_experts

    config = megatron_config(name, work)
    spec = get_moe_module_spec(
        use_te=config.moe_grouped_gemm,
        num_experts=config.num_moe_experts,
        moe_grouped_gemm=config.moe_grouped_gemm,
    )
    fp8 = work.fp8 if name.endswith(FP8_SUFFIX) else None
    if name == STOCK_DISPATCHER:
        spec = with_fused_experts(spec, layout=layout, fused_routing=False)
    elif backend_of(name) not in STOCK:
        spec = with_fused_experts(spec, backend_of(name), layout=layout, fp8=fp8)
    layer = (
        build_module(spec, config=config) if isinstance(spec, ModuleSpec) else spec(config=config)
    )
    layer.set_layer_number(1)
    return layer


def stacked_place(name: str) -> tuple[str, int | slice]:
    """The name of a parameter of any experts in the stacked layout, and its place there."""
    found = re.fullmatch(r"(.*?)(?:local_experts\.(\d+)\.)?(linear_fc\d\.[a-z]+)(\d*)", name)
    if found is None:
        return name, slice(None)
    prefix, sequential, stacked, grouped = found.groups()
    index = sequential or grouped
    return prefix + stacked, int(index) if index else slice(None)


@functools.cache
def start_megatron() -> None:
    """Join the job for as long as the process lives. Its ranks, if several, share the experts."""
    from megatron.core import parallel_state

    from moe_plugin.megatron.compat import Scope, apply_patches
    from moe_plugin.training import ranks

    if not distributed.is_initialized():
        job.enter_context(ranks.world())
    parallel_state.initialize_model_parallel(expert_model_parallel_size=world_size())
    ranks.seed_step(0, 0)
    apply_patches(Scope.CRASHES)
    allow_many_compilations()


def megatron_config(name: str, work: Workload) -> Any:
    """Every fusion that Megatron has for this layer on this machine is on."""
    from megatron.core.transformer import TransformerConfig

    from moe_plugin.megatron.settings import ACTIVATION_FUNCS, activation_options

    shape, activation = work.shape, work.problem.activation
    on_gpu, grouped = work.device.type == "cuda", backend_of(name) in ("te_grouped", "te_op_fuser")
    plain_swiglu = shape.activation == "swiglu" and not (
        shape.bias or shape.clamp or shape.linear_offset
    )
    apex = on_gpu and importlib.util.find_spec("fused_weight_gradient_mlp_cuda") is not None
    options: dict[str, Any] = {}
    if activation.gate_softcap and hasattr(TransformerConfig, _SOFTCAP):
        options = {_SOFTCAP: activation.gate_softcap, f"{_SOFTCAP}_linear": activation.up_softcap}
    if grouped and name.endswith(FP8_SUFFIX) and (recipe := Recipe.named(work.fp8)):
        options |= {"fp8": "hybrid" if recipe.hybrid else "e4m3", "fp8_recipe": recipe.scaling}
    if name == "te_op_fuser":
        if not hasattr(TransformerConfig, "use_transformer_engine_op_fuser"):
            raise SettingError("te_op_fuser needs megatron-core 0.18 or later; leave it out.")
        options["use_transformer_engine_op_fuser"] = True
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.ffn_hidden_size,
        moe_ffn_hidden_size=shape.ffn_hidden_size,
        num_moe_experts=shape.num_experts * world_size(),
        expert_model_parallel_size=world_size(),
        activation_func=ACTIVATION_FUNCS[_FUNCTIONS.get(activation.function, activation.function)],
        gated_linear_unit=activation.gated,
        activation_func_clamp_value=shape.clamp,
        glu_linear_offset=shape.linear_offset,
        add_bias_linear=shape.bias,
        params_dtype=work.dtype,
        bf16=work.dtype == torch.bfloat16,
        fp16=work.dtype == torch.float16,
        perform_initialization=False,
        moe_router_topk=top_k(work),
        moe_router_pre_softmax=True,
        moe_router_dtype="fp32" if work.fp32_router else None,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=grouped,
        moe_permute_fusion=optional.missing("te_grouped") is None,
        bias_activation_fusion=on_gpu and (plain_swiglu or shape.activation == "quick_geglu"),
        gradient_accumulation_fusion=grouped or apex,
        **options,
    )
    if Activation.named(*activation_options(config).values()) != activation:
        raise SettingError(f"this release of Megatron has no {activation.name} activation.")
    return config
