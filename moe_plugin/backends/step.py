"""The layer's one forward and one backward, as plain functions over any engine.

A routed call sorts its tokens into rows, and sums each token's rows afterwards. T tokens with K
slots each give R = T·K rows. A dropped slot's row is padding, so no size depends on the indices and
the host reads nothing.
"""

from typing import NamedTuple

from torch import Tensor

from moe_plugin.backends.engine import Destinations, Dgrads, Engine, Request, Saved
from moe_plugin.backends.rows import Gathered, Routing


class Batch(NamedTuple):
    """Rows `[R, H]` with `[R]` probabilities, or tokens `[T, H]` with `[T, K]` or `[T, E]`."""

    x: Tensor
    probs: Tensor
    assignment: Tensor | Routing  # each expert's count of rows, or each token's experts

    @property
    def num_rows(self) -> int:
        _, probs, assignment = self
        return assignment.num_rows if isinstance(assignment, Routing) else probs.numel()


def forward(engine: Engine, request: Request, batch: Batch) -> tuple[Tensor, Saved]:
    x, probs, assignment = batch
    if isinstance(assignment, Tensor):
        return engine.forward(request, x, probs, assignment)
    rows, probs, counts, indices = _sorted(engine, x, probs, assignment)
    if assignment.host_counts is not None and not engine.counts_on_device:
        counts = assignment.host_counts  # which spares the engine a wait for the device
    y, saved = engine.forward(request, rows, probs, counts)
    saved = saved._replace(row_map=rows.row_map, indices=indices)
    return engine.mover.combine(y, rows.row_map), saved


def backward(
    engine: Engine, request: Request, dy: Tensor, saved: Saved, into: Destinations | None
) -> Dgrads:
    """The wgrads run now or, if they have no destinations yet, are returned."""
    if (row_map := saved.row_map) is None:
        return engine.backward(request, dy, saved, into)
    dx, dp, wgrad, factors = engine.backward(request, Gathered(dy, row_map), saved, into)
    dx = None if dx is None else engine.mover.combine(dx, row_map)
    dp = engine.mover.unsort(dp, row_map, saved.indices, engine.problem.num_experts)
    return Dgrads(dx, dp, wgrad, factors)


def saved_again(engine: Engine, batch: Batch, h: Tensor) -> Saved:
    """What backward needs on a traceable engine, for a caller that has kept only h."""
    x, probs, assignment = batch
    if isinstance(assignment, Tensor):
        return Saved(assignment, probs, h, x)
    rows, probs, counts, indices = _sorted(engine, x, probs, assignment)
    return Saved(counts, probs, h, rows, rows.row_map, indices)


def _sorted(
    engine: Engine, tokens: Tensor, probs: Tensor, routing: Routing
) -> tuple[Gathered, Tensor, Tensor, Tensor | None]:
    row_map, counts, by_row, indices = engine.mover.sort(routing, probs, engine.problem.num_experts)
    assert by_row is not None
    return Gathered(tokens, row_map), by_row, counts, indices
