"""An all-to-all that sends a token once to each rank that needs it, and gets one sum back.

Megatron's sends it once for each expert. Here a row on the wire is a (token, rank) pair, so the
sender sorts, gathers and combines as the experts do, with ranks in their place. Beside each row go
the token's routes: its K probabilities and its K experts, as one row of floats.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import token_dispatcher as stock
from torch import Tensor, distributed

from moe_plugin.backends.rows import Routing, RowMap
from moe_plugin.backends.torch.mover import TorchMover
from moe_plugin.megatron import cuda_graphs, settings
from moe_plugin.megatron.dispatchers import AfterAllToAll, megatron_is_newer_than_tested
from moe_plugin.megatron.experts import FusedExperts
from moe_plugin.notices import say_once

Move = Callable[[Tensor, RowMap], Tensor]


def ranks_per_token(config: TransformerConfig) -> float:
    """How many expert-parallel ranks a token needs on average, if the router is even."""
    experts, ranks = config.num_moe_experts, config.expert_model_parallel_size
    top_k, elsewhere = config.moe_router_topk, experts - experts // ranks
    return ranks * (1 - math.comb(elsewhere, top_k) / math.comb(experts, top_k))


def moves_fewer_bytes(config: TransformerConfig) -> bool:
    """A row crosses four times in a step, and its probability or its routes twice."""
    if config.expert_model_parallel_size * config.expert_tensor_parallel_size == 1:
        return False
    row = 4 * (config.moe_latent_size or config.hidden_size) * config.params_dtype.itemsize
    number, top_k = 8 if config.moe_router_dtype == "fp64" else 4, config.moe_router_topk
    return ranks_per_token(config) * (row + 4 * top_k * number) < top_k * (row + 2 * number)


def obstacle(config: TransformerConfig) -> str | None:
    """Why Megatron's all-to-all must stay under these settings, if it must."""
    if config.moe_pad_expert_input_to_capacity:
        return "moe_pad_expert_input_to_capacity asks for messages of a fixed size"
    if config.moe_apply_probs_on_input:
        return "moe_apply_probs_on_input gives each of a token's experts a different input"
    if getattr(config, "moe_ep_invariant_combine", False):
        return "moe_ep_invariant_combine asks for sums that do not depend on the ranks"
    if cuda_graphs.captures_routing(config):
        return "the layer's routing is in a CUDA graph"
    return None


def replaces(dispatcher: stock.MoETokenDispatcher, layer_calls_experts: bool) -> bool:
    """Every rank decides alike, by the config. The first says why a saving is missed."""
    config = dispatcher.config
    if type(dispatcher) is not stock.MoEAlltoAllTokenDispatcher or not moves_fewer_bytes(config):
        return False
    reason = "the layer calls the experts itself" if layer_calls_experts else obstacle(config)
    if reason and not dispatcher.tp_ep_group.rank():
        say_once(
            "moe_plugin keeps Megatron's all-to-all, which sends a token once for each of its "
            f"experts, because {reason}."
        )
    return not (reason or megatron_is_newer_than_tested())


class OncePerRankDispatcher(AfterAllToAll):
    """It has Megatron's collectives in Megatron's order, and its one wait at the same place.

    Backward reads nothing from `self`, so any number of micro-batches may be in flight.
    """

    def __init__(self, experts: FusedExperts, *args: Any) -> None:
        super().__init__(*args)
        self._experts, self.verifier = experts, experts.verifier

    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """No size here depends on the routing, so the gather runs while the counts travel."""
        if self.verifier and self.verifier.is_due:
            self.verifier.check_dispatcher(self, hidden_states, routing_map, probs)
        self.hidden_shape, self._router_dtype = hidden_states.shape, probs.dtype
        tokens = hidden_states.view(-1, self.hidden_shape[-1])
        mover, top_k = self._experts.mover_for(tokens.dtype), self.config.moe_router_topk
        needed = routing_map.unflatten(1, (self.ep_size, self.num_local_experts)).any(2)
        by_rank = mover.sort(Routing(needed, top_k=min(top_k, self.ep_size)), None, self.ep_size)
        by_expert = mover.sort(Routing(routing_map, top_k=top_k), None, self.num_experts)
        self._row_map = by_rank.row_map

        counts = torch.cat([by_rank.counts, by_expert.counts])
        counts = gather_from_sequence_parallel_region(counts, group=self.tp_ep_group)
        self._counts = counts.to("cpu", non_blocking=True)
        self._counts_copied = torch.cuda.current_stream().record_event()

        if self.shared_experts is not None:
            self.shared_experts.pre_forward_comm(hidden_states)
        routes = _Routes.apply(probs, by_expert.indices, self._row_map)
        return _Move.apply(tokens, self._row_map, mover.gather, mover.combine, len(tokens)), routes

    def token_dispatch(self, rows: Tensor, routes: Tensor) -> tuple[Tensor, Tensor]:
        self._let_shared_experts_start()
        self._read_counts()
        length = sum(self._outward.received)
        tokens = _AllToAll.apply(rows, self._outward, length)
        if self.shared_experts is not None:
            self.shared_experts.linear_fc1_forward_and_act(tokens)
        return tokens, _AllToAll.apply(routes, self._outward, length)

    def unsorted_tokens(self, tokens: Tensor, routes: Tensor) -> tuple[Tensor, Routing, Tensor]:
        tokens, routes = map(self._of_all_tp_ranks, (tokens, routes))
        if self.tp_size == 1 and settings.schedule_empties_dispatched_tokens(self.config):
            tokens = tokens.clone()
        top_k, counts = self.config.moe_router_topk, self._rows_per_expert
        local = routes.detach()[:, top_k:].long() - self.local_expert_indices[0]
        indices = local.masked_fill_((local < 0) | (local >= self.num_local_experts), -1)
        routing = Routing(indices, int(counts.sum()), host_counts=torch.from_numpy(counts))
        return tokens, routing, routes[:, :top_k]

    def token_combine(self, sums: Tensor, *_: object, **__: object) -> Tensor:
        self._let_shared_experts_start()
        # One padding row stays, for the dropped slots to read.
        length = min(sum(self._outward.sent) + 1, len(self._row_map.source))
        rows = _AllToAll.apply(sums, self._outward.reversed(), length)
        if self.shared_experts is not None:
            self.shared_experts.linear_fc2_forward(rows)
            self.shared_experts.post_forward_comm()
        return rows

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        # The map stays on `self`, as Megatron's does. This may not be the stream that made it.
        row_map = RowMap(self._row_map.source[: len(rows)], self._row_map.slots)
        mover, live_rows = self._experts.mover_for(rows.dtype), sum(self._outward.sent)
        output = _Move.apply(rows, row_map, mover.combine, mover.gather, live_rows)
        output = output.view(self.hidden_shape)
        return output if self.shared_experts is None else output + self.shared_experts.get_output()

    def _read_counts(self) -> None:
        """The layer's only wait for the device."""
        self._counts_copied.synchronize()
        counts = self._counts.numpy().reshape(self.ep_size, self.tp_size, -1)  # by sender
        pairs, rows = counts[..., : self.ep_size], counts[..., self.ep_size :]
        ep_rank = self.ep_group.rank()
        self._outward = _Exchange(
            self.ep_group,
            sent=pairs[ep_rank, self.tp_rank].tolist(),
            received=pairs[:, self.tp_rank, ep_rank].tolist(),
            on_nccl_stream=getattr(self, "use_nccl_stream", False),
        )
        self.output_splits_tp = pairs[..., ep_rank].sum(0)
        self._rows_per_expert = rows[..., self.local_expert_indices].sum((0, 1))

    def _let_shared_experts_start(self) -> None:
        """Their next GEMM then runs beside the next all-to-all. Older releases lack the call."""
        if hasattr(self.shared_experts, "wait_current_stream"):
            self.shared_experts.wait_current_stream()


class _Exchange(NamedTuple):
    """The rows that go to each rank, and that come from each."""

    group: distributed.ProcessGroup
    sent: list[int]
    received: list[int]
    on_nccl_stream: bool  # which Megatron asks for beside shared experts

    def reversed(self) -> "_Exchange":
        return self._replace(sent=self.received, received=self.sent)

    def run(self, rows: Tensor, length: int) -> Tensor:
        """Send the first of the rows, and return what arrives, padded with zeros to this length."""
        result, count = rows.new_empty(length, rows.shape[1]), sum(self.received)
        if count < length:
            result[count:].zero_()
        into, live = result[:count], rows[: sum(self.sent)].contiguous()
        if self.group.size() == 1:
            into.copy_(live)
        elif work := distributed.all_to_all_single(
            into, live, self.received, self.sent, group=self.group, async_op=self.on_nccl_stream
        ):
            work.wait()  # The stream waits, and the host does not.
        return result


class _AllToAll(torch.autograd.Function):
    """Megatron's takes no padding rows, and to slice them off would cost a copy in backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: _Exchange, length: int) -> Tensor:
        ctx.exchange, ctx.length = exchange, len(rows)
        return exchange.run(rows, length)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange.reversed().run(grad, ctx.length), None, None


class _Move(torch.autograd.Function):
    """A gather or a combine. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_map: RowMap, move: Move, back: Move, live: int) -> Any:
        ctx.save_for_backward(*row_map)
        ctx.back, ctx.live = back, live
        return move(rows, row_map)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = ctx.back(grad.contiguous(), RowMap(*ctx.saved_tensors))
        if torch.is_anomaly_enabled():  # Nothing else reads the padding, which may hold a NaN.
            rows[ctx.live :].zero_()
        return rows, None, None, None, None


class _Routes(torch.autograd.Function):
    """Autograd's own backward of these two gathers would add with atomics."""

    @staticmethod
    def forward(ctx: Any, probs: Tensor, indices: Tensor, row_map: RowMap) -> Tensor:
        ctx.save_for_backward(indices, *row_map)
        ctx.num_experts = probs.shape[1]
        dtype = torch.promote_types(probs.dtype, torch.float32)  # which holds any index exactly
        routes = torch.cat([probs.gather(1, indices.clamp(min=0)).to(dtype), indices.to(dtype)], 1)
        return TorchMover().gather(routes, row_map)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        indices, *row_map = ctx.saved_tensors
        # A slot's gradient is zero from every rank but its expert's.
        by_slot = TorchMover().combine(grad, RowMap(*row_map))[:, : indices.shape[1]]
        wider = grad.new_zeros(len(indices), 1 + ctx.num_experts)  # by a column for dropped slots
        return wider.scatter_(1, indices + 1, by_slot)[:, 1:].contiguous(), None, None
