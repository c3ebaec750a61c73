"""The two GEMMs that sum over each expert's rows: weight and bias gradients."""

import triton
import triton.language as tl

from moe_plugin.backends.triton.kernels.memory import (
    column_slice,
    expert_pointer,
    gather_rows,
    load_rows,
    load_vector,
    store_weight_grad,
)
from moe_plugin.backends.triton.kernels.schedule import banded, turns, weight_tile


@triton.jit
def wgrad_kernel(
    offsets: tl.tensor,
    grad_output: tl.tensor,
    grad_source: tl.tensor,
    inputs: tl.tensor,
    input_source: tl.tensor,
    weight_grads: tl.tensor,
    weight_slots: tl.tensor,
    grad_output_pointer: tl.tensor,
    bias_scale: tl.tensor,
    bias_grads: tl.tensor,
    bias_slots: tl.tensor,
    E: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ADD_TO_WEIGHT: tl.constexpr,
    ADD_TO_BIAS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """dW[e] = grad_outputᵀ · inputs and db[e] = Σ bias_scale * grad_output. Either may be None."""
    if weight_grads is not None:
        TILES_M: tl.constexpr = (OUT + TILE.m - 1) // TILE.m
        TILES_N: tl.constexpr = (IN + TILE.n - 1) // TILE.n
        TILES: tl.constexpr = TILES_M * TILES_N
        SLICES: tl.constexpr = TILE.slices
        for turn in tl.range(turns(E * TILES), flatten=TILE.flatten):
            expert, tile = weight_tile(offsets, turn, E, TILES)
            m, n = banded(tile, TILES_M, TILES_N, TILE.band)
            start = tl.load(offsets + expert)
            size = tl.load(offsets + expert + 1) - start
            lefts = (grad_output, grad_source, start, size)
            rights = (inputs, input_source, start, size)

            total = tl.full((TILE.m, TILE.n), 0, tl.float32)
            # An empty expert takes one step over zeros, so the pipeline has no special case.
            steps = tl.maximum(tl.cdiv(size, TILE.k), 1)
            tl.assume(steps > 0)
            for step in range(steps):
                k = step * TILE.k
                left = load_rows(lefts, k, m * TILE.m, OUT, TILE.k, TILE.m, TILE, TRANSPOSE=True)
                right = load_rows(rights, k, n * TILE.n, IN, TILE.k, TILE.n, TILE)
                total = tl.dot(left, right, total, input_precision="ieee")

            slot = tl.load(weight_slots + expert)
            for i in tl.static_range(SLICES):
                column = n * TILE.n + i * (TILE.n // SLICES)
                block = column_slice(total, i, SLICES)
                store_weight_grad(
                    weight_grads, slot, m * TILE.m, column, block, OUT, IN, ADD_TO_WEIGHT, TILE
                )
    if bias_grads is not None:
        terms = (grad_output_pointer, grad_source, bias_scale)
        sum_bias_grads(offsets, terms, bias_grads, bias_slots, E, OUT, ADD_TO_BIAS, TILE.warps)


@triton.jit
def sum_bias_grads(
    offsets: tl.tensor,
    terms: tl.tuple,
    grads: tl.tensor,
    slots: tl.tensor,
    E: tl.constexpr,
    OUT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """A pass of its own: summing inside the GEMM would pull an operand through the registers."""
    grad_output, source, scale = terms
    ROWS: tl.constexpr = 32 * WARPS
    COLUMNS: tl.constexpr = 64
    STRIPS: tl.constexpr = (OUT + COLUMNS - 1) // COLUMNS
    # The last programs had the fewest weight tiles, so they start here.
    for job in range(tl.num_programs(0) - 1 - tl.program_id(0), E * STRIPS, tl.num_programs(0)):
        expert = job // STRIPS
        column = job % STRIPS * COLUMNS
        end = tl.load(offsets + expert + 1)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for row in range(tl.load(offsets + expert), end, ROWS):
            block = gather_rows((grad_output, source, row, end - row), column, OUT, ROWS, COLUMNS)
            block = block.to(tl.float32)
            if scale is not None:
                block *= load_vector(scale, row, end, ROWS)[:, None]
            sums += block

        total = tl.sum(sums, axis=0)
        grad = expert_pointer(grads, tl.load(slots + expert))
        if ACCUMULATE:
            total += load_vector(grad, column, OUT, COLUMNS)
        columns = column + tl.arange(0, COLUMNS)
        tl.store(grad + columns, total, columns < OUT)
