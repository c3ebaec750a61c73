"""Mends the places where megatron-core 0.16 to 0.21 silently trains something else than asked."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    gather_from_tensor_model_parallel_region,
    scatter_to_sequence_parallel_region,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from moe_plugin.megatron.compat.repairs import member_optimizers
from moe_plugin.megatron.versions import megatron_at_least

_COUNTERS = ("local_tokens_per_expert", "global_tokens_per_expert", "ga_steps")


def changes(config: TransformerConfig, per_token_loss: bool) -> dict[str, str | None]:
    """What each repair changes in this model, if anything. Checkpoints hold the keys."""
    is_global = "global_aux_loss" in config.moe_router_load_balancing_type
    counts_for_bias = config.moe_router_enable_expert_bias and not megatron_at_least("0.21")
    has_losses = config.moe_aux_loss_coeff or config.moe_z_loss_coeff
    split = config.tensor_model_parallel_size > 1
    experts_apart = config.expert_model_parallel_size > 1 or (
        config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    )
    repairs = {
        "global_aux_loss": (
            is_global,
            "global_aux_loss was divided by the number of data-parallel replicas; to go on as "
            "before, divide model.moe_aux_loss_coeff by it",
        ),
        "per_token_loss": (
            per_token_loss and has_losses,
            "calculate_per_token_loss could weaken the auxiliary losses, by the tensor-parallel "
            "size and the micro-batch size",
        ),
        "chunks": (
            getattr(config, "mlp_chunks_for_training", 1) > 1 and has_losses,
            "mlp_chunks_for_training multiplied the auxiliary losses",
        ),
        "counters": (
            (config.bf16 or config.fp16) and (is_global or counts_for_bias),
            "the routers counted tokens in 16 bits, and lost some",
        ),
        "loss_scale": (
            config.fp16 and experts_apart,
            "the experts' loss scale could part from the others', and their gradients with it",
        ),
        "sinks": (
            split and config.softmax_type == "learnable" and not megatron_at_least("0.21"),
            "the gradient norm could miss the attention sinks of all but one tensor-parallel rank",
        ),
    }
    return {name: text if applies else None for name, (applies, text) in repairs.items()}


def repair_chunked_losses(config: TransformerConfig) -> None:
    """Each of `mlp_chunks_for_training` adds the auxiliary losses at their whole strength."""
    chunks = getattr(config, "mlp_chunks_for_training", 1)
    for name in ("moe_aux_loss_coeff", "moe_z_loss_coeff"):
        if isinstance(weight := getattr(config, name), list):
            setattr(config, name, [each / chunks for each in weight])
        elif weight:
            setattr(config, name, weight / chunks)


def repair_routers(model: nn.Module) -> None:
    """Call once the model has its dtype, which would round the counters again."""
    replicas = parallel_state.get_data_parallel_world_size()
    for router in (module for module in model.modules() if isinstance(module, TopKRouter)):
        for name in _COUNTERS:
            if (counter := getattr(router, name, None)) is not None:
                setattr(router, name, counter.long())
        attach = router.attach_and_log_load_balancing_loss
        router.attach_and_log_load_balancing_loss = functools.partial(_attach, attach, replicas)


def _attach(
    attach: Callable,
    replicas: int,
    probs: Tensor,
    coefficient: float,
    loss: Tensor,
    name: str,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The replicas each hold a part of the global loss, but DDP averages their gradients."""
    factor = replicas if name == "global_load_balancing_loss" else 1
    return attach(probs, coefficient * factor, loss * factor, name, *args, **kwargs)


def repair_attention_sinks(model: nn.Module) -> None:
    """Before 0.21: each rank has its own heads' sinks, but they pass for copies of the first's."""
    for name, parameter in model.named_parameters():
        if name.endswith(".softmax_offset") and not hasattr(parameter, "tensor_model_parallel"):
            set_tensor_model_parallel_attributes(parameter, True, 0, 1)


def repair_latent_keys(model: nn.Module) -> None:
    """0.16 to 0.21: the rotary part of the keys gets the gradient of one rank's heads alone.

    That is where the projection is cut by columns, as in the local spec. Given its output cut by
    tokens, as from Transformer Engine's, Megatron sums over the ranks.
    """

    def by_tokens(_: nn.Module, __: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        whole = gather_from_tensor_model_parallel_region(output[0])
        return scatter_to_sequence_parallel_region(whole), output[1]

    for name, module in model.named_modules():
        is_cut = isinstance(module, ColumnParallelLinear) and module.config.sequence_parallel
        if is_cut and name.endswith(".linear_kv_down_proj"):
            module.register_forward_hook(by_tokens)


def repair_loss_scale(optimizer: MegatronOptimizer) -> None:
    """The loss takes the first member's scale, and each member divides by its own.

    So they share one, which changes only once all of them have used it.
    """
    scaled = [*_with_scalers(optimizer)]
    if len(scaled) < 2:
        return
    scaler, prepare = scaled[0].grad_scaler, optimizer.prepare_grads
    update, scaler.update = scaler.update, lambda _: None
    for member in scaled:
        member.grad_scaler = scaler

    @torch.no_grad()
    def prepare_then_update() -> bool:
        update(overflowed := prepare())
        return overflowed

    optimizer.prepare_grads = prepare_then_update


def loss_scalers(optimizer: MegatronOptimizer) -> list[Any]:
    return [member.grad_scaler for member in _with_scalers(optimizer)]


def _with_scalers(optimizer: MegatronOptimizer) -> Iterator[Any]:
    return (m for m in member_optimizers(optimizer) if getattr(m, "grad_scaler", None))
