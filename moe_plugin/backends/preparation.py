"""Brings weights to the dtype and the order of rows that our kernels take.

Transformer Engine's fused MLP wants fc1 with gate and up in alternating blocks of rows. Our kernels
take all gate rows first, so they get a reordered copy of such a weight. A packed or transposed
weight is only described here, because its GEMM decodes a few experts of it at a time.
"""

import torch

from moe_plugin.backends.interface import ExpertTensors, Groups, Problem, WeightUse, stacked
from moe_plugin.backends.interleaving import gate_first
from moe_plugin.backends.rows import PlainRows
from moe_plugin.backends.storage import Packed, StoredWeight

PreparedWeight = ExpertTensors | StoredWeight


def in_dtype(tensors: ExpertTensors, dtype: torch.dtype) -> ExpertTensors:
    """The tensors themselves or, under autocast, a copy."""
    first = tensors[0] if isinstance(tensors, tuple) else tensors
    return tensors if first.dtype == dtype else stacked(tensors).to(dtype)


def for_kernels(tensors: ExpertTensors, problem: Problem, use: WeightUse) -> ExpertTensors:
    """A weight or a bias in the problem's dtype, with its gate rows first."""
    tensors = in_dtype(tensors, problem.dtype)
    if problem.interleave and use.is_fc1:
        return gate_first(stacked(tensors), problem.interleave, axis=1)
    return tensors


class Unquantised:
    """For `Kernels` whose GEMMs take rows and weights in the layer's dtype."""

    problem: Problem

    def prepare_rows(
        self, groups: Groups, rows: PlainRows, gradient: bool, wgrad: bool, rowwise: bool
    ) -> PlainRows:
        return rows

    def prepare_weight(
        self, weight: ExpertTensors, use: WeightUse, into: PreparedWeight | None = None
    ) -> PreparedWeight:
        if self.problem.storage is None:
            return for_kernels(weight, self.problem, use)
        layout = self.problem.layout(use.is_fc1)
        if isinstance(weight, Packed):
            return StoredWeight(weight.data.flatten(2), weight.scales, layout)
        return StoredWeight(stacked(weight), None, layout)
