"""The kernel interface in terms of CUDA launches: eight for a step, whatever E is.

LoRA adds four for each projection that has factors.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moe_plugin.backends.cuda import kernel
from moe_plugin.backends.cuda.arguments import Arguments
from moe_plugin.backends.cuda.driver import Driver
from moe_plugin.backends.cuda.kernel import Kernel
from moe_plugin.backends.cuda.tiles import BOX, PATCH_ROWS, TILE_M, Tile, Tiles, narrow_tile
from moe_plugin.backends.gpu.limits import device_counts, forced_fused_gather, wgrad_of_no_rows
from moe_plugin.backends.gpu.slabs import BUFFER_BYTES, Decoder, slabs
from moe_plugin.backends.gpu.slots import (
    ALIGNMENT,
    Writable,
    aligned,
    bias_slots,
    located,
    weight_slots,
)
from moe_plugin.backends.gpu.sorting import Sorter, SortOperands, SortSizes
from moe_plugin.backends.interface import Prepared, Problem, ProjectionDestinations, WgradOperands
from moe_plugin.backends.preparation import Unquantised
from moe_plugin.backends.rows import Gathered, PlainRows

# Of the structs in kernels/plan.cuh.
_PLAN_BYTES = 48
_SPAN_BYTES = 16


@dataclass
class PlannedGroups:
    """The output of plan.cu."""

    counts: Tensor
    plan: Tensor


class CudaKernels(Unquantised, Sorter):
    counts_on_device = True
    transposes_wgrad = False
    rank_multiple = ALIGNMENT // 2  # so that rows of 16-bit elements stay aligned
    buffer_bytes = BUFFER_BYTES
    decode: Decoder  # Triton's, which the loader provides if the problem has a storage

    def __init__(self, problem: Problem, tiles: Tiles, num_sms: int, driver: Driver) -> None:
        self.problem = problem
        self.tiles = tiles
        self.num_sms = num_sms
        self.driver = driver
        self.fuses_gather = bool(forced_fused_gather())  # until gather_choice.py decides
        activation = problem.activation
        self._tiles: dict[str, Tile] = tiles._asdict()
        counters = {name: counter for counter, name in enumerate(self._tiles)}
        for name in ("narrow", "narrow_wgrad"):
            # These are never delayed, so they cannot overlap the GEMM whose counter they borrow.
            self._tiles[name], counters[name] = narrow_tile(tiles), counters["fc1_forward"]
        self._token_kernel = _cached(kernel.token_gemm, self._tiles, problem.dtype, activation)
        self._wgrad_kernel = _cached(kernel.weight_gemm, self._tiles, problem.dtype)
        # Each GEMM's counter, E, and its band.
        self._schedules = {
            name: (counters[name], problem.num_experts, tile.band)
            for name, tile in self._tiles.items()
        }
        self.halves = activation.halves
        gate = activation.gate_clamp or activation.gate_softcap or math.inf
        up = activation.clamp or activation.up_softcap or math.inf
        self.activation_fields = (gate, 1 / gate, up, 1 / up, activation.linear_offset)

    def resized(self, problem: Problem, num_sms: int) -> Self:
        kernels = type(self)(problem, self.tiles, num_sms, self.driver)
        kernels.fuses_gather = self.fuses_gather
        if problem.storage:
            kernels.decode = self.decode
        return kernels

    def group(self, counts: Tensor, num_rows: int, slab: range | None = None) -> PlannedGroups:
        experts = self.problem.num_experts
        tiled = (0, experts) if slab is None else (slab.start, slab.stop)
        raw_counts = device_counts(counts, num_rows, self.problem.device)
        # Each expert has a span of its own, and can end in a partial tile.
        plan_bytes = _PLAN_BYTES + _SPAN_BYTES * (2 * experts + num_rows // TILE_M)
        plan = raw_counts.new_empty(plan_bytes, dtype=torch.uint8)
        counts = raw_counts.new_empty(experts)
        fields = (raw_counts, counts, plan), "iiii", experts, num_rows, *tiled
        self._launch(kernel.PLAN, experts, Arguments().fields(*fields))
        return PlannedGroups(counts, plan)

    def fc1_forward(
        self, groups: PlannedGroups, x: PlainRows, probs: Tensor, fc1: Prepared
    ) -> tuple[Tensor, Tensor]:
        rows, width = x.shape[0], self.problem.ffn_hidden_size
        h, a = x.new_empty(rows, self.halves * width), x.new_empty(rows, width)
        for gemm, arguments in self._token_gemm("fc1_forward", groups, x, probs, fc1):
            arguments.row_matrix(h, PATCH_ROWS, self.halves).row_matrix(a, PATCH_ROWS)
            self._launch_persistent(gemm, arguments.fields((probs,), "5f", *self.activation_fields))
        return h, a

    def fc2_forward(self, groups: PlannedGroups, a: Tensor, probs: Tensor, fc2: Prepared) -> Tensor:
        return self._linear("fc2_forward", groups, a, probs, fc2)

    def fc1_dgrad(self, groups: PlannedGroups, dh: Tensor, fc1: Prepared) -> Tensor:
        return self._linear("fc1_dgrad", groups, dh, None, fc1)

    def narrow(self, groups: PlannedGroups, rows: PlainRows, factor: Tensor) -> Tensor:
        return self._linear("narrow", groups, rows, None, Prepared(aligned(factor)))

    def fc2_dgrad(
        self, groups: PlannedGroups, dy: PlainRows, h: Tensor, probs: Tensor, fc2: Prepared
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, width, tile = dy.shape[0], self.problem.ffn_hidden_size, self.tiles.fc2_dgrad
        dh, a, dp = torch.empty_like(h), h.new_empty(rows, width), torch.empty_like(probs)
        if not rows:
            return dh, a, dp
        num_partials = _ceil_div(width, tile.n) * tile.n // tile.warp_columns
        partials = h.new_empty(num_partials, rows, dtype=torch.float32)
        for gemm, arguments in self._token_gemm("fc2_dgrad", groups, dy, probs, fc2):
            arguments.row_matrix(aligned(h), PATCH_ROWS, self.halves)
            arguments.row_matrix(dh, PATCH_ROWS, self.halves).row_matrix(a, PATCH_ROWS)
            arguments.fields((probs, partials), "i5f", rows, *self.activation_fields)
            self._launch_persistent(gemm, arguments)
        summing = kernel.probs_grad(probs.dtype)
        arguments = Arguments().fields((groups.plan, partials, dp), "ii", num_partials, rows)
        self._launch(summing, _ceil_div(rows, summing.threads), arguments)
        return dh, a, dp

    def wgrad(
        self, groups: PlannedGroups, operands: WgradOperands, into: ProjectionDestinations
    ) -> None:
        name, grad_output, inputs, bias_scale = operands
        if not inputs.shape[0]:
            wgrad_of_no_rows(*into)
            return
        adds = into.adds
        with Writable(into) as (dw, db):
            arguments = self._arguments(name, grad_output, inputs).expert_matrices(dw, PATCH_ROWS)
            # A `Schedule` is padded to its pointer's alignment.
            arguments.gemm_fields(db, groups.plan, "iii4xi", *self._schedules[name], all(adds))
            arguments.fields((bias_scale,), "ii", *adds)
            dtypes = [slots.base.dtype for slots in (dw, db) if slots]
            gathers = type(grad_output) is Gathered or type(inputs) is Gathered
            gemm = self._wgrad_kernel(name, _dtype_of(bias_scale), dtypes[0], dtypes[-1], gathers)
            self._launch_persistent(gemm, arguments)

    def _linear(
        self, name: str, groups: PlannedGroups, x: PlainRows, probs: Tensor | None, right: Prepared
    ) -> Tensor:
        rows = x.shape[0]
        width = len(right.weight[0]) if name == "narrow" else self.problem.hidden_size
        out = x.new_empty(rows, width)
        for gemm, arguments in self._token_gemm(name, groups, x, probs, right):
            arguments.row_matrix(out, PATCH_ROWS).fields((probs,), "i", rows)
            self._launch_persistent(gemm, arguments)
        return out

    def _token_gemm(
        self, name: str, groups: PlannedGroups, x: PlainRows, probs: Tensor | None, right: Prepared
    ) -> Iterator[tuple[Kernel, Arguments]]:
        """For each launch, the kernel and its `TokenGemm`, to which the caller adds the rest."""
        weight, bias, term = right
        gemm = self._token_kernel(name, _dtype_of(probs), type(x) is Gathered, term is not None)
        for slab, weights in slabs(self, groups, x.shape[0], weight):
            arguments = self._arguments(name, x).expert_matrices(weight_slots(weights), BOX)
            arguments.gemm_fields(bias_slots(bias), slab.plan, "iii", *self._schedules[name])
            if term is not None:
                factors = weight_slots(aligned(term.factor))
                arguments.row_matrix(aligned(term.rows), BOX).expert_matrices(factors, BOX)
            yield gemm, arguments

    def _launch_move(self, name: str, given: Tensor, slots: Tensor, moved: Tensor) -> None:
        mover = kernel.move(name, given.dtype)
        chunks = given.shape[1] * given.itemsize // ALIGNMENT
        arguments = Arguments().fields((given, slots, moved), "iii", *slots.shape, chunks)
        self._launch(mover, _ceil_div(len(slots) * chunks, mover.threads), arguments)

    def _launch_sort(self, name: str, operands: SortOperands, sizes: SortSizes) -> None:
        sorter = kernel.sort(name, _dtype_of(operands.by_row))
        self._launch(sorter, sizes.chunks, Arguments().fields(operands, "iiiii", *sizes))

    def _arguments(self, name: str, *operands: PlainRows) -> Arguments:
        arguments = Arguments(self.driver if self._tiles[name].uses_tma else None)
        for operand in operands:
            matrix, source = located(operand)
            arguments.row_matrix(matrix, BOX, 1, source)
        return arguments

    def _launch_persistent(self, gemm: Kernel, arguments: Arguments) -> None:
        self._launch(gemm, max(self.num_sms // gemm.cluster, 1) * gemm.cluster, arguments)

    def _launch(self, launched: Kernel, blocks: int, arguments: Arguments) -> None:
        """The one place where kernels start."""
        self.driver.launch(launched, blocks, arguments.packed())


def _cached(make: Callable[..., Kernel], tiles: dict[str, Tile], *fixed: object) -> Callable:
    """By the GEMM's name and the remaining arguments, because a tile is slow to hash."""
    return functools.cache(lambda name, *form: make(name, tiles[name], *fixed, *form))


def _dtype_of(probs: Tensor | None) -> torch.dtype:
    return torch.float32 if probs is None else probs.dtype


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
