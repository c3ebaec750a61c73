"""The six GEMMs in blockwise FP8.

A tile is one block of outputs, or two such panels that share an operand. Epilogues round to the
layer's dtype before they quantise, as separate kernels would. Nothing is hoisted out of the loops
over tiles (`disable_licm`): it would hold registers through the sums, which have none to spare.
"""

import triton
import triton.language as tl

from moe_plugin.backends.triton.kernels.activations import gated, pointwise
from moe_plugin.backends.triton.kernels.fp8_blocks import (
    BLOCK,
    store_lines,
    sum_over_rows,
    times_weight,
    zero_block,
)
from moe_plugin.backends.triton.kernels.memory import (
    column_slice,
    expert_pointer,
    load_vector,
    row_block,
    side_by_side,
    store_rows,
    store_through,
    zero_padding_rows,
)
from moe_plugin.backends.triton.kernels.row_gemms import load_h
from moe_plugin.backends.triton.kernels.schedule import banded, row_tile, turns, weight_tile
from moe_plugin.backends.triton.kernels.wgrad import sum_bias_grads


@triton.jit
def _rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return values.to(DTYPE).to(tl.float32)


@triton.jit
def _bias_block(
    bias: tl.tensor, OFFSET: tl.constexpr, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The bias in every row, or zeros. As the start of a sum, it needs no registers of its own."""
    if bias is None:
        return zero_block()
    else:
        return load_vector(bias + OFFSET, column, WIDTH, BLOCK)[None, :].broadcast_to(BLOCK, BLOCK)


@triton.jit
def _stored(
    total: tl.tensor,
    h: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    F: tl.constexpr,
    HALVES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Store a block of gate or of up, and return it as it was rounded."""
    SLICE: tl.constexpr = TILE.n // TILE.slices
    for i in tl.static_range(BLOCK // SLICE):
        block = column_slice(total, i, BLOCK // SLICE)
        store_rows(h, start, size, column + i * SLICE, block, F, HALVES * F, TILE)
    return _rounded(total, h.dtype)


@triton.jit
def fc1_forward_kernel(
    row_tiles: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    probs: tl.tensor,
    biases: tl.tensor,
    bias_slots: tl.tensor,
    h_gate: tl.tensor,
    h_up: tl.tensor,
    a: tl.tensor,
    a_scales: tl.tensor,
    H: tl.constexpr,
    F: tl.constexpr,
    ACT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """h = x · W1ᵀ + b1, and a = act(h) * p quantised rowwise.

    Gate and up are a wide tile's panels, and a narrow one takes them in turn. a comes from the
    rounded h, so that backward recomputes the very same one.
    """
    HALVES: tl.constexpr = 2 if ACT.gated else 1
    STEPS: tl.constexpr = (H + BLOCK - 1) // BLOCK
    TILES_N: tl.constexpr = (F + BLOCK - 1) // BLOCK
    WIDE: tl.constexpr = ACT.gated and TILE.n > BLOCK
    HALF: tl.constexpr = TILES_N * STEPS  # blocks from gate to up
    tiles_m = tl.load(row_tiles)
    for tile in tl.range(
        tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0), disable_licm=True
    ):
        m, n = banded(tile, tiles_m, TILES_N, TILE.band)
        expert, start, size = row_tile(row_tiles, m)
        bias = None if biases is None else expert_pointer(biases, tl.load(bias_slots + expert))
        rows, first = (x, x_scales, m * STEPS), (expert * HALVES * TILES_N + n) * STEPS
        column = n * BLOCK

        gate = _bias_block(bias, 0, column, F)
        up = _bias_block(bias, F, column, F) if WIDE else None
        gate, up = times_weight(rows, (weights, weight_scales, first), gate, up, HALF, STEPS)
        gate = _stored(gate, h_gate, start, size, column, F, HALVES, TILE)
        if ACT.gated:
            if not WIDE:
                up = _bias_block(bias, F, column, F)
                weight = (weights, weight_scales, first + HALF)
                up = times_weight(rows, weight, up, None, 0, STEPS)[0]
            up = _stored(up, h_up, start, size, column, F, HALVES, TILE)
            activated = gated(gate, up, ACT)[0]
        else:
            activated = pointwise(gate, ACT)[0]
        p = load_vector(probs, start, start + size, BLOCK)[:, None]
        store_lines(a, a_scales, m * TILES_N + n, _rounded(activated * p, h_gate.dtype), 1)


@triton.jit(do_not_specialize=["num_rows"])
def linear_kernel(
    row_tiles: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    probs: tl.tensor,
    biases: tl.tensor,
    bias_slots: tl.tensor,
    out: tl.tensor,
    out_pointer: tl.tensor,
    num_rows: tl.int32,
    E: tl.constexpr,
    N: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """y = a · W2ᵀ + p * b2 or dx = dh · W1, with zeros in the surplus rows."""
    PANELS: tl.constexpr = TILE.n // BLOCK
    BLOCKS_N: tl.constexpr = (N + BLOCK - 1) // BLOCK
    TILES_N: tl.constexpr = (N + TILE.n - 1) // TILE.n
    tiles_m = tl.load(row_tiles)
    for tile in tl.range(
        tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0), disable_licm=True
    ):
        m, n = banded(tile, tiles_m, TILES_N, TILE.band)
        expert, start, size = row_tile(row_tiles, m)
        weight = (weights, weight_scales, (expert * BLOCKS_N + n * PANELS) * STEPS)
        # Beyond the edge, the second panel repeats the first and is not stored.
        apart = tl.where(2 * n + 1 < BLOCKS_N, STEPS, 0)
        far = zero_block() if PANELS == 2 else None
        panels = times_weight(
            (rows, row_scales, m * STEPS), weight, zero_block(), far, apart, STEPS
        )

        for i in tl.static_range(PANELS):
            column = n * TILE.n + i * BLOCK
            block = panels[i]
            if biases is not None:
                bias = expert_pointer(biases, tl.load(bias_slots + expert))
                p = load_vector(probs, start, start + size, BLOCK)[:, None]
                block += p * load_vector(bias, column, N, BLOCK)[None, :]
            store_rows(out, start, size, column, block, N, N, TILE)
    zero_padding_rows(out_pointer, tl.load(offsets + E), num_rows, N)


@triton.jit(do_not_specialize=["num_rows"])
def fc2_dgrad_kernel(
    row_tiles: tl.tensor,
    dy: tl.tensor,
    dy_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    probs: tl.tensor,
    h: tl.tensor,
    dh_rowwise: tl.tensor,
    dh_row_scales: tl.tensor,
    dh_columnwise: tl.tensor,
    dh_column_scales: tl.tensor,
    dh_original: tl.tensor,
    a: tl.tensor,
    a_scales: tl.tensor,
    dp_partials: tl.tensor,
    num_rows: tl.int32,
    H: tl.constexpr,
    F: tl.constexpr,
    ACT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """From g = dy · W2: dh quantised both ways, a columnwise, and one share of ⟨g, act(h)⟩."""
    DTYPE: tl.constexpr = h.dtype.element_ty
    SLICES: tl.constexpr = TILE.slices
    SLICE: tl.constexpr = BLOCK // SLICES
    HALVES: tl.constexpr = 2 if ACT.gated else 1
    STEPS: tl.constexpr = (H + BLOCK - 1) // BLOCK
    TILES_N: tl.constexpr = (F + BLOCK - 1) // BLOCK
    tiles_m = tl.load(row_tiles)
    for tile in tl.range(
        tl.program_id(0), tiles_m * TILES_N, tl.num_programs(0), disable_licm=True
    ):
        m, n = banded(tile, tiles_m, TILES_N, TILE.band)
        expert, start, size = row_tile(row_tiles, m)
        weight = (weights, weight_scales, (expert * TILES_N + n) * STEPS)
        gs = times_weight((dy, dy_scales, m * STEPS), weight, zero_block(), None, 0, STEPS)[0]

        p = load_vector(probs, start, start + size, BLOCK)[:, None]
        dp = tl.zeros((BLOCK,), tl.float32)
        d_gates, d_ups = (), ()  # type: tuple, tuple
        for i in tl.static_range(SLICES):
            column = n * BLOCK + i * SLICE
            gate, up = load_h(h, start, size, column, F, ACT, TILE)
            g = column_slice(gs, i, SLICES)
            if ACT.gated:
                activated, by_gate, by_up = gated(gate.to(tl.float32), up.to(tl.float32), ACT)
                d_ups += ((g * p * by_up).to(DTYPE),)
            else:
                activated, by_gate = pointwise(gate.to(tl.float32), ACT)
            d_gates += ((g * p * by_gate).to(DTYPE),)
            store_lines(a, a_scales, m * TILES_N + n, _rounded(activated * p, DTYPE), 0, i * SLICE)
            dp += tl.sum(g * activated, 1)
            if dh_original is not None:
                to_dh, mask = row_block(
                    dh_original, start, size, column, F, HALVES * F, BLOCK, SLICE
                )
                tl.store(to_dh, d_gates[i], mask)
                if ACT.gated:
                    tl.store(to_dh + F, d_ups[i], mask)

        within = tl.arange(0, BLOCK)
        tl.store(dp_partials + n.to(tl.int64) * num_rows + start + within, dp, within < size)
        for half in tl.static_range(HALVES):
            dh = side_by_side(d_gates if half == 0 else d_ups)
            index = (m * HALVES + half) * TILES_N + n
            store_lines(dh_rowwise, dh_row_scales, index, dh.to(tl.float32), 1)
            store_lines(dh_columnwise, dh_column_scales, index, dh.to(tl.float32), 0)


@triton.jit
def wgrad_kernel(
    tile_offsets: tl.tensor,
    grad_output: tl.tensor,
    grad_output_scales: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weight_grads: tl.tensor,
    weight_slots: tl.tensor,
    offsets: tl.tensor,
    original: tl.tensor,
    source: tl.tensor,
    bias_scale: tl.tensor,
    bias_grads: tl.tensor,
    bias_slots: tl.tensor,
    E: tl.constexpr,
    HALVES: tl.constexpr,
    OUT: tl.constexpr,
    BLOCKS_IN: tl.constexpr,
    ADD_TO_WEIGHT: tl.constexpr,
    ADD_TO_BIAS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """dW[e] = grad_outputᵀ · inputs, which is `[HALVES, OUT, in]`, and db[e] from the `original`
    of grad_output. Either may be None."""
    PANELS: tl.constexpr = TILE.m // BLOCK
    SLICES: tl.constexpr = TILE.slices
    BLOCKS_OUT: tl.constexpr = (OUT + BLOCK - 1) // BLOCK
    BLOCKS_M: tl.constexpr = HALVES * BLOCKS_OUT
    TILES_M: tl.constexpr = (BLOCKS_M + PANELS - 1) // PANELS
    TILES: tl.constexpr = TILES_M * BLOCKS_IN
    if weight_grads is not None:
        for turn in range(turns(E * TILES)):
            expert, tile = weight_tile(offsets, turn, E, TILES)
            m, n = banded(tile, TILES_M, BLOCKS_IN, TILE.band)
            first = tl.load(tile_offsets + expert)
            steps = tl.load(tile_offsets + expert + 1) - first
            left = (grad_output, grad_output_scales, first * BLOCKS_M + m * PANELS, BLOCKS_M)
            right = (inputs, input_scales, first * BLOCKS_IN + n, BLOCKS_IN)
            # Beyond the last half, the second panel repeats the first and is not stored.
            apart = tl.where(2 * m + 1 < BLOCKS_M, 1, 0) if PANELS == 2 else None
            panels = sum_over_rows(left, right, apart, steps)

            slot = tl.load(weight_slots + expert).to(tl.int32)
            for i in tl.static_range(PANELS):
                half, row = (m * PANELS + i) // BLOCKS_OUT, (m * PANELS + i) % BLOCKS_OUT * BLOCK
                for j in tl.static_range(SLICES):
                    corner = [slot, half, row, n * BLOCK + j * (BLOCK // SLICES)]
                    block = column_slice(panels[i], j, SLICES)
                    store_through(weight_grads, corner, block, ADD_TO_WEIGHT)
    if bias_grads is not None:
        terms = (original, source, bias_scale)
        WIDTH: tl.constexpr = HALVES * OUT
        sum_bias_grads(offsets, terms, bias_grads, bias_slots, E, WIDTH, ADD_TO_BIAS, TILE.warps)
