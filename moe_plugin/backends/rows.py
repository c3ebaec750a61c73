"""The forms that an activation's rows take: a plain tensor, a map into the tokens, or FP8."""

from typing import NamedTuple

from torch import Tensor

from moe_plugin.backends.fp8 import QuantisedTensor


class RowMap(NamedTuple):
    """Which row each of a token's slots has. Both are int32."""

    source: Tensor  # [R]: a row's token. A padding row has one too.
    slots: Tensor  # [T, K]: a slot's row, or -1


class Gathered(NamedTuple):
    """Rows that still lie among the tokens."""

    tokens: Tensor
    row_map: RowMap

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_map.source), self.tokens.shape[1]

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


Rows = Tensor | Gathered | GroupedTensor


def tokens_and_source(rows: Tensor | Gathered) -> tuple[Tensor, Tensor | None]:
    """What a GEMM reads, and through which map if any."""
    return (rows, None) if isinstance(rows, Tensor) else (rows.tokens, rows.row_map.source)


def for_wgrad(rows: Rows, bias: bool) -> Rows:
    """Only what a wgrad reads of the rows, so that the rest and their autograd graph can go."""
    if isinstance(rows, Tensor):
        return rows.detach() if rows.requires_grad else rows
    if isinstance(rows, Gathered):
        return Gathered(rows.tokens.detach(), rows.row_map)
    return rows._replace(rowwise=None, original=rows.original if bias else None)


def buffers_of(rows: Rows | None) -> list[Tensor]:
    if rows is None or isinstance(rows, Tensor):
        return [] if rows is None else [rows]
    if isinstance(rows, Gathered):
        return [rows.tokens, *rows.row_map]
    quantised = (*(rows.rowwise or ()), *(rows.columnwise or ()))
    return [rows.offsets, *quantised, *buffers_of(rows.original)]
