"""Megatron scales the routers' auxiliary losses by factors that depend on how a batch is split."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, distributed

from moe_plugin.megatron.compat.registry import Scope, wrap
from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.notices import say_once

# A correction would be wrong on a release that has fixed these, so it stops at the last one tested.
_HAS_BUGS = not megatron_at_least("0.22")


def _chunks(config: TransformerConfig) -> int:
    return getattr(config, "mlp_chunks_for_training", 1)


@wrap(Scope.TRAINER, TopKRouter, "get_aux_loss_coeff", _HAS_BUGS)
def _correct_balancing_loss(coefficient: Callable, router: TopKRouter, aux_loss_type: str) -> float:
    """Each MLP chunk adds the whole loss, and DDP averages the global loss's parts."""
    replicas = distributed.get_world_size(router.tp_dp_cp_group) // router.tp_cp_group.size()
    parts = replicas if aux_loss_type == "global_aux_loss" else 1
    return coefficient(router, aux_loss_type) * parts / _chunks(router.config)


@wrap(Scope.TRAINER, TopKRouter, "apply_z_loss", _HAS_BUGS, when=lambda r: _chunks(r.config) > 1)
def _correct_z_loss(apply: Callable, router: TopKRouter, *args: Any, **kwargs: Any) -> Tensor:
    """Each MLP chunk adds the whole z-loss."""
    config, coefficient = router.config, router.config.moe_z_loss_coeff
    config.moe_z_loss_coeff = coefficient and coefficient / _chunks(config)
    try:
        return apply(router, *args, **kwargs)
    finally:
        config.moe_z_loss_coeff = coefficient


def report_factors(config: TransformerConfig) -> None:
    """Log the factors once for each pipeline stage, because the first may have no MoE layer."""
    stage_size = distributed.get_world_size() // config.pipeline_model_parallel_size
    if not _HAS_BUGS or distributed.get_rank() % stage_size:
        return
    kinds, coefficients = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    if isinstance(kinds, str):
        kinds, coefficients = [kinds], [coefficients]
    losses = dict(zip(kinds, coefficients, strict=True), z_loss=config.moe_z_loss_coeff)
    for loss, coefficient in losses.items():
        if coefficient and loss.endswith("_loss"):
            _report(loss, config, stage_size)


def _report(loss: str, config: TransformerConfig, stage_size: int) -> None:
    per_token = config.calculate_per_token_loss
    ranks_per_sample = config.tensor_model_parallel_size * config.context_parallel_size
    factor, causes, suffix = Fraction(1), [], ""
    if not per_token and _chunks(config) > 1:
        factor *= _chunks(config)
        causes.append("mlp_chunks_for_training")
    is_per_sample = loss == "seq_aux_loss"
    if per_token and (ranks_per_sample > 1 or is_per_sample) and not megatron_at_least("0.19"):
        factor /= ranks_per_sample
        causes.append("calculate_per_token_loss")
        suffix = ", divided by the micro-batch size" if is_per_sample else ""
    if loss == "global_aux_loss" and stage_size > ranks_per_sample:
        factor /= stage_size // ranks_per_sample
        causes.append("data parallelism")
    if factor != 1 or suffix:
        say_once(
            f"Because of {' and '.join(causes)}, Megatron applies {loss} at {factor} times its "
            f"coefficient{suffix}. moe_plugin leaves this as it is; see docs/megatron-bugs.md."
        )
