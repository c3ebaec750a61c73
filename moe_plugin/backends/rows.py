"""The forms that an activation's rows take: a plain tensor, a map into the tokens, or FP8."""

from typing import NamedTuple

from torch import Tensor

from moe_plugin.backends.fp8 import QuantisedTensor


class Routing(NamedTuple):
    """The experts of tokens that are not sorted, as a list for each token or as a map.

    A list is `[T, K]`, with -1 for a dropped slot. A map is `[T, E]` booleans, like Megatron's
    `routing_map`, and comes with `top_k`. The probabilities have the same shape.
    """

    indices: Tensor
    most_rows: int | None = None  # a bound on the slots that are not dropped
    top_k: int | None = None  # K, for a map
    host_counts: Tensor | None = None  # each expert's slots, if the host knows them already

    @property
    def slots_shape(self) -> tuple[int, int]:
        return self.indices.shape[0], self.top_k or self.indices.shape[1]

    @property
    def num_rows(self) -> int:
        """Under `most_rows`, one padding row stays for the dropped slots to read."""
        tokens, top_k = self.slots_shape
        return tokens * top_k if self.most_rows is None else min(tokens * top_k, self.most_rows + 1)


class RowMap(NamedTuple):
    """Which row each of a token's slots has. Both are int32."""

    source: Tensor  # [R]: a row's token. A padding row has one too.
    slots: Tensor  # [T, K]: a slot's row, or -1


class Sorted(NamedTuple):
    """The slots in the order of their experts. The dropped ones come last, as padding rows."""

    row_map: RowMap
    counts: Tensor  # [E], int64
    probs: Tensor | None  # [R], with zeros in the padding rows
    indices: Tensor | None  # [T, K]: the list that was made from a map


class Gathered(NamedTuple):
    """Rows that still lie among the tokens."""

    tokens: Tensor
    row_map: RowMap

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_map.source), self.tokens.shape[1]

    def new_empty(self, *shape: int) -> Tensor:
        return self.tokens.new_empty(*shape)

    @property
    def outnumber_tokens(self) -> bool:
        """If not, as with one slot a token, a sorted copy costs no more to keep than the tokens."""
        return len(self.row_map.source) > len(self.tokens)


class GroupedTensor(NamedTuple):
    """Rows sorted by expert, quantised for the GEMMs that read them.

    Tiles beyond the last expert's are unspecified.
    """

    offsets: Tensor  # Expert e has the row tiles from offsets[e] to offsets[e + 1].
    rowwise: QuantisedTensor | None  # for a forward or a dgrad: 128 columns of a row share a scale
    columnwise: QuantisedTensor | None  # for a wgrad: each block transposed, and quantised anew
    original: Tensor | Gathered | None  # for the bias's gradients, which are not quantised


PlainRows = Tensor | Gathered
Rows = PlainRows | GroupedTensor


def clamped_counts(counts: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """The counts without the rows that do not fit, and their sum. The host reads nothing."""
    ends = counts.cumsum(0).clamp_(max=num_rows)
    return ends.diff(prepend=ends.new_zeros(1)), ends[-1]


def for_wgrad(rows: Rows, bias: bool) -> Rows:
    """Only what a wgrad reads of the rows, so that the rest can be freed."""
    if type(rows) is not GroupedTensor:
        return rows
    return rows._replace(rowwise=None, original=rows.original if bias else None)


def detached(rows: Rows) -> Rows:
    """So that a wgrad which waits does not keep the autograd graph behind its rows."""
    if isinstance(rows, Tensor):
        return rows.detach() if rows.requires_grad else rows
    return Gathered(rows.tokens.detach(), rows.row_map) if type(rows) is Gathered else rows


def buffers_of(rows: Rows | None) -> list[Tensor]:
    if rows is None or isinstance(rows, Tensor):
        return [] if rows is None else [rows]
    if isinstance(rows, Gathered):
        return [rows.tokens, *rows.row_map]
    quantised = (*(rows.rowwise or ()), *(rows.columnwise or ()))
    return [rows.offsets, *quantised, *buffers_of(rows.original)]
