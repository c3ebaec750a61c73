"""The kernel interface in terms of Triton launches: eight for a whole step, whatever E is."""

from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.gpu.limits import wgrad_of_no_rows
from moe_plugin.backends.gpu.slabs import BUFFER_BYTES, slabs
from moe_plugin.backends.gpu.slots import Slots, Writable, aligned, bias_slots, weight_slots
from moe_plugin.backends.interface import Destination, LowRankTerm, Projection
from moe_plugin.backends.preparation import Unquantised
from moe_plugin.backends.rows import Gathered
from moe_plugin.backends.storage import StoredWeight
from moe_plugin.backends.triton import decoding
from moe_plugin.backends.triton.bindings import RANK_MULTIPLE, PlainBindings
from moe_plugin.backends.triton.kernel import Gemm, pointers
from moe_plugin.backends.triton.launcher import DeviceGroups, Launcher, located


class TritonKernels(Launcher[PlainBindings], Unquantised):
    bind = PlainBindings
    rank_multiple = RANK_MULTIPLE
    buffer_bytes = BUFFER_BYTES

    def decode(self, weight: StoredWeight, counts: Tensor, experts: range, buffer: Tensor) -> None:
        decoding.decode(self.dispatch, weight, counts, experts, buffer)

    def fc1_forward(
        self,
        groups: DeviceGroups,
        x: Tensor | Gathered,
        probs: Tensor,
        fc1: Projection,
        term: LowRankTerm | None = None,
    ) -> tuple[Tensor, Tensor]:
        gemm, width, halves = self.bound.fc1_forward, self.bound.width, self.bound.halves
        x, source = located(x)
        h, a = x.new_empty(groups.num_rows, halves * width), x.new_empty(groups.num_rows, width)
        for slab, weights in slabs(self, groups, groups.num_rows, fc1):
            self._launch_gemm(
                gemm if source is None else gemm.gathering("x"),
                *(slab.row_tiles, x, source, aligned(probs)),
                *(*_right_operands(gemm, weights, term), *pointers(bias_slots(fc1))),
                *(h, h[:, width:] if halves == 2 else None, a),
            )
        return h, a

    def fc2_forward(
        self,
        groups: DeviceGroups,
        a: Tensor,
        probs: Tensor,
        fc2: Projection,
        term: LowRankTerm | None = None,
    ) -> Tensor:
        return self._linear(
            self.bound.fc2_forward, groups, a, aligned(probs), fc2, bias_slots(fc2), term
        )

    def fc1_dgrad(
        self, groups: DeviceGroups, dh: Tensor, fc1: Projection, term: LowRankTerm | None = None
    ) -> Tensor:
        return self._linear(self.bound.fc1_dgrad, groups, dh, None, fc1, None, term)

    def fc2_dgrad(
        self,
        groups: DeviceGroups,
        dy: Tensor | Gathered,
        h: Tensor,
        probs: Tensor,
        fc2: Projection,
        term: LowRankTerm | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        gemm, width, num_rows = self.bound.fc2_dgrad, self.bound.width, groups.num_rows
        dh, a = h.new_empty(num_rows, self.bound.halves * width), h.new_empty(num_rows, width)
        dp = probs.new_empty(num_rows)
        dp_partials = h.new_empty(self.bound.partials, num_rows, dtype=torch.float32)
        for slab, weights in slabs(self, groups, num_rows, fc2):
            self._launch_gemm(
                gemm if isinstance(dy, Tensor) else gemm.gathering("dy"),
                *(slab.row_tiles, *located(dy), aligned(probs)),
                *_right_operands(gemm, weights, term),
                *(aligned(h), dh, a, dp_partials, num_rows),
            )
        if num_rows:
            self._finish_dp(groups, dp_partials, dy, fc2, dp)
        return dh, a, dp

    def wgrad(
        self,
        groups: DeviceGroups,
        grad_output: Tensor | Gathered,
        inputs: Tensor | Gathered,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        name = "fc1_wgrad" if bias_scale is None else "fc2_wgrad"
        self._wgrad(name, groups, grad_output, inputs, bias_scale, weight, bias)

    def narrow(self, groups: DeviceGroups, rows: Tensor | Gathered, factor: Tensor) -> Tensor:
        gemm = self.bound.narrow(*factor.shape[1:])
        return self._linear(gemm, groups, rows, None, Projection(aligned(factor), None), None, None)

    def narrow_wgrad(self, groups: DeviceGroups, narrow: Tensor, wide: Tensor | Gathered) -> Tensor:
        shape = self.problem.num_experts, narrow.shape[1], wide.shape[1]
        sums = narrow.new_empty(shape, dtype=torch.float32)
        self._wgrad("narrow_wgrad", groups, narrow, wide, None, Destination(sums, False), None)
        return sums

    def _wgrad(
        self,
        name: str,
        groups: DeviceGroups,
        grad_output: Tensor | Gathered,
        inputs: Tensor | Gathered,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        if not groups.num_rows:
            wgrad_of_no_rows(weight, bias)
            return
        gemm = self.bound.wgrad(
            name,
            grad_output.shape[1],
            inputs.shape[1],
            weight is not None and weight.accumulate,
            bias is not None and bias.accumulate,
        )
        if isinstance(grad_output, Gathered) or isinstance(inputs, Gathered):
            gemm = gemm.gathering("inputs" if bias_scale is None else "grad_output")
        left, scale = located(grad_output), None if bias_scale is None else aligned(bias_scale)
        with Writable(weight, bias) as (dw, db):
            self._launch_gemm(
                gemm,
                *(groups.largest_first, groups.offsets, *left, *located(inputs)),
                *(*gemm.matrices(dw), left[0], scale, *pointers(db)),
            )

    def _linear(
        self,
        gemm: Gemm,
        groups: DeviceGroups,
        rows: Tensor | Gathered,
        probs: Tensor | None,
        projection: Projection,
        biases: Slots | None,
        term: LowRankTerm | None,
    ) -> Tensor:
        rows, source = located(rows)
        out = rows.new_empty(groups.num_rows, gemm.constants["N"])
        for slab, weights in slabs(self, groups, groups.num_rows, projection):
            self._launch_gemm(
                gemm if source is None else gemm.gathering("rows"),
                *(slab.row_tiles, groups.offsets, rows, source, probs),
                *(*_right_operands(gemm, weights, term), *pointers(biases)),
                *(out, out, groups.num_rows),  # the second stays a pointer
            )
        return out


def _right_operands(
    gemm: Gemm, projection: Projection, term: LowRankTerm | None
) -> tuple[Any, ...]:
    """The weights and their slots, then LoRA's rows, factors and slots."""
    weights = gemm.matrices(weight_slots(projection))
    if term is None:
        return *weights, None, None, None
    return *weights, term.rows, *gemm.matrices(weight_slots(Projection(aligned(term.factor), None)))
