"""Megatron's dispatchers, less the copies that the experts' own routing makes needless.

Each hands the experts unsorted tokens, with a `Routing` in place of the counts, and gets
tokens back.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.transformer.moe import token_dispatcher as stock
from torch import Tensor

from moe_plugin.functional import Routing
from moe_plugin.megatron.versions import megatron_at_least


def route_in_the_experts(layer: Any, fuses_gather: bool) -> None:
    """Change the dispatcher of this `MoELayer`, unless that would gain nothing."""
    dispatcher = getattr(layer, "token_dispatcher", None)
    if dispatcher is not None and (kind := _replacement(dispatcher, fuses_gather)):
        dispatcher.__class__ = kind
        if issubclass(kind, _OnOneRank):
            dispatcher.cudagraph_attrs = ["routing_map"]


def _replacement(dispatcher: Any, fuses_gather: bool) -> type | None:
    config, kind = dispatcher.config, type(dispatcher)
    if getattr(config, "moe_ep_invariant_combine", False):  # an order of summing of its own
        return None
    if config.overlap_moe_expert_parallel_comm and not megatron_at_least("0.20.1"):
        return None  # the schedule frees the dispatched tokens, which the experts would keep
    if config.moe_apply_probs_on_input and config.moe_router_topk > 1:
        return None  # each of a token's rows is scaled apart
    if dispatcher.ep_size == dispatcher.tp_size == 1:
        return _ON_ONE_RANK.get(kind)
    if kind is stock.MoEAlltoAllTokenDispatcher and dispatcher.num_local_experts > 1:
        # Copying, the experts would move as much as Megatron's fused sort, or its transpose.
        gains = (fuses_gather or not config.moe_permute_fusion) and not dispatcher.drop_and_pad
        return _AfterAllToAll if gains else None
    is_deepep = type(getattr(dispatcher, "_comm_manager", None)) is stock._DeepepManager
    if kind is stock.MoEFlexTokenDispatcher and is_deepep and not config.moe_apply_probs_on_input:
        return _AfterDeepEP
    return None


class _OnOneRank:
    """With nothing to send, no copy and no count on the host is left."""

    config: Any
    shared_experts: Any

    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        self.hidden_shape, self.routing_map = hidden_states.shape, routing_map
        if self.shared_experts is not None:
            self.shared_experts.pre_forward_comm(hidden_states)
        return hidden_states.view(-1, self.hidden_shape[-1]), probs

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, probs

    def dispatch_postprocess(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Routing, Tensor]:
        if self.shared_experts is not None:
            self.shared_experts.linear_fc1_forward_and_act()
        # By the map, as a chosen probability can underflow. Padding to capacity marks more than K
        # experts, but gives those a probability of zero, so they come last.
        ranking = probs.detach().masked_fill(~self.routing_map, -torch.inf)
        indices = ranking.topk(self.config.moe_router_topk).indices
        routing = Routing(indices.masked_fill(~self.routing_map.gather(1, indices), -1))
        return tokens, routing, probs.gather(1, indices)

    def combine_preprocess(self, tokens: Tensor) -> Tensor:
        return tokens

    def token_combine(self, tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return tokens

    def combine_postprocess(self, tokens: Tensor) -> Tensor:
        output = tokens.view(self.hidden_shape)
        if self.shared_experts is None:
            return output
        self.shared_experts.linear_fc2_forward()
        self.shared_experts.post_forward_comm()
        return output + self.shared_experts.get_output()


class _AllToAllOnOneRank(_OnOneRank, stock.MoEAlltoAllTokenDispatcher):
    pass


class _AllGatherOnOneRank(_OnOneRank, stock.MoEAllGatherTokenDispatcher):
    pass


_ON_ONE_RANK = {
    stock.MoEAlltoAllTokenDispatcher: _AllToAllOnOneRank,
    stock.MoEAllGatherTokenDispatcher: _AllGatherOnOneRank,
}


class _AfterAllToAll(stock.MoEAlltoAllTokenDispatcher):
    """Rows arrive by source rank and then by expert. Each is a token with one slot."""

    num_local_experts: int

    def dispatch_postprocess(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Routing, Tensor]:
        with self._nothing_to_sort():
            rows, _, probs = super().dispatch_postprocess(rows, probs)
        sizes = self.num_global_tokens_per_local_expert.ravel().to(rows.device, non_blocking=True)
        chunks = torch.repeat_interleave(sizes, output_size=len(rows))
        return rows, Routing(chunks[:, None] % self.num_local_experts), probs[:, None]

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        with self._nothing_to_sort():
            return super().combine_preprocess(rows)

    @contextlib.contextmanager
    def _nothing_to_sort(self) -> Iterator[None]:
        """As with one local expert. Megatron's own methods still do the rest."""
        num_experts, self.num_local_experts = self.num_local_experts, 1
        try:
            yield
        finally:
            self.num_local_experts = num_experts


class _AfterDeepEP(stock.MoEFlexTokenDispatcher):
    """A token arrives once, with -1 in each slot that is another rank's."""

    def dispatch_postprocess(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Routing, Tensor]:
        manager = self._comm_manager
        routing = Routing(manager.dispatched_indices, int(manager.tokens_per_expert.sum()))
        return tokens, routing, manager.dispatched_probs

    def combine_preprocess(self, tokens: Tensor) -> Tensor:
        return tokens
