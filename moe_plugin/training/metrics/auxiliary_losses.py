"""Averages the routers' auxiliary losses, before their coefficients, with no wait for the device.

Megatron's own tracker counts a recomputed layer twice, and reduces with collectives of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

_NAMES = ("load_balancing_loss", "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss")


class AuxiliaryLosses:
    def __init__(self, model: list[nn.Module]) -> None:
        self._totals = torch.zeros(len(_NAMES), 2, device=torch.cuda.current_device())
        for router in (m for chunk in model for m in chunk.modules() if isinstance(m, TopKRouter)):
            attach = router.attach_and_log_load_balancing_loss
            router.attach_and_log_load_balancing_loss = functools.partial(self._balancing, attach)
            if router.config.moe_z_loss_coeff:
                router.apply_z_loss = functools.partial(self._z, router.apply_z_loss)

    def take(self) -> Tensor:
        """This rank's sum of each loss since the last call, and the number of its terms."""
        totals = self._totals.clone()
        self._totals.zero_()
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
        total, terms = self._totals[_NAMES.index(name)]
        total.add_(value)
        terms.add_(1)


def auxiliary_losses(totals: Tensor) -> dict[str, float]:
    """The metrics, from the totals of all ranks."""
    each = zip(_NAMES, totals.tolist(), strict=True)
    return {name: total / terms for name, (total, terms) in each if terms}
