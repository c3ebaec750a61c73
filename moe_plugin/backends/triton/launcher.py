"""What the 16-bit and the FP8 kernels share on the host: the plan, dp, and the launch itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from moe_plugin.backends.gpu.limits import device_counts, forced_fused_gather
from moe_plugin.backends.gpu.slots import Slots, located
from moe_plugin.backends.gpu.sorting import Sorter, SortOperands, SortSizes
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.rows import PlainRows
from moe_plugin.backends.triton.bindings import Bindings
from moe_plugin.backends.triton.dispatch import Dispatch
from moe_plugin.backends.triton.kernel import Gemm, pointers
from moe_plugin.backends.triton.tiles import Tiles

B = TypeVar("B", bound=Bindings)


@dataclass
class DeviceGroups:
    """The output of `plan_kernel`."""

    counts: Tensor
    offsets: Tensor  # the E + 1 bounds of the experts' rows, and then the experts, largest first
    row_tiles: Tensor
    tile_offsets: Tensor | None  # for FP8, which lays its blocks out by row tile
    max_row_tiles: int
    num_rows: int


class Launcher(Sorter, Generic[B]):
    bind: Callable[[Problem, Tiles], B]
    counts_on_device = True
    transposes_wgrad = False

    def __init__(self, problem: Problem, tiles: Tiles, num_sms: int, dispatch: Dispatch) -> None:
        self.problem = problem
        self.tiles = tiles
        self.num_sms = num_sms
        self.dispatch = dispatch
        # FP8 passes over its rows anyway.
        self.fuses_gather = bool(problem.fp8 or forced_fused_gather())
        self.bound = self.bind(problem, tiles)

    def resized(self, problem: Problem, num_sms: int) -> Self:
        return type(self)(problem, self.tiles, num_sms, self.dispatch)

    def group(self, counts: Tensor, num_rows: int, slab: range | None = None) -> DeviceGroups:
        experts = self.problem.num_experts
        tiled = (0, experts) if slab is None else (slab.start, slab.stop)
        raw_counts = device_counts(counts, num_rows, self.problem.device)
        # Every expert, and the padding, can end in one partial tile.
        max_row_tiles = num_rows // self.tiles.linear.m + experts + 1
        counts = raw_counts.new_empty(experts)
        offsets = raw_counts.new_empty(2 * experts + 1, dtype=torch.int32)
        row_tiles = offsets.new_empty(1 + 3 * max_row_tiles)
        tile_offsets = offsets.new_empty(experts + 1) if self.problem.fp8 else None
        outputs = (counts, offsets, row_tiles, tile_offsets)
        self.dispatch.launch(self.bound.plan, experts, (raw_counts, *outputs, num_rows, *tiled))
        return DeviceGroups(*outputs, max_row_tiles, num_rows)

    def _launch_move(self, name: str, given: Tensor, slots: Tensor, moved: Tensor) -> None:
        kernel = self.bound.move(name, slots.shape[1], given.shape[1])
        self.dispatch.launch(kernel, len(slots), (given, slots, moved))

    def _launch_sort(self, name: str, operands: SortOperands, sizes: SortSizes) -> None:
        kernel = self.bound.sort(name, sizes.experts, sizes.top_k)
        known = operands._asdict() | sizes._asdict()
        args = [known[name] for name in kernel.function.arg_names if name in known]
        self.dispatch.launch(kernel, sizes.chunks, args)

    def _finish_dp(
        self,
        groups: DeviceGroups,
        partials: Tensor,
        dy: PlainRows | None,
        b2: Slots | None,
        dp: Tensor,
    ) -> None:
        rows, biases = (None, None) if dy is None else located(dy), pointers(b2)
        args = (groups.row_tiles, groups.offsets, partials, *rows, *biases, dp, groups.num_rows)
        self.dispatch.launch(self.bound.probs_grad, groups.max_row_tiles, args)

    def _launch_gemm(self, gemm: Gemm, *args: Any) -> None:
        self.dispatch.launch(gemm, self.num_sms * gemm.tile.programs_per_sm, args)
