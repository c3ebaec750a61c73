"""The four GEMMs whose output has one row per token: both forwards and both dgrads.

Each program loops over tiles. Flattening that loop into the K loop lets the next tile's loads
run during this tile's epilogue, which works in column slices to stay within the registers.
"""

import triton
import triton.language as tl

from moe_plugin.backends.triton.kernels.activations import gated, pointwise
from moe_plugin.backends.triton.kernels.memory import (
    column_slice,
    expert_pointer,
    load_rows,
    load_vector,
    load_weight,
    row_block,
    store_rows,
    zero_padding_rows,
)
from moe_plugin.backends.triton.kernels.schedule import banded, row_tile


@triton.jit
def _main_loop(
    operands: tl.tuple,
    term: tl.tuple,
    source: tl.tensor,
    span: tl.tuple,
    column: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    HALVES: tl.constexpr,
    FORWARD: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """One tile of rows · Wᵀ (forward) or rows · W. With two halves, gate is left of up.

    `operands` are the rows, the weights and their slots. LoRA's `term` has the same form, and a
    depth of RANK. Its steps go through the same loads, so they share the pipeline and its buffers.
    """
    STEPS: tl.constexpr = (K + TILE.k - 1) // TILE.k
    expert, start, size = span
    weight_slot = tl.load(operands[2] + expert)
    if RANK > 0:
        factor_slot = tl.load(term[2] + expert)
    total = tl.full((TILE.m, TILE.n), 0, tl.float32)
    for step in range(STEPS + tl.cdiv(RANK, TILE.k)):
        rows, weights, slot, k, depth = operands[0], operands[1], weight_slot, step * TILE.k, K
        is_sorted = False
        if RANK > 0:
            is_sorted = step >= STEPS
            if is_sorted:
                rows, weights, slot = term[0], term[1], factor_slot
                k, depth = k - STEPS * TILE.k, RANK
        run = (rows, source, start, size)
        left = load_rows(run, 0, k, depth, TILE.m, TILE.k, TILE, is_sorted=is_sorted)
        if FORWARD:
            right = load_weight(weights, slot, column, k, HALVES, N, depth, TILE.n, TILE.k, TILE).T
        else:
            right = load_weight(weights, slot, k, column, 1, depth, N, TILE.k, TILE.n, TILE)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def fc1_forward_kernel(
    row_tiles: tl.tensor,
    x: tl.tensor,
    source: tl.tensor,
    probs: tl.tensor,
    weights: tl.tensor,
    weight_slots: tl.tensor,
    term_rows: tl.tensor,
    factors: tl.tensor,
    factor_slots: tl.tensor,
    biases: tl.tensor,
    bias_slots: tl.tensor,
    h_gate: tl.tensor,
    h_up: tl.tensor,
    a: tl.tensor,
    H: tl.constexpr,
    F: tl.constexpr,
    RANK: tl.constexpr,
    ACT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """h = x · W1ᵀ + b1 and a = act(h) * p. Ungated, all of h is `h_gate`."""
    HALVES: tl.constexpr = 2 if ACT.gated else 1
    TILE_F: tl.constexpr = TILE.n // HALVES
    TILES_N: tl.constexpr = (F + TILE_F - 1) // TILE_F
    SLICE: tl.constexpr = TILE.n // TILE.slices
    SLICES: tl.constexpr = TILE_F // SLICE
    tiles_m = tl.load(row_tiles)
    for tile in tl.range(
        tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0), flatten=TILE.flatten
    ):
        m, n = banded(tile, tiles_m, TILES_N, TILE.band)
        span = row_tile(row_tiles, m)
        expert, start, size = span
        operands, term = (x, weights, weight_slots), (term_rows, factors, factor_slots)
        total = _main_loop(operands, term, source, span, n * TILE_F, F, H, RANK, HALVES, True, TILE)

        p = load_vector(probs, start, start + size, TILE.m)[:, None]
        if biases is not None:
            bias = expert_pointer(biases, tl.load(bias_slots + expert))
        for i in tl.static_range(SLICES):
            column = n * TILE_F + i * SLICE
            gate = column_slice(total, i, TILE.slices)
            if biases is not None:
                gate += load_vector(bias, column, F, SLICE)[None, :]
            store_rows(h_gate, start, size, column, gate, F, HALVES * F, TILE)
            if ACT.gated:
                up = column_slice(total, SLICES + i, TILE.slices)
                if biases is not None:
                    up += load_vector(bias + F, column, F, SLICE)[None, :]
                store_rows(h_up, start, size, column, up, F, HALVES * F, TILE)
                activated = gated(gate, up, ACT)[0]
            else:
                activated = pointwise(gate, ACT)[0]
            store_rows(a, start, size, column, activated * p, F, F, TILE)


@triton.jit(do_not_specialize=["num_rows"])
def linear_kernel(
    row_tiles: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    source: tl.tensor,
    probs: tl.tensor,
    weights: tl.tensor,
    weight_slots: tl.tensor,
    term_rows: tl.tensor,
    factors: tl.tensor,
    factor_slots: tl.tensor,
    biases: tl.tensor,
    bias_slots: tl.tensor,
    out: tl.tensor,
    out_pointer: tl.tensor,
    num_rows: tl.int32,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    FORWARD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """y = a · W2ᵀ + p * b2, dx = dh · W1, or LoRA's narrow rows, with zeros in the padding rows."""
    TILES_N: tl.constexpr = (N + TILE.n - 1) // TILE.n
    SLICES: tl.constexpr = TILE.slices
    SLICE: tl.constexpr = TILE.n // SLICES
    tiles_m = tl.load(row_tiles)
    for tile in tl.range(
        tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0), flatten=TILE.flatten
    ):
        m, n = banded(tile, tiles_m, TILES_N, TILE.band)
        span = row_tile(row_tiles, m)
        expert, start, size = span
        operands, term = (rows, weights, weight_slots), (term_rows, factors, factor_slots)
        total = _main_loop(operands, term, source, span, n * TILE.n, N, K, RANK, 1, FORWARD, TILE)

        if biases is not None:
            p = load_vector(probs, start, start + size, TILE.m)[:, None]
            bias = expert_pointer(biases, tl.load(bias_slots + expert))
        for i in tl.static_range(SLICES):
            column = n * TILE.n + i * SLICE
            block = column_slice(total, i, SLICES)
            if biases is not None:
                block += p * load_vector(bias, column, N, SLICE)[None, :]
            store_rows(out, start, size, column, block, N, N, TILE)
    zero_padding_rows(out_pointer, tl.load(offsets + E), num_rows, N)


@triton.jit
def load_h(
    h: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    F: tl.constexpr,
    ACT: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One column slice of gate and of up. Ungated, both are h."""
    STRIDE: tl.constexpr = 2 * F if ACT.gated else F
    pointers, mask = row_block(h, start, size, column, F, STRIDE, TILE.m, TILE.n // TILE.slices)
    gate = tl.load(pointers, mask, other=0.0)
    return gate, tl.load(pointers + F, mask, other=0.0) if ACT.gated else gate


@triton.jit(do_not_specialize=["num_rows"])
def fc2_dgrad_kernel(
    row_tiles: tl.tensor,
    dy: tl.tensor,
    source: tl.tensor,
    probs: tl.tensor,
    weights: tl.tensor,
    weight_slots: tl.tensor,
    term_rows: tl.tensor,
    factors: tl.tensor,
    factor_slots: tl.tensor,
    h: tl.tensor,
    dh: tl.tensor,
    a: tl.tensor,
    dp_partials: tl.tensor,
    num_rows: tl.int32,
    H: tl.constexpr,
    F: tl.constexpr,
    RANK: tl.constexpr,
    ACT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """From g = dy · W2: dh, the recomputed a, and each column slice's share of ⟨g, act(h)⟩.

    This epilogue moves five blocks a slice, all by pointer. Descriptors would queue them behind
    one staging buffer and expose the latency of every load, so h is fetched ahead by hand.
    """
    STRIDE: tl.constexpr = 2 * F if ACT.gated else F
    TILES_N: tl.constexpr = (F + TILE.n - 1) // TILE.n
    SLICES: tl.constexpr = TILE.slices
    SLICE: tl.constexpr = TILE.n // SLICES
    tiles_m = tl.load(row_tiles)
    for tile in tl.range(
        tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0), flatten=TILE.flatten
    ):
        m, n = banded(tile, tiles_m, TILES_N, TILE.band)
        span = row_tile(row_tiles, m)
        _, start, size = span
        operands, term = (dy, weights, weight_slots), (term_rows, factors, factor_slots)
        total = _main_loop(operands, term, source, span, n * TILE.n, F, H, RANK, 1, False, TILE)

        p = load_vector(probs, start, start + size, TILE.m)[:, None]
        fetched = ()  # type: tuple  # as a comment: Triton would evaluate an annotation
        for i in tl.static_range(SLICES):
            for j in tl.static_range(len(fetched), min(i + 1 + TILE.lookahead, SLICES)):
                fetched += (load_h(h, start, size, n * TILE.n + j * SLICE, F, ACT, TILE),)
            gate, up = fetched[i]
            g = column_slice(total, i, SLICES)
            column = n * TILE.n + i * SLICE
            to_dh, mask = row_block(dh, start, size, column, F, STRIDE, TILE.m, SLICE)
            if ACT.gated:
                activated, by_gate, by_up = gated(gate.to(tl.float32), up.to(tl.float32), ACT)
                tl.store(to_dh + F, g * p * by_up, mask)
            else:
                activated, by_gate = pointwise(gate.to(tl.float32), ACT)
            tl.store(to_dh, g * p * by_gate, mask)
            to_a, mask = row_block(a, start, size, column, F, F, TILE.m, SLICE)
            tl.store(to_a, activated * p, mask)

            partial = dp_partials + (n * SLICES + i).to(tl.int64) * num_rows + start
            within = tl.arange(0, TILE.m)[:, None]
            tl.store(partial + within, tl.sum(g * activated, 1, keep_dims=True), within < size)
