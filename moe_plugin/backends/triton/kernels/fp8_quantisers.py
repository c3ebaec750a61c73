"""Quantises what no epilogue of ours produces: x, dy and the weights. A program takes one block."""

import triton
import triton.language as tl

from moe_plugin.backends.triton.kernels.fp8_blocks import BLOCK, store_lines, store_square
from moe_plugin.backends.triton.kernels.memory import expert_pointer, gather_rows, row_block
from moe_plugin.backends.triton.kernels.schedule import row_tile


@triton.jit
def quantise_rows_kernel(
    row_tiles: tl.tensor,
    rows: tl.tensor,
    source: tl.tensor,
    rowwise: tl.tensor,
    row_scales: tl.tensor,
    columnwise: tl.tensor,
    column_scales: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Both orientations from one read, through any `source`. Programs past the tiles idle."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    index = tl.program_id(0)
    if index // BLOCKS < tl.load(row_tiles):
        _, start, size = row_tile(row_tiles, index // BLOCKS)
        column = index % BLOCKS * BLOCK
        run = (rows, source, start, size)
        values = gather_rows(run, column, WIDTH, BLOCK, BLOCK).to(tl.float32)
        if rowwise is not None:
            store_lines(rowwise, row_scales, index, values, 1)
        if columnwise is not None:
            store_lines(columnwise, column_scales, index, values, 0)


@triton.jit
def quantise_weights_kernel(
    weights: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    scales: tl.tensor,
    HALVES: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> None:
    """Each expert's `[HALVES, OUT, IN]` weight or, for a dgrad, its transpose."""
    TILES: tl.constexpr = (OUT + BLOCK - 1) // BLOCK
    BLOCKS: tl.constexpr = (IN + BLOCK - 1) // BLOCK
    index = tl.program_id(0)
    expert = index // (HALVES * TILES * BLOCKS)
    tile = index // BLOCKS % (HALVES * TILES)
    block = index % BLOCKS
    weight = expert_pointer(weights, tl.load(slots + expert), 16)
    row = tile % TILES * BLOCK
    pointers, mask = row_block(
        weight, tile // TILES * OUT + row, OUT - row, block * BLOCK, IN, IN, BLOCK, BLOCK
    )
    values = tl.load(pointers, mask, other=0.0).to(tl.float32)
    if TRANSPOSE:
        index = (expert * BLOCKS + block) * (HALVES * TILES) + tile
    store_square(blocks, scales, index, values, TRANSPOSE)
