"""The host's side of the sort by expert, which is the same for `cuda` and `triton`.

It is a counting sort over chunks of tokens, with a block for each chunk. `count_slots` numbers a
chunk's slots within each expert, `place_slots` adds where each such run of rows starts, and
backward's `unsort` takes dp back. A dropped slot counts as expert E, so it gets a padding row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.gpu.limits import MAX_ROWS
from moe_plugin.backends.gpu.slots import aligned
from moe_plugin.backends.rows import Routing, RowMap, Sorted
from moe_plugin.backends.torch.mover import TorchMover

# Every block of `place_slots` reads the counts of all chunks, so there are about as many as SMs.
_MOST_CHUNKS = 128
_LEAST_CHUNK = 64  # tokens


class SortOperands(NamedTuple):
    """The kernels know them by these names, and in this order."""

    routing_map: Tensor | None = None  # [T, E]
    indices: Tensor | None = None  # [T, K], which `count_slots` writes if there is a map
    by_token: Tensor | None = None  # the probabilities or their gradient, [T, K] or [T, E]
    by_row: Tensor | None = None  # the same, [R]
    slots: Tensor | None = None  # [T, K]
    source: Tensor | None = None  # [R]
    counts: Tensor | None = None  # [E]
    runs: Tensor | None = None  # [2, chunks, E + 1]: the size of each run, then its first row


class SortSizes(NamedTuple):
    experts: int
    top_k: int
    tokens: int
    chunk: int  # tokens
    most_rows: int

    @classmethod
    def of(cls, experts: int, tokens: int, top_k: int, most_rows: int | None = None) -> "SortSizes":
        if (slots := tokens * top_k) > MAX_ROWS:
            raise ValueError(f"There are {slots} slots; pass at most {MAX_ROWS} in one call.")
        chunk = max(-(-tokens // _MOST_CHUNKS), _LEAST_CHUNK)
        return cls(
            experts, top_k, tokens, chunk, slots if most_rows is None else min(slots, most_rows)
        )

    @property
    def chunks(self) -> int:
        return -(-self.tokens // self.chunk)


class Sorter:
    """Gives a backend the methods of `Mover`, in terms of two kinds of launch."""

    def sort(self, routing: Routing, probs: Tensor | None, num_experts: int) -> Sorted:
        given, shape, rows = routing.indices, routing.slots_shape, routing.num_rows
        if not rows:
            return TorchMover().sort(routing, probs, num_experts)
        sizes = SortSizes.of(num_experts, *shape, routing.most_rows)
        made = given.new_empty(*shape, dtype=torch.int64) if routing.top_k else None
        slots = given.new_empty(*shape, dtype=torch.int32)
        source, counts = slots.new_empty(rows), slots.new_empty(num_experts, dtype=torch.int64)
        by_row = None if probs is None else probs.new_empty(rows)
        operands = SortOperands(
            None if made is None else given.contiguous(),
            given.long().contiguous() if made is None else made,
            None if probs is None else probs.contiguous(),
            by_row,
            slots,
            source,
            counts,
            slots.new_empty(2, sizes.chunks, num_experts + 1),
        )
        self._launch_sort("count_slots", operands, sizes)
        self._launch_sort("place_slots", operands, sizes)
        return Sorted(RowMap(source, slots), counts, by_row, made)

    def unsort(
        self, values: Tensor, row_map: RowMap, indices: Tensor | None, num_experts: int
    ) -> Tensor:
        tokens, top_k = row_map.slots.shape
        by_token = values.new_empty(tokens, top_k if indices is None else num_experts)
        if by_token.numel():
            operands = SortOperands(None, indices, by_token, values.contiguous(), row_map.slots)
            self._launch_sort("unsort", operands, SortSizes.of(num_experts, tokens, top_k))
        return by_token

    def gather(self, tokens: Tensor, row_map: RowMap) -> Tensor:
        return self._move("gather", tokens, row_map.slots, len(row_map.source))

    def combine(self, rows: Tensor, row_map: RowMap) -> Tensor:
        return self._move("combine", rows, row_map.slots, len(row_map.slots))

    def _move(self, name: str, given: Tensor, slots: Tensor, length: int) -> Tensor:
        if not slots.numel():
            return given.new_zeros(length, given.shape[1])
        moved = given.new_empty(length, given.shape[1])
        self._launch_move(name, aligned(given), slots, moved)
        return moved

    def _launch_move(self, name: str, given: Tensor, slots: Tensor, moved: Tensor) -> None:
        raise NotImplementedError

    def _launch_sort(self, name: str, operands: SortOperands, sizes: SortSizes) -> None:
        raise NotImplementedError
