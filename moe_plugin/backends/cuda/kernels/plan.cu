// One warp for each expert writes its count, its place by size, and its row tiles.
//
// The host never sees the counts, so this kernel asserts that they are valid. It also clamps them,
// so that staying within the buffers does not depend on how soon a failed assertion stops the GPU.
#include "plan.cuh"

struct Arguments {
  const i64* raw_counts;
  i64* counts;
  Plan* plan;
  int experts, rows;
  int first_tiled, end_tiled;  // Only the experts in this range get row tiles.
};

// Sums saturate, so that no counts can overflow them.
DEVICE u32 add(u32 a, u32 b, u32 limit) { return a + b < limit ? a + b : limit; }

DEVICE int warp_sum(u32 value, u32 limit) {
  for (int distance = 1; distance < WARP; distance *= 2)
    value = add(value, ptx::shuffle(value, ptx::thread() ^ distance), limit);
  return value;
}

extern "C" __global__ void __launch_bounds__(WARP) NAME(const Arguments arguments) {
  const auto [raw_counts, counts, plan, experts, rows, first_tiled, end_tiled] = arguments;
  const int expert = ptx::block(), lane = ptx::thread();
  const auto count_of = [&](int e) {
    const i64 count = ptx::load(arguments.raw_counts + e);
    return int(count < 0 ? 0 : count > arguments.rows ? arguments.rows : count);
  };
  const auto tiles_of = [&](int e, int size) {
    return arguments.first_tiled <= e && e < arguments.end_tiled ? ceil_div(size, TILE_M) : 0;
  };
  const int count = count_of(expert);

  const u32 limit = rows + experts;
  u32 rows_before = 0, tiles_before = 0, larger = 0, busy = 0;
  for (int other = lane; other < experts; other += WARP) {
    const int its_count = count_of(other);
    if (other < expert) {
      rows_before = add(rows_before, its_count, limit);
      tiles_before = add(tiles_before, tiles_of(other, its_count), limit);
    }
    larger += its_count > count || (its_count == count && other < expert);
    busy += its_count > 0;
  }
  // If this expert starts within the rows, none before it was cut short, and `first_tile` is exact.
  const int wanted_start = warp_sum(rows_before, limit), first_tile = warp_sum(tiles_before, limit);
  const int rank = warp_sum(larger, limit), busy_experts = warp_sum(busy, limit);
  const int start = smaller(wanted_start, rows), size = smaller(count, rows - start);

  const int tiles = tiles_of(expert, size);
  for (int tile = lane; tile < tiles; tile += WARP) {
    const Span span = {expert, start + tile * TILE_M, smaller(size - tile * TILE_M, TILE_M)};
    ptx::store(plan->spans() + experts + first_tile + tile, span);
  }
  if (lane == 0) {
    ptx::store(counts + expert, i64(size));
    ptx::store(plan->spans() + rank, Span{expert, start, size});
    const bool ends_the_rows = wanted_start <= rows && (size < count || expert == experts - 1);
    if (ends_the_rows) ptx::store(plan, Plan{first_tile + tiles, start + size, busy_experts, {}});

    const i64 given = ptx::load(raw_counts + expert);
    ptx::require(given >= 0, "tokens_per_expert must not be negative");
    ptx::require(given <= size, "tokens_per_expert must not sum to more than the rows of x");
  }
}
