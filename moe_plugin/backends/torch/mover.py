"""Moves rows with PyTorch's own operations, for any engine with no kernels for that."""

import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.rows import RowMap


class TorchMover:
    fuses_gather = False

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
