"""The `torch` backend in blockwise FP8: quantised operands, multiplied in fp32 on any device.

It computes what FP8 tensor cores would, and is slower than the unquantised backend.
"""

from typing import Self

import torch
from torch import Tensor

from moe_plugin.backends.engine import sorted_copy
from moe_plugin.backends.fp8 import QuantisedTensor
from moe_plugin.backends.interface import (
    ExpertTensors,
    Prepared,
    Problem,
    ProjectionDestinations,
    WeightUse,
    WgradOperands,
    stacked,
)
from moe_plugin.backends.preparation import for_kernels
from moe_plugin.backends.rows import GroupedTensor, PlainRows
from moe_plugin.backends.torch.blocks import (
    cut_into_blocks,
    dequantised,
    joined,
    quantised,
    tile_offsets,
)
from moe_plugin.backends.torch.kernels import HostGroups, TorchKernels
from moe_plugin.backends.torch.mover import TorchMover

Blocks = Prepared[QuantisedTensor]


class TorchFp8Kernels(TorchMover):
    counts_on_device = False
    transposes_wgrad = False
    tiles = None

    def __init__(self, problem: Problem) -> None:
        assert problem.fp8 is not None
        self.problem, self.recipe = problem, problem.fp8
        self.halves = problem.activation.halves
        self.plain = TorchKernels(problem)

    def resized(self, problem: Problem, num_sms: int) -> Self:
        return type(self)(problem)

    def group(self, counts: Tensor, num_rows: int) -> HostGroups:
        return self.plain.group(counts, num_rows)

    def prepare_rows(
        self,
        groups: HostGroups,
        rows: PlainRows,
        gradient: bool,
        wgrad: bool,
        rowwise: bool = True,
        halves: int = 1,
    ) -> GroupedTensor:
        rows, dtype = sorted_copy(self, rows), self.recipe.dtype_of(gradient)
        blocks = cut_into_blocks(rows, groups.sizes, halves)
        return GroupedTensor(
            torch.tensor(tile_offsets(groups.sizes), dtype=torch.int32, device=rows.device),
            quantised(blocks, dtype) if rowwise else None,
            quantised(blocks.mT, dtype) if wgrad else None,
            rows,
        )

    def prepare_weight(
        self, weight: ExpertTensors, use: WeightUse, into: QuantisedTensor | None = None
    ) -> QuantisedTensor:
        """Square blocks serve both orientations."""
        rows = stacked(for_kernels(weight, self.problem, use)).flatten(0, 1)
        blocks = cut_into_blocks(rows, self._row_groups(use.is_fc1), 1)
        return quantised(blocks, torch.float8_e4m3fn, square=True)

    def fc1_forward(
        self, groups: HostGroups, x: GroupedTensor, probs: Tensor, fc1: Blocks
    ) -> tuple[Tensor, GroupedTensor]:
        rows = _rows(groups, x, self.problem.hidden_size)
        h = self.plain.preactivation(groups, rows, self._dequantised(fc1, is_fc1=True))
        h = h.to(self.problem.dtype)
        a = self.plain.weighted_activation(h.float(), probs)
        return h, self.prepare_rows(groups, a, gradient=False, wgrad=False)

    def fc2_forward(
        self, groups: HostGroups, a: GroupedTensor, probs: Tensor, fc2: Blocks
    ) -> Tensor:
        rows = _rows(groups, a, self.problem.ffn_hidden_size)
        return self.plain.fc2_forward(groups, rows, probs, self._dequantised(fc2, is_fc1=False))

    def fc2_dgrad(
        self, groups: HostGroups, dy: GroupedTensor, h: Tensor, probs: Tensor, fc2: Blocks
    ) -> tuple[GroupedTensor, GroupedTensor, Tensor]:
        rows, unbiased = _rows(groups, dy, self.problem.hidden_size), fc2._replace(bias=None)
        dh, a, dp = self.plain.fc2_dgrad(
            groups, rows, h, probs.float(), self._dequantised(unbiased, is_fc1=False)
        )
        if fc2.bias is not None:
            assert isinstance(dy.original, Tensor)
            self.plain.add_bias_term(groups, dp, dy.original, fc2.bias)
        return (
            self.prepare_rows(groups, dh, gradient=True, wgrad=True, halves=self.halves),
            self.prepare_rows(groups, a, gradient=False, wgrad=True),
            dp.to(probs.dtype),
        )

    def fc1_dgrad(self, groups: HostGroups, dh: GroupedTensor, fc1: Blocks) -> Tensor:
        rows = _rows(groups, dh, self.halves * self.problem.ffn_hidden_size)
        return self.plain.fc1_dgrad(groups, rows, self._dequantised(fc1, is_fc1=True))

    def wgrad(
        self, groups: HostGroups, operands: WgradOperands, into: ProjectionDestinations
    ) -> None:
        name, grad_output, inputs, _ = operands
        if into.weight is not None:
            out, in_ = into.weight.tensors[0].shape
            left, right = _columns(groups, grad_output, out), _columns(groups, inputs, in_)
            self.plain.wgrad(groups, WgradOperands(name, left, right), into._replace(bias=None))
        if into.bias is not None:
            unquantised = operands._replace(grad_output=grad_output.original)
            self.plain.wgrad(groups, unquantised, into._replace(weight=None))

    def _dequantised(self, projection: Blocks, is_fc1: bool) -> Prepared:
        out, in_ = self.problem.weight_shapes()[not is_fc1]
        sizes = self._row_groups(is_fc1)
        rows = joined(dequantised(projection.weight), sizes, sum(sizes), in_)
        return Prepared(rows.view(-1, out, in_), projection.bias)

    def _row_groups(self, is_fc1: bool) -> list[int]:
        """Each expert's gate, up or down projection starts a new block."""
        if is_fc1:
            return [self.problem.ffn_hidden_size] * (self.problem.num_experts * self.halves)
        return [self.problem.hidden_size] * self.problem.num_experts


def _rows(groups: HostGroups, tensor: GroupedTensor, width: int) -> Tensor:
    assert tensor.rowwise is not None
    return joined(dequantised(tensor.rowwise), groups.sizes, groups.num_rows, width)


def _columns(groups: HostGroups, tensor: GroupedTensor, width: int) -> Tensor:
    assert tensor.columnwise is not None
    return joined(dequantised(tensor.columnwise).mT, groups.sizes, groups.num_rows, width)
