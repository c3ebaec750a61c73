"""The layer's one forward and one backward, as plain functions over any engine.

A routed call sorts its tokens into rows, and sums each token's rows afterwards. T tokens with K
slots each give R = T·K rows. A dropped slot's row is padding, so no size depends on the indices and
the host reads nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.engine import Destinations, Dgrads, Engine, Request, Saved
from moe_plugin.backends.rows import Gathered, RowMap


class Routing(NamedTuple):
    """The experts of tokens that are not sorted."""

    indices: Tensor  # [T, K], with -1 for a dropped slot
    most_rows: int | None = None  # a bound on the slots that are not dropped


class Batch(NamedTuple):
    """Rows `[R, H]` with `[R]` probabilities, or tokens `[T, H]` with `[T, K]`."""

    x: Tensor
    probs: Tensor
    assignment: Tensor | Routing  # each expert's count of rows, or each token's experts


def forward(engine: Engine, request: Request, batch: Batch) -> tuple[Tensor, Saved]:
    x, probs, counts, row_map = _sorted(engine, batch)
    y, saved = engine.forward(request, x, probs, counts)
    if row_map is None:
        return y, saved
    return engine.mover.combine(y, row_map), saved._replace(row_map=row_map)


def backward(
    engine: Engine, request: Request, dy: Tensor, saved: Saved, into: Destinations | None
) -> Dgrads:
    """The wgrads run now or, if they have no destinations yet, are returned."""
    if (row_map := saved.row_map) is None:
        return engine.backward(request, dy, saved, into)
    dx, dp, wgrad = engine.backward(request, Gathered(dy, row_map), saved, into)
    dx = None if dx is None else engine.mover.combine(dx, row_map)
    return Dgrads(dx, dp[row_map.slots], wgrad)  # Slot -1 reads the last row, which is padding.


def saved_again(engine: Engine, batch: Batch, h: Tensor) -> Saved:
    """What backward needs on a traceable engine, for a caller that has kept only h."""
    x, probs, counts, row_map = _sorted(engine, batch)
    return Saved(counts, probs, h, x, row_map)


def _sorted(
    engine: Engine, batch: Batch
) -> tuple[Tensor | Gathered, Tensor, Tensor, RowMap | None]:
    x, probs, assignment = batch
    if isinstance(assignment, Tensor):
        return x, probs, assignment, None
    row_map, counts, order = sort_by_expert(assignment, engine.problem.num_experts)
    return Gathered(x, row_map), probs.view(-1)[order], counts, row_map


def sort_by_expert(routing: Routing, num_experts: int) -> tuple[RowMap, Tensor, Tensor]:
    """Return the map, the counts, and each row's place among the flattened slots.

    The sort is stable. An index out of range raises a device-side assertion.
    """
    indices, most_rows = routing
    # The key is E for an index out of range and E + 1 for -1, so that both follow the live slots.
    key_dtype = torch.int16 if num_experts < 2**15 - 2 else torch.int32  # fewer passes to sort
    keys = indices.clamp(-2, num_experts).remainder_(num_experts + 2).to(key_dtype)
    sorted_keys, order = keys.view(-1).sort(stable=True)
    bounds = torch.arange(num_experts + 2, dtype=key_dtype, device=indices.device)
    counts = torch.searchsorted(sorted_keys, bounds).diff()
    torch._assert_async(counts[-1] == 0, "indices must be -1 or one of this layer's experts")

    rows = torch.arange(len(order), dtype=torch.int32, device=indices.device)
    slots = torch.empty_like(rows).scatter_(0, order, rows).view(indices.shape)
    if most_rows is not None:  # One padding row stays, for the dropped slots to read.
        order = order[: most_rows + 1]
    source = order.div(max(indices.shape[1], 1), rounding_mode="floor").int()
    return RowMap(source, slots.masked_fill_(keys >= num_experts, -1)), counts[:-1], order
