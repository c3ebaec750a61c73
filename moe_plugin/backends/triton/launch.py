"""The kernel interface in terms of Triton launches: eight for a whole step, whatever E is."""

import torch
from torch import Tensor

from moe_plugin.backends.gpu.limits import wgrad_of_no_rows
from moe_plugin.backends.gpu.slots import Slots, Writable, aligned, bias_slots, weight_slots
from moe_plugin.backends.interface import Destination, LowRankTerm, Projection
from moe_plugin.backends.preparation import Unquantised
from moe_plugin.backends.rows import Gathered
from moe_plugin.backends.triton.bindings import PlainBindings
from moe_plugin.backends.triton.kernel import Gemm, pointers
from moe_plugin.backends.triton.launcher import DeviceGroups, Launcher, located


class TritonKernels(Launcher[PlainBindings], Unquantised):
    bind = PlainBindings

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
        if groups.num_rows:
            self._launch_gemm(
                gemm if source is None else gemm.gathering("x"),
                *(groups.row_tiles, x, source, aligned(probs)),
                *(*gemm.matrices(weight_slots(fc1)), *pointers(bias_slots(fc1))),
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
        return self._linear(self.bound.fc2_forward, groups, a, aligned(probs), fc2, bias_slots(fc2))

    def fc1_dgrad(
        self, groups: DeviceGroups, dh: Tensor, fc1: Projection, term: LowRankTerm | None = None
    ) -> Tensor:
        return self._linear(self.bound.fc1_dgrad, groups, dh, None, fc1, None)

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
        if num_rows:
            dp_partials = h.new_empty(self.bound.partials, num_rows, dtype=torch.float32)
            self._launch_gemm(
                gemm if isinstance(dy, Tensor) else gemm.gathering("dy"),
                *(
                    groups.row_tiles,
                    *located(dy),
                    aligned(probs),
                    *gemm.matrices(weight_slots(fc2)),
                ),
                *(aligned(h), dh, a, dp_partials, num_rows),
            )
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
        if not groups.num_rows:
            wgrad_of_no_rows(weight, bias)
            return
        gemm = self.bound.wgrad(
            "fc1_wgrad" if bias_scale is None else "fc2_wgrad",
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
        rows: Tensor,
        probs: Tensor | None,
        projection: Projection,
        biases: Slots | None,
    ) -> Tensor:
        out = rows.new_empty(groups.num_rows, self.bound.hidden)
        if groups.num_rows:
            self._launch_gemm(
                gemm,
                *(groups.row_tiles, groups.offsets, rows, probs),
                *(*gemm.matrices(weight_slots(projection)), *pointers(biases)),
                *(out, out, groups.num_rows),  # the second stays a pointer
            )
        return out
