"""`model.moe_aux_loss_across_layers`: the load-balancing loss as transformers defines it.

With f for an expert's share of a micro-batch's assignments and P for its mean router probability,
Megatron adds `coefficient * experts * (f · P)` for each layer. transformers averages f and P over
the layers first. That is Megatron's sum with each layer's f replaced by the mean of all layers'.
A layer cannot know that mean in its forward pass, so it reads it in its backward pass.
"""

import functools
from collections.abc import Callable

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, distributed

from moe_plugin.errors import SettingError

_Routing = Callable[..., tuple[Tensor, Tensor]]


def balance_across_layers(model: GPTModel) -> None:
    """Put this loss in the place of each router's own `aux_loss`."""
    config = model.config
    if config.moe_router_load_balancing_type != "aux_loss" or not config.moe_aux_loss_coeff:
        raise SettingError(
            "model.moe_aux_loss_across_layers needs model.moe_router_load_balancing_type=aux_loss "
            "and a model.moe_aux_loss_coeff above 0; set those, or unset it."
        )
    _require_supported(config)
    routers = [module for module in model.modules() if isinstance(module, TopKRouter)]
    # f and P of each layer for the current micro-batch. Recomputation writes the same values again.
    table = torch.zeros(2, len(routers), config.num_moe_experts, device=torch.cuda.current_device())
    for layer, router in enumerate(routers):
        router.routing_type = "none"
        router.routing = functools.partial(_route, router, router.routing, table, layer)


def _require_supported(config: TransformerConfig) -> None:
    """A micro-batch must finish on this rank before the next begins, with transformers' scores."""
    for key, needed in (
        ("pipeline_model_parallel_size", 1),
        ("overlap_moe_expert_parallel_comm", False),
        ("mlp_chunks_for_training", 1),
        ("moe_router_score_function", "softmax"),
    ):
        if (value := getattr(config, key, needed)) != needed:
            raise SettingError(
                f"model.{key}={value} cannot be used with model.moe_aux_loss_across_layers, the "
                "balancing loss that output_router_logits turns on in a config.json. Set "
                "model.moe_aux_loss_across_layers=false to balance each layer separately at the "
                "same strength, or model.moe_router_load_balancing_type=none for no such loss."
            )


def _route(
    router: TopKRouter,
    routing: _Routing,
    table: Tensor,
    layer: int,
    logits: Tensor,
    **options: object,
) -> tuple[Tensor, Tensor]:
    probs, routing_map = routing(logits, **options)
    if not router.training:
        return probs, routing_map
    group, (shares, means) = router.tp_cp_group, table
    scores = logits.flatten(0, -2).softmax(-1, dtype=torch.float32)
    chosen = scores.topk(router.topk).indices
    counts = torch.zeros_like(scores).scatter_(1, chosen, 1).sum(0)
    distributed.all_reduce(counts, group=group)
    tokens = len(scores) * group.size()
    mean = scores.sum(0) / tokens  # this rank's part of P
    shares[layer], means[layer] = counts / (tokens * router.topk), mean.detach()
    if not torch.is_grad_enabled():  # the first pass of a recomputed layer
        return probs, routing_map

    # The value is only logged. It is what this layer adds to (Σ f) · (Σ P) / layers.
    value = shares[: layer + 1].sum(0) @ means[layer] + shares[layer] @ means[:layer].sum(0)
    mean.register_hook(lambda gradient: gradient * shares.mean(0))
    coefficient = router.config.moe_aux_loss_coeff
    loss = coefficient * len(mean) * (value / len(shares) + (mean - mean.detach()).sum())
    attach = router.attach_and_log_load_balancing_loss
    return attach(probs, coefficient, loss, "load_balancing_loss", group), routing_map
