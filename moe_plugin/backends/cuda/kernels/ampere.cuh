// The sm_80 to sm_89 main loop: persistent, with eight warps that both load and multiply.
// The epilogue's buffers reuse the stages, so that a chip with 99 kB still has three.
#pragma once

#include "epilogue.cuh"

template <class Op>
class AmpereLoop {
  using Tiling = typename Op::Tiling;
  using Gemm = decltype(Op::gemm);
  using Epilogue = typename Op::Epilogue;
  using Buffers = typename Epilogue::Buffers;
  static constexpr int STAGES = Tiling::STAGES;
  static constexpr int NEXT_TILE = STAGES * Tiling::STAGE_BYTES;
  static_assert(Buffers::BYTES <= NEXT_TILE && Tiling::CLUSTER == 1);

 public:
  static constexpr int NUM_THREADS = MATH_WARPS * WARP;
  static constexpr int NUM_SHARED_BYTES = NEXT_TILE + sizeof(Tile);

  DEVICE explicit AmpereLoop(const Op& op) : op(op), shared(ptx::shared_base()) {}

  DEVICE void run() const {
    for (Tile tile; (tile = next_tile()).steps;) {
      // For each tile, or the compiler keeps every epilogue address in a register, and spills.
      const int warp = warp_index();
      Buffers staging(shared, warp);
      Epilogue epilogue{{op, tile, Place<Tiling>(warp), staging}};
      epilogue.begin();
      typename Tiling::Sums sums = {};
      multiply(sums, epilogue);
      epilogue.fetch_ahead();
      epilogue.finish(sums);
    }
    Epilogue::after_tiles(op, ptx::block() * NUM_THREADS + ptx::thread(),
                          ptx::blocks() * NUM_THREADS);
  }

 private:
  DEVICE u32 left_boxes(int stage) const { return shared + stage * Tiling::STAGE_BYTES; }
  DEVICE u32 right_boxes(int stage) const { return left_boxes(stage) + LEFT_BOXES * BOX_BYTES; }

  // Its barrier also ends every warp's use of the staging buffers.
  DEVICE Tile next_tile() const {
    const u32 at = shared + NEXT_TILE;
    if (ptx::thread() == 0) {
      const int tiles = op.gemm.tiles(), index = op.gemm.schedule.draw(tiles, ptx::blocks());
      const Tile tile = index < tiles ? op.gemm.tile(index, 0) : Tile{};
      write_words(tile, [at](u32 offset, u32 word) { ptx::store_shared(at + offset, word); });
    }
    ptx::sync_block();
    return read_words<Tile>(at);
  }

  // Commits a group even after the last step, so that the number pending never changes.
  DEVICE void load_stage(const Tile& tile, int step) const {
    const int stage = step % STAGES, thread = ptx::thread();
    if (step < tile.steps) load_step(tile, step, stage, thread);
    ptx::copy_commit();
  }

  DEVICE void load_step(const Tile& tile, int step, int stage, int thread) const {
    if constexpr (Tiling::LOW_RANK)
      if (const int term_step = step - op.gemm.weight_steps(); term_step >= 0)
        return load_boxes(op.gemm.term, tile, term_step, stage, thread);
    load_boxes(op.gemm, tile, step, stage, thread);
  }

  template <class Operands>
  DEVICE void load_boxes(const Operands& operands, const Tile& tile, int step, int stage,
                         int thread) const {
#pragma unroll
    for (int box = 0; box < LEFT_BOXES; ++box) {
      const u32 to = left_boxes(stage) + box * BOX_BYTES;
      copy_rows<BOX, NUM_THREADS>(to, operands.left_box(tile, box, step), thread);
    }
#pragma unroll
    for (int box = 0; box < Tiling::RIGHT_BOXES; ++box) {
      const u32 to = right_boxes(stage) + box * BOX_BYTES;
      copy_rows<BOX, NUM_THREADS>(to, operands.right_box(tile, box, step), thread);
    }
  }

  DEVICE void multiply(typename Tiling::Sums& sums, Epilogue& epilogue) const {
    const Tile& tile = epilogue.tile;
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) load_stage(tile, step);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      ptx::copy_wait<STAGES - 2>();
      ptx::sync_block();  // this step has landed for all, and all have left the one before
      load_stage(tile, step + STAGES - 1);
#pragma unroll
      for (int k = 0; k < BOX; k += 16) multiply_16(sums, epilogue.place, step % STAGES, k);
      epilogue.during(step, left_boxes(step % STAGES));
    }
    ptx::sync_block();  // the stages become the staging buffers
  }

  DEVICE void multiply_16(typename Tiling::Sums& sums, const Place<Tiling>& place, int stage,
                          int k) const {
    using Element = typename Op::Element;
    Words a[Tiling::STRIPS];
#pragma unroll
    for (int strip = 0; strip < Tiling::STRIPS; ++strip)
      a[strip] =
          load_fragment<Gemm::LEFT>(left_boxes(stage), place.strip_row(strip), k, place.lane);
    const u32 right = right_boxes(stage) + place.column / BOX * BOX_BYTES;
#pragma unroll
    for (int n = 0; n < Tiling::PATCHES * BOX; n += 16) {
      const Words b = load_fragment<Gemm::RIGHT>(right, n, k, place.lane);
#pragma unroll
      for (int strip = 0; strip < Tiling::STRIPS; ++strip) {
        float* const to = sums[strip][n / BOX].at + n % BOX / 2;
        ptx::mma<Element>(to, a[strip], b.at[0], b.at[2]);
        ptx::mma<Element>(to + 4, a[strip], b.at[1], b.at[3]);
      }
    }
  }

  const Op& op;
  const u32 shared;
};
