// How a tile is cut up, and how its pieces lie in shared memory.
//
// Operands arrive in boxes of 64 x 64 elements, and results leave in patches of 16 rows. In both, a
// row is 128 bytes, under the swizzle that the copy engine and `wgmma` call 128B.
#pragma once

#include <ptx.cuh>

constexpr int WARP = 32;
constexpr int MATH_WARPS = 8;
constexpr int TILE_M = 128;
constexpr int BOX = 64;  // also the depth of one step along K
constexpr int LEFT_BOXES = TILE_M / BOX;
constexpr int PATCH_ROWS = 16;
constexpr int FRAGMENTS = 4;  // of 16 columns, in a patch
constexpr int ROW_BYTES = 128;
constexpr int BOX_BYTES = BOX * ROW_BYTES;
constexpr int PATCH_BYTES = PATCH_ROWS * ROW_BYTES;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }

enum class Loop {
  AMPERE,       // eight warps load, then multiply
  COOPERATIVE,  // two warpgroups share each tile
  PINGPONG,     // they take tiles in turns, so one multiplies during the other's epilogue
};

// The operand, if any, whose rows are read through a map from among the tokens.
enum class Gather { NONE, LEFT, RIGHT };

// The counterpart of `Tile` in tiles.py. With LOW_RANK, the GEMM has a `LowRankTerm`.
template <Loop LOOP_, int N_, int STAGES_, int BUFFERS_, int CLUSTER_, bool PREFETCH_,
          Gather GATHER_, bool LOW_RANK_>
struct TilingOf {
  static constexpr Loop LOOP = LOOP_;
  static constexpr int N = N_, STAGES = STAGES_, BUFFERS = BUFFERS_, CLUSTER = CLUSTER_;
  static constexpr bool PREFETCH = PREFETCH_, LOW_RANK = LOW_RANK_;
  static constexpr Gather GATHER = GATHER_;
  static constexpr bool TMA = LOOP != Loop::AMPERE;
  static constexpr int RIGHT_BOXES = N / BOX;
  static constexpr int STAGE_BYTES = (LEFT_BOXES + RIGHT_BOXES) * BOX_BYTES;

  // A warp holds STRIPS strips, BOX rows apart, of PATCHES patches side by side.
  static constexpr int STRIPS = TMA ? (LOOP == Loop::PINGPONG ? 2 : 1) : N / 128;
  static constexpr int PATCHES = TMA ? RIGHT_BOXES : 2;
  using Sums = Patch[STRIPS][PATCHES];
};

// Where a math warp's first patch lies in its tile.
template <class Tiling>
struct Place {
  int lane, row, column;

  DEVICE Place(int warp) : lane(ptx::thread() % WARP) {
    constexpr int WARPS_DOWN = MATH_WARPS / Tiling::STRIPS;
    row = warp % WARPS_DOWN * PATCH_ROWS;
    column = Tiling::TMA ? 0 : warp / WARPS_DOWN * Tiling::PATCHES * BOX;
  }

  DEVICE int strip_row(int strip) const { return row + strip * BOX; }
  // The upper (half 0) or lower of this lane's two rows in a strip.
  DEVICE int lane_row(int strip, int half) const { return strip_row(strip) + lane / 4 + 8 * half; }
};

// Which of a lane's two rows an element of a patch is in.
DEVICE constexpr int half_of(int element) { return element / 2 % 2; }

// The same value in all lanes, in a way that lets the compiler know.
DEVICE int warp_index() { return ptx::shuffle(ptx::thread() / WARP, 0); }

// The address of a row's `chunk`th 16 bytes. `base` is a multiple of 1024.
DEVICE u32 swizzled(u32 base, int row, int chunk) {
  return base + row * ROW_BYTES + ((chunk ^ (row & 7)) << 4);
}

// Sixteen by sixteen elements from (mn, k) of consecutive boxes, laid out as a quarter of a patch.
template <Major MAJOR>
DEVICE Words load_fragment(u32 boxes, int mn, int k, int lane) {
  if constexpr (MAJOR == Major::K) {
    return ptx::load_matrices<false>(swizzled(boxes, mn + lane % 16, k / 8 + lane / 16));
  } else {
    const u32 box = boxes + mn / BOX * BOX_BYTES;
    const int row = k + lane / 16 * 8 + lane % 8;
    return ptx::load_matrices<true>(swizzled(box, row, mn % BOX / 8 + lane / 8 % 2));
  }
}

// Element i of a patch, from the fragment that holds it.
template <class Element>
DEVICE float element_of(const Words& fragment, int i) {
  const Floats pair = ptx::unpack<Element>(fragment.at[i / 2 % 4]);
  return i % 2 ? pair.high : pair.low;
}
