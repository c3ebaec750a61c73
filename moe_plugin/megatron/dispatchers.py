"""Megatron's dispatchers, without the copies that the experts' own routing makes needless."""

from typing import Any

import torch
from megatron.core import __version__ as megatron_version
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.transformer.moe import token_dispatcher as stock
from torch import Tensor

from moe_plugin.backends.step import Routing
from moe_plugin.backends.torch.mover import listed
from moe_plugin.megatron import settings
from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.notices import say_once


class UnsortedDispatcher(stock.MoETokenDispatcher):
    """Hands the experts tokens in any order, and gets one weighted sum back for each."""

    def unsorted_tokens(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Routing, Tensor]:
        """Takes the place of `dispatch_postprocess`. The probabilities match the routing."""
        raise NotImplementedError

    def combine_preprocess(self, tokens: Tensor) -> Tensor:
        return tokens


def dispatcher_class(
    dispatcher: stock.MoETokenDispatcher, fuses_gather: bool
) -> type[UnsortedDispatcher] | None:
    """Return the class that replaces Megatron's dispatcher, or None if that one should stay."""
    config, kind = dispatcher.config, type(dispatcher)
    if megatron_is_newer_than_tested():
        return None
    if getattr(config, "moe_ep_invariant_combine", False):  # It sums in an order of its own.
        return None
    if settings.schedule_empties_dispatched_tokens(config):
        return None  # The experts would keep them.
    if kind is stock.MoEAlltoAllTokenDispatcher and dispatcher.ep_size * dispatcher.tp_size > 1:
        # If the experts copy their rows, they move as much as Megatron's fused sort does.
        saves_a_copy = fuses_gather or not config.moe_permute_fusion
        sorts = dispatcher.num_local_experts > 1 and not dispatcher.drop_and_pad
        return AfterAllToAll if sorts and saves_a_copy else None
    if config.moe_apply_probs_on_input and (
        # Each of a token's rows is scaled separately. With a bias, even the rows that Megatron
        # adds as padding, with a probability of zero, contribute to its output.
        config.moe_router_topk > 1 or config.add_bias_linear or kind is stock.MoEFlexTokenDispatcher
    ):
        return None
    if dispatcher.ep_size == dispatcher.tp_size == 1:
        return _ON_ONE_RANK.get(kind)
    is_flex = kind is stock.MoEFlexTokenDispatcher
    return (
        _AfterDeepEP if is_flex and type(dispatcher._comm_manager) is stock._DeepepManager else None
    )


def megatron_is_newer_than_tested() -> bool:
    """Our dispatchers replace whole methods, and would skip a step that a release adds to them."""
    if is_newer := megatron_at_least("0.22"):
        say_once(
            f"megatron-core {megatron_version} is newer than this plugin's dispatchers, so the MoE "
            "layers keep Megatron's. Upgrade moe_plugin to get fused routing."
        )
    return is_newer


class _OnOneRank(UnsortedDispatcher):
    """With nothing to send, no copy and no count on the host is left."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cudagraph_attrs = ["routing_map"]

    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        self.hidden_shape, self.routing_map = hidden_states.shape, routing_map
        if self.shared_experts is not None:
            self.shared_experts.pre_forward_comm(hidden_states)
        return hidden_states.view(-1, self.hidden_shape[-1]), probs

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, probs

    def unsorted_tokens(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Routing, Tensor]:
        if self.shared_experts is not None:
            self.shared_experts.linear_fc1_forward_and_act()
        top_k = self.config.moe_router_topk
        if not self.config.moe_apply_probs_on_input:
            return tokens, Routing(self.routing_map, top_k=top_k), probs
        # The tokens are scaled before the sort, which is too early for it to find their experts.
        indices = listed(self.routing_map, probs, top_k)
        return tokens, Routing(indices), probs.gather(1, indices.clamp(min=0))

    def token_combine(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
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


class AfterAllToAll(UnsortedDispatcher, stock.MoEAlltoAllTokenDispatcher):
    """Rows arrive by source rank and then by expert. Each is a token with one slot."""

    def unsorted_tokens(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Routing, Tensor]:
        if self.shared_experts is not None and not megatron_at_least("0.18"):
            self.shared_experts.linear_fc1_forward_and_act(rows)  # Later, `token_dispatch` does.
        rows, probs = map(self._of_all_tp_ranks, (rows, probs))
        self._router_dtype = self.probs.dtype
        sizes = self.num_global_tokens_per_local_expert.ravel().to(rows.device, non_blocking=True)
        chunks = torch.repeat_interleave(sizes, output_size=len(rows))
        return rows, Routing(chunks[:, None] % self.num_local_experts), probs[:, None]

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        if self.tp_size == 1:
            return rows
        splits = self.output_splits_tp.tolist()
        return reduce_scatter_to_sequence_parallel_region(
            rows.to(self._router_dtype), group=self.tp_group, input_split_sizes=splits
        ).to(rows.dtype)

    def _of_all_tp_ranks(self, rows: Tensor) -> Tensor:
        if self.tp_size == 1:
            return rows
        splits = self.output_splits_tp.tolist()
        return gather_from_sequence_parallel_region(
            rows, group=self.tp_group, output_split_sizes=splits
        )


class _AfterDeepEP(UnsortedDispatcher, stock.MoEFlexTokenDispatcher):
    """A token arrives once, with -1 in each slot that is another rank's."""

    def unsorted_tokens(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Routing, Tensor]:
        manager = self._comm_manager
        routing = Routing(manager.dispatched_indices, int(manager.tokens_per_expert.sum()))
        return tokens, routing, manager.dispatched_probs
