"""The kernel interface in blockwise FP8: 14 launches a step, or 10 with cached weights."""

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import BLOCK, QuantisedTensor, blocks_in
from moe_plugin.backends.gpu.slots import Writable, aligned, bias_slots, located, weight_slots
from moe_plugin.backends.interface import (
    ExpertTensors,
    Prepared,
    ProjectionDestinations,
    WeightUse,
    WgradOperands,
)
from moe_plugin.backends.preparation import for_kernels
from moe_plugin.backends.rows import Gathered, GroupedTensor, PlainRows
from moe_plugin.backends.triton import descriptors
from moe_plugin.backends.triton.bindings import Fp8Bindings
from moe_plugin.backends.triton.kernel import Gemm, pointers
from moe_plugin.backends.triton.launcher import DeviceGroups, Launcher

Blocks = Prepared[QuantisedTensor]


class TritonFp8Kernels(Launcher[Fp8Bindings]):
    bind = Fp8Bindings

    def prepare_rows(
        self, groups: DeviceGroups, rows: PlainRows, gradient: bool, wgrad: bool, rowwise: bool
    ) -> GroupedTensor:
        (matrix, source), width = located(rows), rows.shape[1]
        by_row = self._empty(groups, width, gradient) if rowwise else None
        by_column = self._empty(groups, width, gradient) if wgrad else None
        if groups.num_rows:
            self.dispatch.launch(
                self.bound.quantise_rows("quantise_dy" if gradient else "quantise_x", width),
                groups.max_row_tiles * blocks_in(width),
                (groups.row_tiles, matrix, source, *_operands(by_row), *_operands(by_column)),
            )
        original = matrix if isinstance(rows, Tensor) else Gathered(matrix, rows.row_map)
        return _grouped(groups, by_row, by_column, original)

    def prepare_weight(
        self, weight: ExpertTensors, use: WeightUse, into: QuantisedTensor | None = None
    ) -> QuantisedTensor:
        halves, transpose = self.bound.halves if use.is_fc1 else 1, use.is_dgrad
        slots = weight_slots(for_kernels(weight, self.problem, use))
        experts = self.problem.num_experts
        out, in_ = slots.base.shape[-2] // halves, slots.base.shape[-1]
        grid = (experts * halves * blocks_in(out), 1, blocks_in(in_))
        if transpose:
            grid = (experts * blocks_in(in_), halves, blocks_in(out))
        blocks = into or self._allocate(grid, torch.float8_e4m3fn, scales=1)
        kernel = self.bound.quantise_weights(halves, out, in_, transpose)
        args = (*pointers(slots), *_operands(blocks))
        self.dispatch.launch(kernel, blocks.scales.numel(), args)
        return blocks

    def fc1_forward(
        self, groups: DeviceGroups, x: GroupedTensor, probs: Tensor, fc1: Blocks
    ) -> tuple[Tensor, GroupedTensor]:
        width, halves = self.bound.width, self.bound.halves
        h = probs.new_empty(groups.num_rows, halves * width, dtype=self.problem.dtype)
        a = self._empty(groups, width, gradient=False)
        if groups.num_rows:
            self._launch_gemm(
                self.bound.fc1_forward,
                *(groups.row_tiles, *_operands(x.rowwise)),
                *_operands(fc1.weight),
                *(aligned(probs), *pointers(bias_slots(fc1.bias))),
                *(h, h[:, width:] if halves == 2 else None, *_operands(a)),
            )
        return h, _grouped(groups, a, None, None)

    def fc2_forward(
        self, groups: DeviceGroups, a: GroupedTensor, probs: Tensor, fc2: Blocks
    ) -> Tensor:
        return self._linear(self.bound.fc2_forward, groups, a, aligned(probs), fc2)

    def fc1_dgrad(self, groups: DeviceGroups, dh: GroupedTensor, fc1: Blocks) -> Tensor:
        return self._linear(self.bound.fc1_dgrad, groups, dh, None, fc1)

    def fc2_dgrad(
        self, groups: DeviceGroups, dy: GroupedTensor, h: Tensor, probs: Tensor, fc2: Blocks
    ) -> tuple[GroupedTensor, GroupedTensor, Tensor]:
        width, halves, tile = self.bound.width, self.bound.halves, self.tiles.fc2_dgrad
        dh = _grouped(
            groups,
            self._empty(groups, width, gradient=True, halves=halves),
            self._empty(groups, width, gradient=True, halves=halves),
            None if fc2.bias is None else torch.empty_like(h),  # a layer has both biases or neither
        )
        a = _grouped(groups, None, self._empty(groups, width, gradient=False), None)
        dp = torch.empty_like(probs)
        if groups.num_rows:
            dp_partials = h.new_empty(self.bound.partials, groups.num_rows, dtype=torch.float32)
            self._launch_gemm(
                self.bound.fc2_dgrad,
                *(groups.row_tiles, *_operands(dy.rowwise)),
                *_operands(fc2.weight),
                *(aligned(probs), aligned(h)),
                *(*_operands(dh.rowwise), *_operands(dh.columnwise), dh.original),
                *_operands(a.columnwise, BLOCK // tile.slices),
                *(dp_partials, groups.num_rows),
            )
            self._finish_dp(groups, dp_partials, dy.original, bias_slots(fc2.bias), dp)
        return dh, a, dp

    def wgrad(
        self, groups: DeviceGroups, operands: WgradOperands, into: ProjectionDestinations
    ) -> None:
        name, grad_output, inputs, bias_scale = operands
        left, right, either = grad_output.columnwise, inputs.columnwise, into.weight or into.bias
        assert either is not None
        halves, blocks = left.data.shape[1], right.data.shape[2]
        gemm = self.bound.wgrad(name, halves, len(either.tensors[0]) // halves, blocks, *into.adds)
        scale = None if bias_scale is None else aligned(bias_scale)
        original = (None, None) if into.bias is None else located(grad_output.original)
        with Writable(into) as (dw, db):
            self._launch_gemm(
                gemm,
                *(inputs.offsets, *_operands(left), *_operands(right)),
                *(*gemm.matrices(dw), groups.offsets, *original, scale, *pointers(db)),
            )

    def _linear(
        self, gemm: Gemm, groups: DeviceGroups, x: GroupedTensor, probs: Tensor | None, w: Blocks
    ) -> Tensor:
        out = groups.offsets.new_empty(groups.num_rows, self.bound.hidden, dtype=self.problem.dtype)
        if groups.num_rows:
            self._launch_gemm(
                gemm,
                *(groups.row_tiles, groups.offsets, *_operands(x.rowwise), *_operands(w.weight)),
                *(probs, *pointers(bias_slots(w.bias))),
                *(out, out, groups.num_rows),  # the second stays a pointer
            )
        return out

    def _empty(
        self, groups: DeviceGroups, width: int, gradient: bool, halves: int = 1
    ) -> QuantisedTensor:
        grid = (groups.max_row_tiles, halves, blocks_in(width))
        assert self.problem.fp8 is not None
        return self._allocate(grid, self.problem.fp8.dtype_of(gradient), scales=BLOCK)

    def _allocate(
        self, grid: tuple[int, int, int], dtype: torch.dtype, scales: int
    ) -> QuantisedTensor:
        return QuantisedTensor(
            torch.empty(*grid, BLOCK, BLOCK, dtype=dtype, device=self.problem.device),
            torch.empty(*grid, scales, dtype=torch.float32, device=self.problem.device),
        )


def _operands(
    blocks: QuantisedTensor | None, lines: int = BLOCK
) -> tuple[descriptors.Descriptor | None, Tensor | None]:
    """The descriptor and the scales of FP8 blocks, which move that many lines at a time."""
    if blocks is None:
        return None, None
    descriptor = descriptors.of_blocks(blocks.data.dtype, lines)(blocks.data)
    descriptor.shape = [blocks.data.numel() // BLOCK**2, BLOCK, BLOCK]
    return descriptor, blocks.scales


def _grouped(
    groups: DeviceGroups,
    rowwise: QuantisedTensor | None,
    columnwise: QuantisedTensor | None,
    original: PlainRows | None,
) -> GroupedTensor:
    assert groups.tile_offsets is not None
    return GroupedTensor(groups.tile_offsets, rowwise, columnwise, original)
