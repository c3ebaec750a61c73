"""The kernel interface in terms of CUDA launches: eight for a step, whatever E is.

LoRA adds four for each projection that has factors.
"""

import math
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
from moe_plugin.backends.gpu.slots import ALIGNMENT, Writable, aligned, bias_slots, weight_slots
from moe_plugin.backends.gpu.sorting import Sorter, SortOperands, SortSizes
from moe_plugin.backends.interface import Destination, LowRankTerm, Problem, Projection
from moe_plugin.backends.preparation import Unquantised
from moe_plugin.backends.rows import Gathered, tokens_and_source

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
        self._token_gemms: dict[object, Kernel] = {}  # A tile is slow to hash.
        self._tiles: dict[str, Tile] = tiles._asdict()
        counters = {name: counter for counter, name in enumerate(self._tiles)}
        for name in ("narrow", "narrow_wgrad"):
            # These are never delayed, so they cannot overlap the GEMM whose counter they borrow.
            self._tiles[name], counters[name] = narrow_tile(tiles), counters["fc1_forward"]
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
        arguments = Arguments().fields(
            (raw_counts, counts, plan), "iiii", experts, num_rows, *tiled
        )
        self._launch(kernel.PLAN, experts, arguments)
        return PlannedGroups(counts, plan)

    def fc1_forward(
        self,
        groups: PlannedGroups,
        x: Tensor | Gathered,
        probs: Tensor,
        fc1: Projection,
        term: LowRankTerm | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, width = x.shape[0], self.problem.ffn_hidden_size
        like, _ = tokens_and_source(x)
        h, a = like.new_empty(rows, self.halves * width), like.new_empty(rows, width)
        for slab, weights in slabs(self, groups, rows, fc1):
            arguments = self._token_gemm("fc1_forward", slab, x, weights, term)
            arguments.row_matrix(h, PATCH_ROWS, self.halves).row_matrix(a, PATCH_ROWS)
            arguments.fields((probs,), "5f", *self.activation_fields)
            self._launch_token_gemm("fc1_forward", x, probs, term, arguments)
        return h, a

    def fc2_forward(
        self,
        groups: PlannedGroups,
        a: Tensor,
        probs: Tensor,
        fc2: Projection,
        term: LowRankTerm | None = None,
    ) -> Tensor:
        return self._linear("fc2_forward", groups, a, probs, fc2, term)

    def fc1_dgrad(
        self, groups: PlannedGroups, dh: Tensor, fc1: Projection, term: LowRankTerm | None = None
    ) -> Tensor:
        return self._linear("fc1_dgrad", groups, dh, None, Projection(fc1.weight, None), term)

    def fc2_dgrad(
        self,
        groups: PlannedGroups,
        dy: Tensor | Gathered,
        h: Tensor,
        probs: Tensor,
        fc2: Projection,
        term: LowRankTerm | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, width, tile = dy.shape[0], self.problem.ffn_hidden_size, self.tiles.fc2_dgrad
        dh, a, dp = torch.empty_like(h), h.new_empty(rows, width), torch.empty_like(probs)
        if not rows:
            return dh, a, dp
        num_partials = _ceil_div(width, tile.n) * tile.n // tile.warp_columns
        partials = h.new_empty(num_partials, rows, dtype=torch.float32)
        for slab, weights in slabs(self, groups, rows, fc2):
            arguments = self._token_gemm("fc2_dgrad", slab, dy, weights, term)
            arguments.row_matrix(aligned(h), PATCH_ROWS, self.halves)
            arguments.row_matrix(dh, PATCH_ROWS, self.halves).row_matrix(a, PATCH_ROWS)
            arguments.fields((probs, partials), "i5f", rows, *self.activation_fields)
            self._launch_token_gemm("fc2_dgrad", dy, probs, term, arguments)

        summing = kernel.probs_grad(probs.dtype)
        arguments = Arguments().fields((groups.plan, partials, dp), "ii", num_partials, rows)
        self._launch(summing, _ceil_div(rows, summing.threads), arguments)
        return dh, a, dp

    def wgrad(
        self,
        groups: PlannedGroups,
        grad_output: Tensor | Gathered,
        inputs: Tensor | Gathered,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        name = "fc1_wgrad" if bias_scale is None else "fc2_wgrad"
        self._wgrad(name, groups, grad_output, inputs, bias_scale, weight, bias)

    def narrow(self, groups: PlannedGroups, rows: Tensor | Gathered, factor: Tensor) -> Tensor:
        projection: Projection = Projection(aligned(factor), None)
        return self._linear("narrow", groups, rows, None, projection, None, factor.shape[1])

    def narrow_wgrad(
        self, groups: PlannedGroups, narrow: Tensor, wide: Tensor | Gathered
    ) -> Tensor:
        shape = (self.problem.num_experts, narrow.shape[1], wide.shape[1])
        out = narrow.new_empty(shape, dtype=torch.float32)
        self._wgrad("narrow_wgrad", groups, narrow, wide, None, Destination(out, False), None)
        return out

    def _wgrad(
        self,
        name: str,
        groups: PlannedGroups,
        grad_output: Tensor | Gathered,
        inputs: Tensor | Gathered,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        if not inputs.shape[0]:
            wgrad_of_no_rows(weight, bias)
            return
        tile = self._tiles[name]
        adds = [destination is None or destination.accumulate for destination in (weight, bias)]
        with Writable(weight, bias) as (dw, db):
            arguments = self._arguments(tile, grad_output, inputs)
            arguments.expert_matrices(dw, PATCH_ROWS)
            # A `Schedule` is padded to its pointer's alignment.
            arguments.gemm_fields(db, groups.plan, "iii4xi", *self._schedules[name], all(adds))
            arguments.fields((bias_scale,), "ii", *adds)
            dtypes = [slots.base.dtype for slots in (dw, db) if slots]
            scale = _dtype_of(bias_scale)
            gathers = isinstance(grad_output, Gathered) or isinstance(inputs, Gathered)
            gemm = kernel.weight_gemm(
                name, tile, self.problem.dtype, scale, dtypes[0], dtypes[-1], gathers
            )
            self._launch_persistent(gemm, arguments)

    def _linear(
        self,
        name: str,
        groups: PlannedGroups,
        left: Tensor | Gathered,
        probs: Tensor | None,
        projection: Projection,
        term: LowRankTerm | None,
        columns: int | None = None,
    ) -> Tensor:
        rows, (like, _) = left.shape[0], tokens_and_source(left)
        out = like.new_empty(rows, columns or self.problem.hidden_size)
        for slab, weights in slabs(self, groups, rows, projection):
            arguments = self._token_gemm(name, slab, left, weights, term)
            arguments.row_matrix(out, PATCH_ROWS).fields((probs,), "i", rows)
            self._launch_token_gemm(name, left, probs, term, arguments)
        return out

    def _launch_move(self, name: str, given: Tensor, slots: Tensor, moved: Tensor) -> None:
        mover = kernel.move(name, given.dtype)
        chunks = given.shape[1] * given.itemsize // ALIGNMENT
        arguments = Arguments().fields((given, slots, moved), "iii", *slots.shape, chunks)
        self._launch(mover, _ceil_div(len(slots) * chunks, mover.threads), arguments)

    def _launch_sort(self, name: str, operands: SortOperands, sizes: SortSizes) -> None:
        sorter = kernel.sort(name, _dtype_of(operands.by_row))
        self._launch(sorter, sizes.chunks, Arguments().fields(operands, "iiiii", *sizes))

    def _arguments(self, tile: Tile, *operands: Tensor | Gathered) -> Arguments:
        arguments = Arguments(self.driver if tile.uses_tma else None)
        for operand in operands:
            matrix, source = tokens_and_source(operand)
            arguments.row_matrix(aligned(matrix), BOX, source=source)
        return arguments

    def _token_gemm(
        self,
        name: str,
        groups: PlannedGroups,
        left: Tensor | Gathered,
        projection: Projection,
        term: LowRankTerm | None,
    ) -> Arguments:
        """Arguments that begin with a `TokenGemm`."""
        weights, biases = weight_slots(projection), bias_slots(projection)
        arguments = self._arguments(self._tiles[name], left).expert_matrices(weights, BOX)
        arguments.gemm_fields(biases, groups.plan, "iii", *self._schedules[name])
        if term is not None:
            factors = weight_slots(Projection(aligned(term.factor), None))
            arguments.row_matrix(aligned(term.rows), BOX).expert_matrices(factors, BOX)
        return arguments

    def _launch_token_gemm(
        self,
        name: str,
        left: Tensor | Gathered,
        probs: Tensor | None,
        term: LowRankTerm | None,
        arguments: Arguments,
    ) -> None:
        form = isinstance(left, Gathered), term is not None
        key = name, (scale := _dtype_of(probs)), form
        if (gemm := self._token_gemms.get(key)) is None:
            dtype, activation = self.problem.dtype, self.problem.activation
            gemm = kernel.token_gemm(name, self._tiles[name], dtype, scale, activation, *form)
            self._token_gemms[key] = gemm
        self._launch_persistent(gemm, arguments)

    def _launch_persistent(self, gemm: Kernel, arguments: Arguments) -> None:
        self._launch(gemm, max(self.num_sms // gemm.cluster, 1) * gemm.cluster, arguments)

    def _launch(self, launched: Kernel, blocks: int, arguments: Arguments) -> None:
        """The one place where kernels start."""
        self.driver.launch(launched, blocks, arguments.packed())


def _dtype_of(probs: Tensor | None) -> torch.dtype:
    return torch.float32 if probs is None else probs.dtype


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
