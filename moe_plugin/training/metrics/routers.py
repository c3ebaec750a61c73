"""Sums each expert's rows and the routers' auxiliary losses, with no wait for the device.

Megatron's own tracker counts a recomputed layer twice, and reduces with collectives of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

_LOSSES = ("load_balancing_loss", "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss")


class RouterTotals:
    def __init__(self, config: TransformerConfig, model: list[nn.Module]) -> None:
        zeros = partial(torch.zeros, device=torch.cuda.current_device())
        self._rows = zeros(config.num_layers, config.num_moe_experts, dtype=torch.int64)
        self._losses = zeros(len(_LOSSES), 2)  # Sums before the coefficient, and their terms.
        for router in (m for chunk in model for m in chunk.modules() if isinstance(m, TopKRouter)):
            router.register_forward_hook(partial(_count, self._rows[router.layer_number - 1]))
            attach = router.attach_and_log_load_balancing_loss
            router.attach_and_log_load_balancing_loss = partial(self._balancing, attach)
            if router.config.moe_z_loss_coeff:
                router.apply_z_loss = partial(self._z, router.apply_z_loss)

    def take(self) -> tuple[Tensor, Tensor]:
        """This rank's rows and losses since the last call."""
        totals = self._rows.clone(), self._losses.clone()
        self._rows.zero_()
        self._losses.zero_()
        return totals

    def _balancing(
        self,
        attach: Callable,
        probs: Tensor,
        coefficient: float,
        loss: Tensor,
        name: str,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        parts = parallel_state.get_tensor_model_parallel_world_size()  # that add up to the loss
        if name == "global_load_balancing_loss":
            parts *= parallel_state.get_data_parallel_world_size()
        self._add(name, loss.detach() * (parts / coefficient))
        return attach(probs, coefficient, loss, name, *args, **kwargs)

    def _z(self, apply: Callable, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if torch.is_grad_enabled():
            self._add("z_loss", logits.detach().float().logsumexp(-1).square().mean())
        return apply(logits, *args, **kwargs)

    def _add(self, name: str, value: Tensor) -> None:
        total, terms = self._losses[_LOSSES.index(name)]
        total.add_(value)
        terms.add_(1)


def router_metrics(rows: Tensor, losses: Tensor) -> dict[str, Any]:
    """The metrics, from the totals of all ranks."""
    each = zip(_LOSSES, losses.tolist(), strict=True)
    metrics = {name: total / terms for name, (total, terms) in each if terms}
    if len(rows := rows[rows.sum(1) > 0]):  # Dense layers have none.
        metrics["expert_load"] = (rows.sum(0) / rows.sum()).tolist()
        metrics["max_expert_load"] = float((rows.amax(1) / rows.mean(1)).max())
    return metrics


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
