"""Turns the counts into work lists on the device, so that the host never reads them."""

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=["num_rows", "first_expert", "end_expert"],
    do_not_specialize_on_alignment=["raw_counts"],
)
def plan_kernel(
    raw_counts: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    row_tiles: tl.tensor,
    tile_offsets: tl.tensor,
    num_rows: tl.int32,
    first_expert: tl.int32,
    end_expert: tl.int32,
    E: tl.constexpr,
    PADDED_E: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    """One program per expert writes its count, row offsets, place by size and row tiles.

    The host never sees the counts, so this kernel asserts that they are valid. It also clamps them,
    so that staying within the buffers does not depend on how soon a failed assertion stops the GPU.

    `offsets` holds the E + 1 bounds of the rows, then the experts from the largest to the smallest.
    `row_tiles` holds the number of tiles, then (expert, first row, rows) for each. `tile_offsets`,
    unless it is None, has the bounds of the row tiles. Only the experts from `first_expert` to
    before `end_expert` get any tiles.
    """
    expert = tl.program_id(0)
    experts = tl.arange(0, PADDED_E)
    sizes = tl.load(raw_counts + experts, experts < E, other=0).to(tl.int64)
    sizes = tl.minimum(tl.maximum(sizes, 0), num_rows)
    ends = tl.cumsum(sizes, 0)
    sizes = (tl.minimum(ends, num_rows) - tl.minimum(ends - sizes, num_rows)).to(tl.int32)

    size = tl.sum(tl.where(experts == expert, sizes, 0))
    start = tl.sum(tl.where(experts < expert, sizes, 0))
    is_tiled = (experts >= first_expert) & (experts < end_expert)
    tile_counts = tl.where(is_tiled, tl.cdiv(sizes, TILE_M), 0)
    tiles = tl.sum(tl.where(experts == expert, tile_counts, 0))
    first_tile = tl.sum(tl.where(experts < expert, tile_counts, 0))
    ahead = (sizes > size) | ((sizes == size) & (experts < expert))
    tl.store(offsets + E + 1 + tl.sum(ahead.to(tl.int32)), expert)
    tl.store(counts + expert, size)
    tl.store(offsets + expert, start)
    if tile_offsets is not None:
        tl.store(tile_offsets + expert, first_tile)
        tl.store(tile_offsets + E, first_tile + tiles, expert == E - 1)
    if expert == E - 1:
        tl.store(offsets + E, start + size)
        tl.store(row_tiles, first_tile + tiles)

    for chunk in range(0, tiles, 128):
        tile = chunk + tl.arange(0, 128)
        entry = row_tiles + 1 + 3 * (first_tile + tile)
        tl.store(entry, expert, tile < tiles)
        tl.store(entry + 1, start + tile * TILE_M, tile < tiles)
        tl.store(entry + 2, tl.minimum(size - tile * TILE_M, TILE_M), tile < tiles)

    assert_valid_count(tl.load(raw_counts + expert), size)


@triton.jit
def assert_valid_count(given: tl.tensor, clamped: tl.tensor) -> None:
    """Triton drops these assertions unless the calling kernel is compiled with `debug=True`."""
    assert given >= 0, "tokens_per_expert must not be negative"
    assert given <= clamped, "tokens_per_expert must not sum to more than the rows of x"


@triton.jit
def row_tile(row_tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert, first row and number of rows of one tile."""
    entry = row_tiles + 1 + 3 * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def turns(TOTAL: tl.constexpr) -> tl.tensor:
    """How many of a wgrad's tiles fall to this program."""
    return tl.cdiv(TOTAL - tl.program_id(0), tl.num_programs(0))


@triton.jit
def weight_tile(
    offsets: tl.tensor, turn: tl.tensor, E: tl.constexpr, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The expert that this program takes in this turn, and which of its TILES.

    A tile takes as long as its expert has rows. Dealing the longest first, back and forth, evens
    out the programs' work. The last round may be short, so it goes forwards, as `turns` assumes.
    """
    programs = tl.num_programs(0)
    backwards = (E * TILES // programs - turn) % 2 == 1
    seat = tl.where(backwards, programs - 1 - tl.program_id(0), tl.program_id(0))
    index = turn * programs + seat
    return tl.load(offsets + E + 1 + index // TILES), index % TILES


@triton.jit
def banded(
    tile: tl.tensor, tiles_m: tl.tensor, TILES_N: tl.constexpr, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's coordinates, walking down bands of BAND tile rows.

    The tiles in flight then cover a near-square patch of the output and share operands in L2.
    """
    first = tile // (BAND * TILES_N) * BAND
    height = tl.minimum(tiles_m - first, BAND)
    within = tile % (BAND * TILES_N)
    return first + within % height, within // height
