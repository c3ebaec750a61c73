"""Megatron scales the routers' auxiliary losses by factors that depend on how a batch is split."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, distributed

from moe_plugin.megatron.compat.registry import Scope, wrap
from moe_plugin.megatron.versions import megatron_at_least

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
