"""Decodes a slab of experts' stored weights into a buffer. Experts with no rows are left out.

Each expert has PROGRAMS programs, which take its tiles in turn. Codes are decoded by moving their
bits, which needs no FP8 hardware.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first_expert"])
def unpack_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    buffer: tl.tensor,
    first_expert: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    PROGRAMS: tl.constexpr,
    CODES_PER_BYTE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """A run is RUN neighbours in a row, which share a scale. A tile is RUNS consecutive runs."""
    RUNS_IN_ROW: tl.constexpr = (COLUMNS + RUN - 1) // RUN
    BYTES_IN_ROW: tl.constexpr = COLUMNS // CODES_PER_BYTE
    BYTES_IN_RUN: tl.constexpr = RUN // CODES_PER_BYTE
    SCALES_IN_ROW: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    SCALES: tl.constexpr = (ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS * SCALES_IN_ROW
    place = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    expert = first_expert + place
    if tl.load(counts + expert) > 0:
        data += expert * (ROWS * BYTES_IN_ROW)
        scales += expert * SCALES
        buffer += place * (ROWS * COLUMNS)
        for first in range(tl.program_id(0) % PROGRAMS * RUNS, ROWS * RUNS_IN_ROW, PROGRAMS * RUNS):
            runs = first + tl.arange(0, RUNS)[:, None]
            rows, run = runs // RUNS_IN_ROW, runs % RUNS_IN_ROW
            block = rows // BLOCK_ROWS * SCALES_IN_ROW + run * RUN // BLOCK_COLUMNS
            scale = _scale(tl.load(scales + block, rows < ROWS))

            within = run * BYTES_IN_RUN + tl.arange(0, BYTES_IN_RUN)[None, :]
            is_inside = (rows < ROWS) & (within < BYTES_IN_ROW)
            codes = tl.load(data + rows * BYTES_IN_ROW + within, is_inside).to(tl.uint16)
            if CODES_PER_BYTE == 2:
                values = tl.interleave(_e2m1(codes) * scale, _e2m1(codes >> 4) * scale)
            else:
                values = _e4m3(codes) * scale

            columns = run * RUN + tl.arange(0, RUN)[None, :]
            places = _gate_first(rows, ROWS, INTERLEAVE) * COLUMNS + columns
            tl.store(buffer + places, values, (rows < ROWS) & (columns < COLUMNS))


@triton.jit(do_not_specialize=["first_expert"])
def reorder_kernel(
    data: tl.tensor,
    counts: tl.tensor,
    buffer: tl.tensor,
    first_expert: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    PROGRAMS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """For weights that are not packed, in square tiles."""
    TILES_ACROSS: tl.constexpr = (COLUMNS + SIDE - 1) // SIDE
    TILES: tl.constexpr = (ROWS + SIDE - 1) // SIDE * TILES_ACROSS
    place = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    expert = first_expert + place
    if tl.load(counts + expert) > 0:
        data += expert * (ROWS * COLUMNS)
        buffer += place * (ROWS * COLUMNS)
        for tile in range(tl.program_id(0) % PROGRAMS, TILES, PROGRAMS):
            rows = tile // TILES_ACROSS * SIDE + tl.arange(0, SIDE)[:, None]
            columns = tile % TILES_ACROSS * SIDE + tl.arange(0, SIDE)[None, :]
            is_inside = (rows < ROWS) & (columns < COLUMNS)
            stored = columns * ROWS + rows if TRANSPOSED else rows * COLUMNS + columns
            values = tl.load(data + stored, is_inside).to(tl.float32)
            places = _gate_first(rows, ROWS, INTERLEAVE) * COLUMNS + columns
            tl.store(buffer + places, values, is_inside)


@triton.jit
def _gate_first(rows: tl.tensor, ROWS: tl.constexpr, INTERLEAVE: tl.constexpr) -> tl.tensor:
    """Where these stored rows go."""
    if INTERLEAVE:
        run = rows // INTERLEAVE
        rows = run % 2 * (ROWS // 2) + run // 2 * INTERLEAVE + rows % INTERLEAVE
    return rows


@triton.jit
def _e2m1(codes: tl.tensor) -> tl.tensor:
    """From the low four bits. In an fp16 they keep their meaning, but for the exponent's bias."""
    bits = ((codes & 0x8) << 12) | ((codes & 0x7) << 9)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _e4m3(codes: tl.tensor) -> tl.tensor:
    bits = ((codes & 0x80) << 8) | ((codes & 0x7F) << 7)
    values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return tl.where((codes & 0x7F) == 0x7F, float("nan"), values)


@triton.jit
def _scale(stored: tl.tensor) -> tl.tensor:
    """A byte is E8M0: an fp32's exponent, except that 0 is 2^-127 and 255 is NaN."""
    if stored.dtype == tl.uint8:
        exponent = stored.to(tl.int32)
        is_special = (exponent == 0) | (exponent == 255)
        bits = (exponent << 23) | (is_special.to(tl.int32) << 22)
        scale = bits.to(tl.float32, bitcast=True)
    else:
        scale = stored.to(tl.float32)
    return scale
