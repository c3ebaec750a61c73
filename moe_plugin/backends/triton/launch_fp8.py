"""The kernel interface in blockwise FP8: 14 launches a step, or 10 with cached weights."""

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import BLOCK, QuantisedTensor, blocks_in
from moe_plugin.backends.gpu.slots import Writable, aligned, bias_slots, weight_slots
from moe_plugin.backends.interface import (
    Destination,
    ExpertTensors,
    LowRankTerm,
    Projection,
    WeightUse,
)
from moe_plugin.backends.preparation import for_kernels
from moe_plugin.backends.rows import Gathered, GroupedTensor
from moe_plugin.backends.triton import descriptors
from moe_plugin.backends.triton.bindings import Fp8Bindings
from moe_plugin.backends.triton.kernel import pointers
from moe_plugin.backends.triton.launcher import DeviceGroups, Launcher, located


class TritonFp8Kernels(Launcher[Fp8Bindings]):
    bind = Fp8Bindings

    def prepare_rows(
        self,
        groups: DeviceGroups,
        rows: Tensor | Gathered,
        gradient: bool,
        wgrad: bool,
        rowwise: bool = True,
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
        projection: Projection = Projection(for_kernels(weight, self.problem, use), None)
        slots, experts = weight_slots(projection), self.problem.num_experts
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
        self,
        groups: DeviceGroups,
        x: GroupedTensor,
        probs: Tensor,
        fc1: Projection[QuantisedTensor],
        term: LowRankTerm | None = None,
    ) -> tuple[Tensor, GroupedTensor]:
        width, halves = self.bound.width, self.bound.halves
        h = probs.new_empty(groups.num_rows, halves * width, dtype=self.problem.dtype)
        a = self._empty(groups, width, gradient=False)
        if groups.num_rows:
            self._launch_gemm(
                self.bound.fc1_forward,
                *(groups.row_tiles, *_operands(x.rowwise)),
                *_operands(fc1.weight),
                *(aligned(probs), *pointers(bias_slots(fc1))),
                *(h, h[:, width:] if halves == 2 else None, *_operands(a)),
            )
        return h, _grouped(groups, a, None, None)

    def fc2_forward(
        self,
        groups: DeviceGroups,
        a: GroupedTensor,
        probs: Tensor,
        fc2: Projection[QuantisedTensor],
        term: LowRankTerm | None = None,
    ) -> Tensor:
        return self._linear(groups, a, aligned(probs), fc2, forward=True)

    def fc1_dgrad(
        self,
        groups: DeviceGroups,
        dh: GroupedTensor,
        fc1: Projection[QuantisedTensor],
        term: LowRankTerm | None = None,
    ) -> Tensor:
        return self._linear(groups, dh, None, Projection(fc1.weight, None), forward=False)

    def fc2_dgrad(
        self,
        groups: DeviceGroups,
        dy: GroupedTensor,
        h: Tensor,
        probs: Tensor,
        fc2: Projection[QuantisedTensor],
        term: LowRankTerm | None = None,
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
            self._finish_dp(groups, dp_partials, dy.original, fc2, dp)
        return dh, a, dp

    def wgrad(
        self,
        groups: DeviceGroups,
        grad_output: GroupedTensor,
        inputs: GroupedTensor,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        left, right, either = grad_output.columnwise, inputs.columnwise, weight or bias
        assert left is not None and right is not None and either is not None  # noqa: PT018
        halves = left.data.shape[1]
        gemm = self.bound.wgrad(
            "fc1_wgrad" if bias_scale is None else "fc2_wgrad",
            *(halves, len(either.tensors[0]) // halves, right.data.shape[2]),
            weight is not None and weight.accumulate,
            bias is not None and bias.accumulate,
        )
        scale = None if bias_scale is None else aligned(bias_scale)
        unquantised = None if bias is None else grad_output.original
        original = (None, None) if unquantised is None else located(unquantised)
        with Writable(weight, bias) as (dw, db):
            self._launch_gemm(
                gemm,
                *(groups.largest_first, inputs.offsets, *_operands(left), *_operands(right)),
                *(*gemm.matrices(dw), groups.offsets, *original, scale, *pointers(db)),
            )

    def _linear(
        self,
        groups: DeviceGroups,
        rows: GroupedTensor,
        probs: Tensor | None,
        projection: Projection[QuantisedTensor],
        forward: bool,
    ) -> Tensor:
        out = groups.offsets.new_empty(groups.num_rows, self.bound.hidden, dtype=self.problem.dtype)
        if groups.num_rows:
            self._launch_gemm(
                self.bound.fc2_forward if forward else self.bound.fc1_dgrad,
                *(groups.row_tiles, groups.offsets, *_operands(rows.rowwise)),
                *_operands(projection.weight),
                *(probs, *pointers(bias_slots(projection))),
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
    original: Tensor | Gathered | None,
) -> GroupedTensor:
    assert groups.tile_offsets is not None
    return GroupedTensor(groups.tile_offsets, rowwise, columnwise, original)
