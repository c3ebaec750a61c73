"""Routing around any engine: tokens are sorted into rows, and each token's rows are summed.

T tokens with K slots each give R = T·K rows. A dropped slot's row is surplus, so no size depends on
the indices and the host reads nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.engine import Destinations, Engine, PendingWgrad, Wanted
from moe_plugin.backends.interface import Gathered, RowMap, Weights


def sort_by_expert(
    indices: Tensor, num_experts: int, most_rows: int | None = None
) -> tuple[RowMap, Tensor, Tensor]:
    """Return the map, the counts, and each row's place among the flattened slots.

    The sort is stable, and an index out of range counts as dropped. `most_rows` bounds the others.
    """
    is_live = (indices >= 0) & (indices < num_experts)
    key_dtype = torch.int16 if num_experts < 2**15 - 1 else torch.int32  # fewer passes to sort
    keys, order = (
        torch.where(is_live, indices, num_experts).to(key_dtype).view(-1).sort(stable=True)
    )
    experts = torch.arange(num_experts + 1, dtype=key_dtype, device=indices.device)
    counts = torch.searchsorted(keys, experts).diff()
    rows = torch.arange(len(order), dtype=torch.int32, device=indices.device)
    slots = torch.empty_like(rows).scatter_(0, order, rows).view(indices.shape)
    if most_rows is not None:  # and one surplus row, for the dropped slots to read
        order = order[: most_rows + 1]
    source = order.div(max(indices.shape[1], 1), rounding_mode="floor").int()
    return RowMap(source, slots.masked_fill_(~is_live, -1)), counts, order


class _View(NamedTuple):
    """Where in x one of an engine's saved tensors lay."""

    size: Sequence[int]
    stride: Sequence[int]
    offset: int


class _Memo(NamedTuple):
    engine: Any
    views: dict[int, _View]  # by their places among the saved tensors


class Routed:
    """An `Engine` whose x, probs and counts are the tokens, their weights and their indices."""

    def __init__(self, engine: Engine, most_rows: int | None = None) -> None:
        self._engine, self._most_rows = engine, most_rows

    def forward(
        self, tokens: Tensor, probs: Tensor, indices: Tensor, weights: Weights, wanted: Wanted
    ) -> tuple[Tensor, Sequence[Tensor], _Memo]:
        engine = self._engine
        row_map, counts, order = sort_by_expert(
            indices, engine.problem.num_experts, self._most_rows
        )
        x = self._rows_of(tokens, row_map)
        y, saved, memo = engine.forward(x, probs.view(-1)[order], counts, weights, wanted)

        views: dict[int, _View] = {}
        if isinstance(x, Tensor) and len(x) > len(tokens):  # backward gathers them again
            views = {
                place: _View(each.shape, each.stride(), int(each.storage_offset()))
                for place, each in enumerate(saved)
                if each.untyped_storage() is x.untyped_storage()
            }
        kept = [each for place, each in enumerate(saved) if place not in views]
        kept += [tokens] if views else []
        return engine.mover.combine(y, row_map), (*row_map, *kept), _Memo(memo, views)

    def restore(
        self, tokens: Tensor, probs: Tensor, indices: Tensor, *others: Any
    ) -> tuple[Sequence[Tensor], _Memo]:
        """As `SixGemms.restore`, which the engine must be."""
        engine: Any = self._engine
        row_map, counts, order = sort_by_expert(indices, engine.problem.num_experts)
        x = self._rows_of(tokens, row_map)
        saved, memo = engine.restore(x, probs.view(-1)[order], counts, *others)
        return (*row_map, *saved), _Memo(memo, {})

    def backward(
        self, memo: _Memo, dy: Tensor, saved: Sequence[Tensor], into: Destinations | None
    ) -> tuple[Tensor | None, Tensor, PendingWgrad | None]:
        engine, row_map, kept = self._engine, RowMap(*saved[:2]), [*saved[2:]]
        if memo.views:
            x = engine.mover.gather(kept.pop().detach(), row_map)
            for place, view in memo.views.items():
                kept.insert(place, x.as_strided(*view))
        dx, dp, wgrad = engine.backward(memo.engine, self._rows_of(dy, row_map), kept, into)
        dx = None if dx is None else engine.mover.combine(dx, row_map)
        return dx, dp[row_map.slots], wgrad  # -1 is the last row: surplus, and so zero

    def _rows_of(self, tokens: Tensor, row_map: RowMap) -> Any:
        engine = self._engine
        # With one slot a token, the copy is no larger than the tokens, and saves making it again.
        worth_deferring = engine.mover.fuses_gather or len(row_map.source) > len(tokens)
        if engine.takes_gathered and worth_deferring:
            return Gathered(tokens, row_map)
        return engine.mover.gather(tokens, row_map)
