"""Fits the layer's rows to what TE takes, and TE's results to what the layer returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.engine import check_counts
from moe_plugin.backends.gpu.limits import device_counts
from moe_plugin.backends.gpu.slots import aligned
from moe_plugin.backends.rows import clamped_counts

_BAD_COUNTS = "tokens_per_expert must not be negative, or sum to more than the rows of x"


class FittedRows(NamedTuple):
    """TE refuses surplus rows, or leaves them unwritten. They are cut off, or else masked.

    Its quantisers also want aligned counts, so in FP8 each expert's rows are padded with zeros.
    """

    counts: Tensor  # a private copy
    splits: Tensor  # the counts that TE gets
    total: int
    given: int  # to TE
    is_padding: Tensor | None = None
    places: Tensor | None = None  # of the live rows among the padded ones

    @classmethod
    def of(
        cls, counts: Tensor, total: int, device: torch.device, on_device: bool, alignment: int
    ) -> "FittedRows":
        """Counts that stay on the device must have the alignment already."""
        unseen = on_device and counts.device == device
        counts = counts.to(device if unseen else "cpu", torch.int64, copy=not unseen)
        if unseen:
            # Clamped as well, so that TE stays within its buffers until the assertion is noticed.
            clamped, live_rows = clamped_counts(counts.clamp(0, total), total)
            torch._assert_async((clamped == counts).all(), _BAD_COUNTS)
            is_padding = torch.arange(total, device=device) >= live_rows
            return cls(clamped, clamped, total, total + -total % alignment, is_padding)
        check_counts(sizes := counts.tolist(), total)
        live = sum(sizes)
        if alignment > 1 and not on_device:
            padding = -counts % alignment
            shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
            places = (torch.arange(live, device="cpu") + shifts).to(device, non_blocking=True)
            return cls(counts, counts + padding, total, live + int(padding.sum()), places=places)
        counts = device_counts(counts, total, device) if on_device else counts
        return cls(counts, counts, total, live)

    def cut(self, rows: Tensor) -> Tensor:
        rows = rows.detach()
        if self.places is None:
            return aligned(_padded(rows[: self.given], self.given))
        live, padded = rows[: len(self.places)], rows.new_zeros(self.given, *rows.shape[1:])
        # TE's quantisers saturate, which would hide an Inf, so adding 0 * Inf makes it a NaN.
        return padded.index_copy_(0, self.places, (live * 0).add_(live))

    def completed(self, rows: Tensor) -> Tensor:
        if self.is_padding is not None:
            is_padding = self.is_padding if rows.dim() == 1 else self.is_padding[:, None]
            return rows[: self.total].masked_fill_(is_padding, 0)
        live = rows if self.places is None else rows.index_select(0, self.places)
        return _padded(live, self.total)


def _padded(rows: Tensor, length: int) -> Tensor:
    missing = length - len(rows)
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows
