"""Counts the rows that each layer routes to each expert, without waiting for the device."""

import functools
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn


class RowCounter:
    def __init__(self, config: TransformerConfig, model: list[nn.Module]) -> None:
        shape = (config.num_layers, config.num_moe_experts)
        self._rows = torch.zeros(shape, dtype=torch.int64, device=torch.cuda.current_device())
        for layer in (m for chunk in model for m in chunk.modules() if isinstance(m, MoELayer)):
            rows = self._rows[layer.layer_number - 1]
            layer.router.register_forward_hook(functools.partial(_count, rows))

    def take(self) -> Tensor:
        """This rank's [layers, experts] rows since the last call."""
        rows = self._rows.clone()
        self._rows.zero_()
        return rows


def expert_load(rows: Tensor) -> dict[str, Any]:
    """The metrics, from the rows of all ranks."""
    rows = rows[rows.sum(1) > 0]  # without the dense layers
    if not len(rows):
        return {}
    return {
        "expert_load": (rows.sum(0) / rows.sum()).tolist(),
        "max_expert_load": float((rows.amax(1) / rows.mean(1)).max()),
    }


def _count(rows: Tensor, router: nn.Module, _: Any, output: tuple[Tensor, Tensor]) -> None:
    recomputing = torch._C._current_graph_task_id() != -1  # a forward within the backward pass
    if recomputing or not router.training:
        return
    _, routes = output
    if routes.dtype == torch.bool:
        rows.add_(routes.sum(0))
    else:  # for some dispatchers, 0.21 lists each token's experts, with -1 for none
        experts = routes.flatten().long()
        rows.scatter_add_(0, experts.clamp(min=0), (experts >= 0).long())
