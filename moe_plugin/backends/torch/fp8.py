"""The `torch` backend in blockwise FP8: quantised operands, multiplied in fp32 on any device.

It computes what FP8 tensor cores would, and is slower than the unquantised backend.
"""

from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import Blocks, GroupedTensor, format_of
from moe_plugin.backends.interface import Destination, Problem, Projection
from moe_plugin.backends.torch.blocks import (
    cut_into_blocks,
    dequantised,
    joined,
    quantised,
    tile_offsets,
)
from moe_plugin.backends.torch.kernels import HostGroups, TorchKernels
from moe_plugin.backends.torch.mover import TorchMover


class TorchFp8Kernels(TorchMover):
    counts_on_device = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.halves = problem.activation.halves
        self.plain = TorchKernels(problem)

    def group(self, counts: Tensor, num_rows: int) -> HostGroups:
        return self.plain.group(counts, num_rows)

    def operand(
        self,
        groups: HostGroups,
        rows: Tensor,
        gradient: bool,
        wgrad: bool,
        rowwise: bool = True,
        halves: int = 1,
    ) -> GroupedTensor:
        dtype = format_of(self.problem.fp8, gradient)
        blocks = cut_into_blocks(rows, groups.sizes, halves)
        return GroupedTensor(
            torch.tensor(tile_offsets(groups.sizes), dtype=torch.int32, device=rows.device),
            quantised(blocks, dtype) if rowwise else None,
            quantised(blocks.mT, dtype) if wgrad else None,
            rows,
        )

    def quantised_weights(self, projection: Projection, halves: int, *_: object) -> Blocks:
        """Square blocks serve both orientations."""
        weights = projection.weight
        stacked = weights if isinstance(weights, Tensor) else torch.stack(weights)
        blocks = cut_into_blocks(
            stacked.flatten(0, 1), self._half_sizes(len(weights[0]), halves), 1
        )
        return quantised(blocks, torch.float8_e4m3fn, square=True)

    def fc1_forward(
        self, groups: HostGroups, x: GroupedTensor, probs: Tensor, fc1: Projection
    ) -> tuple[Tensor, GroupedTensor]:
        rows = _rows(groups, x, self.problem.hidden_size)
        h = self.plain.preactivation(groups, rows, self._rounded(fc1, 1))
        h = h.to(self.problem.dtype)
        a = self.plain.weighted_activation(h.float(), probs)
        return h, self.operand(groups, a, gradient=False, wgrad=False)

    def fc2_forward(
        self, groups: HostGroups, a: GroupedTensor, probs: Tensor, fc2: Projection
    ) -> Tensor:
        rows = _rows(groups, a, self.problem.ffn_hidden_size)
        return self.plain.fc2_forward(groups, rows, probs, self._rounded(fc2, 2))

    def fc2_dgrad(
        self, groups: HostGroups, dy: GroupedTensor, h: Tensor, probs: Tensor, fc2: Projection
    ) -> tuple[GroupedTensor, GroupedTensor, Tensor]:
        rows, unbiased = _rows(groups, dy, self.problem.hidden_size), fc2._replace(bias=None)
        dh, a, dp = self.plain.fc2_dgrad(groups, rows, h, probs.float(), self._rounded(unbiased, 2))
        if fc2.bias is not None:
            assert dy.original is not None
            self.plain.add_bias_term(groups, dp, dy.original, fc2.bias)
        return (
            self.operand(groups, dh, gradient=True, wgrad=True, halves=self.halves),
            self.operand(groups, a, gradient=False, wgrad=True),
            dp.to(probs.dtype),
        )

    def fc1_dgrad(self, groups: HostGroups, dh: GroupedTensor, fc1: Projection) -> Tensor:
        rows = _rows(groups, dh, self.halves * self.problem.ffn_hidden_size)
        return self.plain.fc1_dgrad(groups, rows, self._rounded(fc1, 1))

    def wgrad(
        self,
        groups: HostGroups,
        grad_output: GroupedTensor,
        inputs: GroupedTensor,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        if weight is not None:
            out, in_ = weight.tensors[0].shape
            operands = _columns(groups, grad_output, out), _columns(groups, inputs, in_)
            self.plain.wgrad(groups, *operands, None, weight, None)
        if bias is not None:
            original = grad_output.original
            assert original is not None
            self.plain.wgrad(groups, original, original, bias_scale, None, bias)

    def _rounded(self, projection: Projection, number: int) -> Projection:
        """fc1 or fc2, with the values that its weight has in FP8."""
        (out, in_), halves = self.problem.weight_shapes()[number - 1], (self.halves, 1)[number - 1]
        blocks: Any = projection.weight
        if not isinstance(blocks, Blocks):
            blocks = self.quantised_weights(projection, halves)
        sizes = self._half_sizes(out, halves)
        rows = joined(dequantised(blocks), sizes, sum(sizes), in_)
        return projection._replace(weight=rows.view(-1, out, in_))

    def _half_sizes(self, out: int, halves: int) -> list[int]:
        return [out // halves] * (self.problem.num_experts * halves)


def _rows(groups: HostGroups, tensor: GroupedTensor, width: int) -> Tensor:
    assert tensor.rowwise is not None
    return joined(dequantised(tensor.rowwise), groups.sizes, groups.num_rows, width)


def _columns(groups: HostGroups, tensor: GroupedTensor, width: int) -> Tensor:
    assert tensor.columnwise is not None
    return joined(dequantised(tensor.columnwise).mT, groups.sizes, groups.num_rows, width)
