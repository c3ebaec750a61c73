"""Tile loads and stores, through tensor descriptors or through masked pointers.

Either way, a load gives zeros and a store does nothing beyond the edge of an expert's rows or of
its weight. That is what makes ragged counts safe without padding.

A run of rows is `(matrix, source, start, size)`. It stands for `matrix[start : start + size]` or,
unless `source` is None, for `matrix[source[start : start + size]]`.

Per-expert tensors are found through `slots`, a table with one entry per expert: its coordinate
along a descriptor's first dimension, or its distance in bytes from a base pointer.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged, to_ragged_indices


@triton.jit
def expert_pointer(base: tl.tensor, distance: tl.tensor, ALIGNMENT: tl.constexpr = 1) -> tl.tensor:
    # Through an integer: on AMD, Triton assumes that pointer arithmetic stays within `base`.
    return tl.multiple_of((base.to(tl.int64) + distance).to(base.dtype), ALIGNMENT)


@triton.jit
def _block(
    corner: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSE: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and mask for `rows` below `corner`, which carries the 64-bit part of the offset."""
    columns = tl.arange(0, COLUMNS)
    if TRANSPOSE:
        rows, row_mask, columns = rows[None, :], row_mask[None, :], columns[:, None]
    else:
        rows, row_mask, columns = rows[:, None], row_mask[:, None], columns[None, :]
    return corner + column + (rows * STRIDE + columns), row_mask & (column + columns < WIDTH)


@triton.jit
def row_block(
    matrix: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSE: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and mask for the first `size` of the ROWS rows from `start`."""
    rows = tl.arange(0, ROWS)
    corner = matrix + tl.cast(start, tl.int64) * STRIDE
    return _block(corner, rows, rows < size, column, WIDTH, STRIDE, COLUMNS, TRANSPOSE)


@triton.jit
def gather_rows(
    run: tl.tuple,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSE: tl.constexpr = False,
    is_sorted: tl.tensor = False,
) -> tl.tensor:
    """Load a run's first rows by pointer. With `is_sorted`, its source is ignored."""
    matrix, source, start, size = run
    if source is None:
        block = row_block(matrix, start, size, column, WIDTH, WIDTH, ROWS, COLUMNS, TRANSPOSE)
    else:
        rows = tl.arange(0, ROWS)
        tokens = tl.load(source + start + rows, rows < size, other=0)
        tokens = tl.where(is_sorted, start + rows, tokens).to(tl.int64)
        block = _block(matrix, tokens, rows < size, column, WIDTH, WIDTH, COLUMNS, TRANSPOSE)
    return tl.load(*block, other=0.0)


@triton.jit
def load_rows(
    run: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    TRANSPOSE: tl.constexpr = False,
    is_sorted: tl.tensor = False,
) -> tl.tensor:
    """The block at (`row`, `column`) of a run, or its transpose.

    No descriptor can follow a source, so with one the matrix comes as a pointer.
    """
    matrix, source, start, size = run
    if TILE.descriptors and source is None:
        block = load_ragged(matrix, start, size, [row, column])
        return block.T if TRANSPOSE else block
    else:
        # Loaded transposed: Triton 3.6 drops `cp.async` for a left operand transposed afterwards.
        rest = (matrix, source, start + row, size - row)
        return gather_rows(rest, column, WIDTH, ROWS, COLUMNS, TRANSPOSE, is_sorted)


@triton.jit
def store_rows(
    matrix: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Round `block` and store its first `size` rows at (`start`, `column`)."""
    if TILE.descriptors:
        outer, end, row = to_ragged_indices(start, size, 0)
        block = block.to(matrix.dtype).reshape(1, 1, block.shape[0], block.shape[1])
        matrix.store([outer, end, row, column], block)
    else:
        pointers, mask = row_block(
            matrix, start, size, column, WIDTH, STRIDE, block.shape[0], block.shape[1]
        )
        tl.store(pointers, block, mask)


@triton.jit
def load_weight(
    weights: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    HALVES: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A block of a `[HALVES, OUT, IN]` weight, with the halves' rows one above the other."""
    if TILE.descriptors:
        if HALVES == 1:
            return weights.load([slot.to(tl.int32), row, column]).reshape(ROWS, COLUMNS)
        else:
            return weights.load([slot.to(tl.int32), 0, row, column]).reshape(ROWS, COLUMNS)
    else:
        half = tl.arange(0, ROWS) // (ROWS // HALVES)
        rows = tl.arange(0, ROWS) % (ROWS // HALVES)
        corner = expert_pointer(weights, slot, 16) + row * IN
        pointers, mask = _block(
            corner, half * OUT + rows, row + rows < OUT, column, IN, IN, COLUMNS
        )
        return tl.load(pointers, mask, other=0.0)


@triton.jit
def zero_padding_rows(
    matrix: tl.tensor, num_live: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Shared out among all programs."""
    for first in range(num_live + tl.program_id(0) * 16, num_rows, tl.num_programs(0) * 16):
        for column in range(0, WIDTH, 256):
            pointers, mask = row_block(
                matrix, first, num_rows - first, column, WIDTH, WIDTH, 16, 256
            )
            tl.store(pointers, 0.0, mask)


@triton.jit
def store_through(
    descriptor: tl.tensor, corner: tl.tuple, block: tl.tensor, ACCUMULATE: tl.constexpr
) -> None:
    """Write or add an fp32 block, rounding once."""
    block = block.reshape(descriptor.block_shape)
    if ACCUMULATE and descriptor.dtype == tl.float32:
        # The copy engine adds while the next tile runs. An element has one writer, so the
        # result does not depend on timing.
        descriptor.atomic_add(corner, block)
    else:
        if ACCUMULATE:
            block += descriptor.load(corner).to(tl.float32)
        descriptor.store(corner, block.to(descriptor.dtype))


@triton.jit
def store_weight_grad(
    grads: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    block: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write or add an fp32 block to an `[OUT, IN]` gradient, rounding once."""
    if TILE.descriptors:
        store_through(grads, [slot.to(tl.int32), row, column], block, ACCUMULATE)
    else:
        rows = tl.arange(0, block.shape[0])
        corner = expert_pointer(grads, slot, 16) + row * IN
        pointers, mask = _block(corner, rows, row + rows < OUT, column, IN, IN, block.shape[1])
        if ACCUMULATE:
            block += tl.load(pointers, mask).to(tl.float32)
        tl.store(pointers, block, mask)


@triton.jit
def load_vector(
    vector: tl.tensor, first: tl.tensor, end: tl.tensor, LENGTH: tl.constexpr
) -> tl.tensor:
    """LENGTH elements from `first` as fp32, with zeros from `end` on."""
    index = first + tl.arange(0, LENGTH)
    return tl.load(vector + index, index < end, other=0.0).to(tl.float32)


@triton.jit
def column_slice(block: tl.tensor, INDEX: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """One of SLICES equal runs of columns. It renames registers and moves no data."""
    if SLICES == 1:
        return block
    else:
        halves = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
        return column_slice(halves[2 * INDEX // SLICES], INDEX % (SLICES // 2), SLICES // 2)


@triton.jit
def side_by_side(slices: tl.tuple) -> tl.tensor:
    """Undoes `column_slice`."""
    if len(slices) == 1:
        return slices[0]
    else:
        left = side_by_side(slices[: len(slices) // 2])
        right = side_by_side(slices[len(slices) // 2 :])
        return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
