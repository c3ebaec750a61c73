"""The kernel interface in terms of Triton launches: eight for a whole step, whatever E is."""

import torch
from torch import Tensor

from moe_plugin.backends.gpu.limits import wgrad_of_no_rows
from moe_plugin.backends.gpu.slabs import BUFFER_BYTES, slabs
from moe_plugin.backends.gpu.slots import Writable, aligned, bias_slots, located, weight_slots
from moe_plugin.backends.interface import (
    ExpertTensors,
    LowRankTerm,
    Prepared,
    ProjectionDestinations,
    WgradOperands,
)
from moe_plugin.backends.preparation import Unquantised
from moe_plugin.backends.rows import Gathered, PlainRows
from moe_plugin.backends.storage import StoredWeight
from moe_plugin.backends.triton import decoding
from moe_plugin.backends.triton.bindings import RANK_MULTIPLE, PlainBindings
from moe_plugin.backends.triton.kernel import Gemm, pointers
from moe_plugin.backends.triton.launcher import DeviceGroups, Launcher


class TritonKernels(Launcher[PlainBindings], Unquantised):
    bind = PlainBindings
    rank_multiple = RANK_MULTIPLE
    buffer_bytes = BUFFER_BYTES

    def decode(self, weight: StoredWeight, counts: Tensor, experts: range, buffer: Tensor) -> None:
        decoding.decode(self.dispatch, weight, counts, experts, buffer)

    def fc1_forward(
        self, groups: DeviceGroups, x: PlainRows, probs: Tensor, fc1: Prepared
    ) -> tuple[Tensor, Tensor]:
        gemm, width, halves = self.bound.fc1_forward, self.bound.width, self.bound.halves
        x, source = located(x)
        h, a = x.new_empty(groups.num_rows, halves * width), x.new_empty(groups.num_rows, width)
        for slab, weights in slabs(self, groups, groups.num_rows, fc1.weight):
            self._launch_gemm(
                gemm if source is None else gemm.gathering("x"),
                *(slab.row_tiles, x, source, aligned(probs)),
                *(*_right_operands(gemm, weights, fc1.term), *pointers(bias_slots(fc1.bias))),
                *(h, h[:, width:] if halves == 2 else None, a),
            )
        return h, a

    def fc2_forward(self, groups: DeviceGroups, a: Tensor, probs: Tensor, fc2: Prepared) -> Tensor:
        return self._linear(self.bound.fc2_forward, groups, a, aligned(probs), fc2)

    def fc1_dgrad(self, groups: DeviceGroups, dh: Tensor, fc1: Prepared) -> Tensor:
        return self._linear(self.bound.fc1_dgrad, groups, dh, None, fc1)

    def narrow(self, groups: DeviceGroups, rows: PlainRows, factor: Tensor) -> Tensor:
        gemm = self.bound.narrow(*factor.shape[1:])
        return self._linear(gemm, groups, rows, None, Prepared(aligned(factor)))

    def fc2_dgrad(
        self, groups: DeviceGroups, dy: PlainRows, h: Tensor, probs: Tensor, fc2: Prepared
    ) -> tuple[Tensor, Tensor, Tensor]:
        gemm, width, num_rows = self.bound.fc2_dgrad, self.bound.width, groups.num_rows
        dh, a = h.new_empty(num_rows, self.bound.halves * width), h.new_empty(num_rows, width)
        dp = probs.new_empty(num_rows)
        dp_partials = h.new_empty(self.bound.partials, num_rows, dtype=torch.float32)
        for slab, weights in slabs(self, groups, num_rows, fc2.weight):
            self._launch_gemm(
                gemm.gathering("dy") if type(dy) is Gathered else gemm,
                *(slab.row_tiles, *located(dy), aligned(probs)),
                *_right_operands(gemm, weights, fc2.term),
                *(aligned(h), dh, a, dp_partials, num_rows),
            )
        if num_rows:
            self._finish_dp(groups, dp_partials, dy, bias_slots(fc2.bias), dp)
        return dh, a, dp

    def wgrad(
        self, groups: DeviceGroups, operands: WgradOperands, into: ProjectionDestinations
    ) -> None:
        name, grad_output, inputs, bias_scale = operands
        if not groups.num_rows:
            wgrad_of_no_rows(*into)
            return
        gemm = self.bound.wgrad(name, grad_output.shape[1], inputs.shape[1], *into.adds)
        if type(grad_output) is Gathered or type(inputs) is Gathered:
            gemm = gemm.gathering("inputs" if bias_scale is None else "grad_output")
        left, scale = located(grad_output), None if bias_scale is None else aligned(bias_scale)
        with Writable(into) as (dw, db):
            self._launch_gemm(
                gemm,
                *(groups.offsets, *left, *located(inputs)),
                *(*gemm.matrices(dw), left[0], scale, *pointers(db)),
            )

    def _linear(
        self, gemm: Gemm, groups: DeviceGroups, x: PlainRows, probs: Tensor | None, right: Prepared
    ) -> Tensor:
        x, source = located(x)
        out = x.new_empty(groups.num_rows, gemm.constants["N"])
        for slab, weights in slabs(self, groups, groups.num_rows, right.weight):
            self._launch_gemm(
                gemm if source is None else gemm.gathering("rows"),
                *(slab.row_tiles, groups.offsets, x, source, probs),
                *(*_right_operands(gemm, weights, right.term), *pointers(bias_slots(right.bias))),
                *(out, out, groups.num_rows),  # the second stays a pointer
            )
        return out


def _right_operands(gemm: Gemm, weights: ExpertTensors, term: LowRankTerm | None) -> tuple:
    """The weights and their slots, then LoRA's rows, factors and slots."""
    matrices = gemm.matrices(weight_slots(weights))
    if term is None:
        return *matrices, None, None, None
    return *matrices, term.rows, *gemm.matrices(weight_slots(aligned(term.factor)))
