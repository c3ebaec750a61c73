"""Megatron's fine-grained offloading of what the experts keep for backward."""

import warnings
from collections.abc import Callable

from megatron.core.pipeline_parallel.fine_grained_activation_offload import (
    FineGrainedActivationOffloadingInterface,
)
from megatron.core.transformer import TransformerConfig
from torch import Tensor

_GROUP = "expert_fc1"  # every release knows that this group's shapes vary


def is_asked_for(config: TransformerConfig) -> bool:
    named = (
        {*(config.offload_modules or ())} if config.fine_grained_activation_offloading else set()
    )
    parts = named & {"expert_fc1", "moe_act"}
    if len(parts) == 1:
        warnings.warn(
            f"offload_modules has {parts.pop()} alone. The fused experts are one operation, so "
            "they offload both their input and the activation's, as Megatron's fused MLP does.",
            stacklevel=1,
        )
    return bool(named & {"expert_fc1", "moe_act", "fused_group_mlp"})


def offloaded(run: Callable[[Tensor], Tensor], x: Tensor, config: TransformerConfig) -> Tensor:
    """x is not freed by force: an engine may keep views of it that are too small to be moved."""
    group = FineGrainedActivationOffloadingInterface(True, x, _GROUP)
    with group as x:
        y = run(x)
    if not hasattr(group, "group_offload"):  # before 0.19
        return group.group_commit(y, _GROUP)
    return group.group_offload(y, delay_offload=config.delay_offload_until_cuda_graph)
