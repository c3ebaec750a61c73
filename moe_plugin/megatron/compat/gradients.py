"""Patches for bugs that silently give a wrong gradient, with any experts."""

from collections.abc import Callable
from typing import Any

from megatron.core import optimizer as optimizers
from megatron.core import tensor_parallel
from megatron.core.optimizer import ChainedOptimizer
from megatron.core.transformer import multi_latent_attention as mla
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from moe_plugin.megatron.compat.optimizer_state import loss_scalers
from moe_plugin.megatron.compat.registry import Scope, wrap
from moe_plugin.megatron.versions import megatron_at_least

_COUNTERS = ("local_tokens_per_expert", "global_tokens_per_expert", "ga_steps")


@wrap(Scope.ANY_JOB, ChainedOptimizer, "prepare_grads", when=lambda o: len({*loss_scalers(o)}) > 1)
def _keep_loss_scales_equal(prepare_grads: Callable, optimizer: ChainedOptimizer) -> bool:
    """In fp16 the loss takes the first optimizer's scale, but the experts' divides by its own."""
    scalers = loss_scalers(optimizer)
    used = scalers[0].state_dict()
    for scaler in scalers:  # a checkpoint may hold scales that differ
        scaler.load_state_dict(used)
    overflowed = prepare_grads(optimizer)
    for scaler in scalers:  # each was updated for an overflow in its own gradients only
        scaler.load_state_dict(used)
        scaler.update(overflowed)
    return overflowed


def _float_counters(router: TopKRouter) -> list[str]:
    return [n for n, b in router.named_buffers() if n in _COUNTERS and b.is_floating_point()]


@wrap(Scope.ANY_JOB, TopKRouter, "_apply", when=_float_counters)
def _count_in_integers(cast: Callable, router: TopKRouter, *args: Any, **kwargs: Any) -> nn.Module:
    """Casting a model to 16 bits casts its routers' token counters too, which then lose tokens."""
    for name in _float_counters(router):
        setattr(router, name, getattr(router, name).long())
    return cast(router, *args, **kwargs)


@wrap(Scope.ANY_JOB, optimizers, "_get_param_groups", needed=not megatron_at_least("0.21"))
def _mark_sinks(group: Callable, model_chunks: list[nn.Module], *args: Any, **kwargs: Any) -> Any:
    """The gradient norm takes each tensor-parallel rank's attention sinks for the first rank's."""
    for name, parameter in nn.ModuleList(model_chunks).named_parameters():
        if name.endswith(".softmax_offset"):
            vars(parameter).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
    return group(model_chunks, *args, **kwargs)


def _split_by_tokens(attention: Attention, kv: Tensor) -> Tensor:
    config, group = attention.config, attention.tp_group
    width = config.kv_lora_rank + config.qk_pos_emb_head_dim
    if kv.size(-1) == width or not config.sequence_parallel:  # without it, MoE layers refuse TP
        return kv
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(kv, group)
    return tensor_parallel.scatter_to_sequence_parallel_region(whole, group)


def _is_split(attention: Attention) -> bool:
    return attention.config.sequence_parallel and hasattr(attention, "linear_kv_down_proj")


@wrap(Scope.ANY_JOB, mla.MLASelfAttention, "get_query_key_value_tensors", when=_is_split)
def _sum_rotary_keys(project: Callable, attention: Attention, *args: Any, **kwargs: Any) -> Any:
    """Latent attention's rotary keys get the gradient of one tensor-parallel rank's heads only.

    Megatron sums over the ranks if their projection's output is split by tokens, not by columns.
    """
    with attention.linear_kv_down_proj.register_forward_hook(
        lambda _, __, output: (_split_by_tokens(attention, output[0]), output[1])
    ):
        return project(attention, *args, **kwargs)


if megatron_at_least("0.17"):  # which adds two variants with the same bug
    from megatron.core.transformer.experimental_attention_variant import absorbed_mla

    _absorbed = absorbed_mla.AbsorbedMLASelfAttention
    wrap(Scope.ANY_JOB, _absorbed, "get_query_key_value_tensors", when=_is_split)(_sum_rotary_keys)

    @wrap(Scope.ANY_JOB, mla.FusedMLASelfAttention, "_qkv_down_projection")
    def _sum_fused_rotary_keys(project: Callable, attention: Attention, x: Tensor) -> tuple:
        """With `mla_down_proj_fusion`, the rotary keys get one rank's gradient in the same way."""
        queries, kv = project(attention, x)
        return queries, _split_by_tokens(attention, kv)
