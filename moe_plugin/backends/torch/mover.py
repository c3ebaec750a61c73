"""Sorts and moves rows with PyTorch's own operations, for any engine with no kernels for that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.rows import Routing, RowMap, Sorted


class TorchMover:
    fuses_gather = False

    def sort(self, routing: Routing, probs: Tensor | None, num_experts: int) -> Sorted:
        indices, most_rows, top_k = routing.indices, routing.most_rows, routing.top_k
        if top_k:
            indices = listed(indices, probs, top_k)
            probs = None if probs is None else probs.gather(1, indices.clamp(min=0))
        # The key is E for an index out of range and E + 1 for -1, so both follow the live slots.
        key_dtype = torch.int16 if num_experts < 2**15 - 2 else torch.int32  # fewer passes to sort
        keys = indices.clamp(-2, num_experts).remainder_(num_experts + 2).to(key_dtype)
        sorted_keys, order = keys.flatten().sort(stable=True)
        bounds = torch.arange(num_experts + 2, dtype=key_dtype, device=indices.device)
        starts = torch.searchsorted(sorted_keys, bounds)
        counts = starts.diff()
        torch._assert_async(counts[-1] == 0, "indices must be -1 or one of this layer's experts")
        if most_rows is not None:
            torch._assert_async(starts[-1] <= most_rows, "most_rows must cover the live slots")

        rows = torch.arange(len(order), dtype=torch.int32, device=indices.device)
        slots = torch.empty_like(rows).scatter_(0, order, rows).view(indices.shape)
        is_dropped, order = keys >= num_experts, order[: routing.num_rows]
        source = order.div(max(indices.shape[1], 1), rounding_mode="floor").int()
        row_map = RowMap(source, slots.masked_fill_(is_dropped, -1))
        probs = None if probs is None else probs.masked_fill(is_dropped, 0).flatten()[order]
        return Sorted(row_map, counts[:-1], probs, indices if top_k else None)

    def unsort(
        self, values: Tensor, row_map: RowMap, indices: Tensor | None, num_experts: int
    ) -> Tensor:
        values = values[row_map.slots].masked_fill_(row_map.slots < 0, 0)
        if indices is None:
            return values
        wider = values.new_zeros(len(values), num_experts + 1)  # by a column for the dropped slots
        return wider.scatter_(1, indices % (num_experts + 1), values)[:, :-1].contiguous()

    def gather(self, tokens: Tensor, row_map: RowMap) -> Tensor:
        return tokens.index_select(0, row_map.source)

    def combine(self, rows: Tensor, row_map: RowMap) -> Tensor:
        if not len(rows):
            return rows.new_zeros(len(row_map.slots), rows.shape[1])
        # A dropped slot reads the last row, which is then surplus, and so zero.
        slots = row_map.slots % len(rows)
        if rows.is_cpu and rows.itemsize == 2:  # whose own kernel rounds ties upwards
            return F.embedding_bag(slots, rows.float(), mode="sum").to(rows.dtype)
        return F.embedding_bag(slots, rows, mode="sum")


def listed(routing_map: Tensor, probs: Tensor | None, top_k: int) -> Tensor:
    """A map as a list of each token's experts, by the rule of `Mover.sort`."""
    tokens, experts = routing_map.shape
    weighty = routing_map if probs is None else routing_map & (probs != 0)
    places = weighty.cumsum(1)
    total = places[:, -1:]
    torch._assert_async(
        (total <= top_k).all(), "routing_map must give a token at most top_k experts"
    )
    places = torch.where(weighty, places, routing_map.cumsum(1) - places + total)
    # Places count from 1. The first and the last column take what gets no slot.
    places = places.mul_(routing_map).clamp_(max=top_k + 1)
    columns = torch.arange(experts, device=places.device).expand(tokens, experts)
    wider = places.new_full((tokens, top_k + 2), -1).scatter_(1, places, columns)
    return wider[:, 1:-1].contiguous()
