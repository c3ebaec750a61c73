// The sm_90a main loop: persistent, and warp-specialised.
//
//   scheduler --tiles--> producer --stages--> two warpgroups of consumers --patches--> copy engine
//
// The blocks of a cluster work on tiles one above the other. Where those share their right operand,
// each block loads half of it for both. The copy engine cannot gather, so an operand that is read
// through a map is loaded by two more warps, with cp.async, and by each block for itself.
#pragma once

#include "epilogue.cuh"

template <class Op>
class HopperLoop {
  using Tiling = typename Op::Tiling;
  using Gemm = decltype(Op::gemm);
  using Epilogue = typename Op::Epilogue;
  using Buffers = typename Epilogue::Buffers;
  static constexpr int STAGES = Tiling::STAGES, CLUSTER = Tiling::CLUSTER;
  static constexpr bool PINGPONG = Tiling::LOOP == Loop::PINGPONG;
  static constexpr int WARPGROUP = 4;
  static constexpr int TILES_AT_ONCE = PINGPONG ? 2 : 1;
  static constexpr bool GATHERS_LEFT = Tiling::GATHER == Gather::LEFT;
  static constexpr bool GATHERS_RIGHT = Tiling::GATHER == Gather::RIGHT;
  static constexpr int GATHERED_BOXES =
      GATHERS_LEFT * LEFT_BOXES + GATHERS_RIGHT * Tiling::RIGHT_BOXES;
  static constexpr int GATHERERS = GATHERED_BOXES ? 2 * WARP : 0;  // the block's last threads

  // The next tile is drawn this many steps before the producer needs it. Any earlier, and a block
  // that is deep in a large expert would hold back a tile that an idle one could take.
  static constexpr int DRAW_AHEAD = 6;
  // A tile has at least one step, so the pipeline keeps the scheduler within STAGES + 3 tiles of
  // the slowest reader. A longer queue therefore needs no barrier to say that an entry is free.
  static constexpr int QUEUE = 12;
  static_assert(QUEUE >= STAGES + 3 && QUEUE % TILES_AT_ONCE == 0);

  struct Entry {
    Tile tile;
    int position;  // of its first step in the pipeline
    int shares_right;
  };

  // A stage, and the parity of the lap that the pipeline is on.
  struct Cursor {
    int stage, parity;

    DEVICE explicit Cursor(int position) : stage(position % STAGES), parity(position / STAGES) {}
    DEVICE void advance() {
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
  };

  // Shared memory.
  static constexpr int STAGING = STAGES * Tiling::STAGE_BYTES;
  static constexpr int FULL = STAGING + Buffers::BYTES;  // a stage has landed
  static constexpr int EMPTY = FULL + 8 * STAGES;        // the whole cluster has read it
  static constexpr int TURN = EMPTY + 8 * STAGES;        // a warpgroup may start its tile
  static constexpr int WANTED = TURN + 8 * 2;            // the producer will soon need a tile
  static constexpr int POSTED = WANTED + 8;              // an entry is written
  static constexpr int FETCHED = POSTED + 8 * QUEUE;     // a warp's inputs have landed
  static constexpr int ENTRIES = FETCHED + 8 * MATH_WARPS;

 public:
  static constexpr int NUM_THREADS = (MATH_WARPS + WARPGROUP) * WARP;
  static constexpr int NUM_SHARED_BYTES = ENTRIES + QUEUE * sizeof(Entry);

  DEVICE explicit HopperLoop(const Op& op)
      : op(op), shared(ptx::shared_base()), rank(ptx::block() % CLUSTER) {}

  DEVICE void run() const {
    const int warp = warp_index();
    if (ptx::thread() == 0) init_barriers();
    sync_all();
    if (warp < MATH_WARPS) {
      ptx::grow_registers<232>();
      consume(warp);
      leave();
    } else {
      ptx::shrink_registers<40>();
      if (warp == MATH_WARPS) {
        if (ptx::elect()) produce();
      } else if (warp == MATH_WARPS + 1 && rank == 0) {
        if (ptx::elect()) schedule();
      } else if (warp >= MATH_WARPS + 2) {
        if constexpr (GATHERERS > 0) gather();
      }
      leave();
    }
  }

 private:
  DEVICE u32 barrier(int kind, int index = 0) const { return shared + kind + 8 * index; }
  DEVICE u32 left_boxes(int stage) const { return shared + stage * Tiling::STAGE_BYTES; }
  DEVICE u32 right_boxes(int stage) const { return left_boxes(stage) + LEFT_BOXES * BOX_BYTES; }
  DEVICE u32 entry(int i) const { return shared + ENTRIES + i % QUEUE * sizeof(Entry); }

  static DEVICE u32 in_block(u32 address, int rank) {
    return CLUSTER > 1 ? ptx::in_block(address, rank) : address;
  }

  static DEVICE void sync_all() { CLUSTER > 1 ? ptx::sync_cluster() : ptx::sync_block(); }

  // A block must outlive what its neighbour sends to its barriers.
  static DEVICE void leave() {
    ptx::sync_warp();
    if constexpr (CLUSTER > 1) ptx::sync_cluster();
  }

  DEVICE void init_barriers() const {
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::barrier_init(barrier(FULL, stage), 1 + GATHERERS);
      ptx::barrier_init(barrier(EMPTY, stage), MATH_WARPS / TILES_AT_ONCE * CLUSTER);
    }
    for (int group = 0; group < 2; ++group) ptx::barrier_init(barrier(TURN, group), WARPGROUP);
    for (int i = 0; i < QUEUE; ++i) ptx::barrier_init(barrier(POSTED, i), 1);
    ptx::barrier_init(barrier(WANTED), 1);
    for (int warp = 0; Op::INPUT_BUFFERS && warp < MATH_WARPS; ++warp)
      ptx::barrier_init(barrier(FETCHED, warp), Op::INPUT_BUFFERS);
    ptx::fence_barrier_init();
    ptx::fence_async_proxy();
  }

  DEVICE void post(int i, int to_rank, const Entry& value) const {
    const u32 to = in_block(entry(i), to_rank);
    write_words(value, [to](u32 offset, u32 word) { ptx::store_cluster(to + offset, word); });
    ptx::arrive_releasing(in_block(barrier(POSTED, i % QUEUE), to_rank));
  }

  DEVICE Entry read(int i) const {
    ptx::wait_acquiring(barrier(POSTED, i % QUEUE), i / QUEUE % 2);
    return read_words<Entry>(entry(i));
  }

  // One thread of the cluster.
  DEVICE void schedule() const {
    const int tiles = op.gemm.tiles(), clusters = ptx::blocks() / CLUSTER;
    int i = 0;
    for (int index, position = 0; (index = op.gemm.schedule.draw(tiles, clusters)) < tiles; ++i) {
      const Tile first = op.gemm.tile(index, 0), last = op.gemm.tile(index, CLUSTER - 1);
      // Experts with tied weights can still have factors of their own.
      const bool shares_right = CLUSTER > 1 && first.slot == last.slot &&
                                (!Tiling::LOW_RANK || first.factor_slot() == last.factor_slot());
      post(i, 0, {first, position, shares_right});
      if constexpr (CLUSTER > 1) post(i, 1, {last, position, shares_right});
      position = (position + first.steps) % (2 * STAGES);
      ptx::wait(barrier(WANTED), i % 2);
    }
    for (int reader = 0; reader < TILES_AT_ONCE; ++reader)
      for (int to_rank = 0; to_rank < CLUSTER; ++to_rank) post(i + reader, to_rank, {});
  }

  // One thread of each block.
  DEVICE void produce() const {
    Cursor at(0);
    for (int i = 0;; ++i) {
      const auto [tile, position, shares_right] = read(i);
      if (!tile.steps) return;
      const int draw_at = tile.steps - smaller(tile.steps, DRAW_AHEAD);
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, at.advance()) {
        if (rank == 0 && step == draw_at) ptx::arrive(barrier(WANTED));
        ptx::wait(barrier(EMPTY, at.stage), at.parity ^ 1);
        load_stage(tile, step, at.stage, shares_right);
      }
    }
  }

  DEVICE void load_stage(const Tile& tile, int step, int stage, bool shares_right) const {
    if constexpr (Tiling::LOW_RANK) {
      if (const int term_step = step - op.gemm.weight_steps(); term_step >= 0) {
        if constexpr (GATHERS_LEFT) ptx::fence_async_proxy();  // cp.async last filled these boxes
        return load_boxes<false>(op.gemm.term, tile, term_step, stage, shares_right);
      }
    }
    load_boxes<true>(op.gemm, tile, step, stage, shares_right);
  }

  // All of a stage, except for any boxes that the gatherers fill.
  template <bool MAY_GATHER, class Operands>
  DEVICE void load_boxes(const Operands& operands, const Tile& tile, int step, int stage,
                         bool shares_right) const {
    const u32 full = barrier(FULL, stage);
    ptx::arrive_expecting(full, Tiling::STAGE_BYTES - MAY_GATHER * GATHERED_BOXES * BOX_BYTES);
    if constexpr (!(MAY_GATHER && GATHERS_LEFT)) {
#pragma unroll
      for (int box = 0; box < LEFT_BOXES; ++box) {
        const auto from = operands.left_box(tile, box, step);
        ptx::tma_load(left_boxes(stage) + box * BOX_BYTES, from.map, from.corner, full);
      }
    }
    if constexpr (!(MAY_GATHER && GATHERS_RIGHT)) {
#pragma unroll
      for (int box = 0; box < Tiling::RIGHT_BOXES; ++box) {
        const auto from = operands.right_box(tile, box, step);
        const u32 to = right_boxes(stage) + box * BOX_BYTES;
        if (CLUSTER == 1 || !shares_right)
          ptx::tma_load(to, from.map, from.corner, full);
        else if (box % CLUSTER == rank)
          ptx::tma_multicast(to, from.map, from.corner, full, (1 << CLUSTER) - 1);
      }
    }
  }

  // No stage fills without these threads, so the consumers keep them up with the queue.
  DEVICE void gather() const {
    // A wgrad sums over its rows, so each step has others, and its boxes lie side by side.
    constexpr bool NEW_ROWS_EACH_STEP = Gemm::LEFT == Major::MN;
    constexpr int BOXES_ACROSS = NEW_ROWS_EACH_STEP ? GATHERED_BOXES : 1;
    using Share = GatheredShare<GATHERED_BOXES / BOXES_ACROSS * BOX, BOXES_ACROSS, GATHERERS>;
    const u32 thread = u32(ptx::thread()) % GATHERERS;
    Cursor at(0);
    for (int i = 0;; ++i) {
      const Tile tile = read(i).tile;
      if (!tile.steps) break;
      Share share(first_gathered_box(tile, 0), thread);
      int copied_steps = tile.steps;
      if constexpr (Tiling::LOW_RANK) copied_steps = op.gemm.weight_steps();
#pragma unroll 1
      for (int step = 0; step < copied_steps; ++step, at.advance()) {
        // The map is read a step ahead, so that no copy waits for it.
        const Share next =
            NEW_ROWS_EACH_STEP ? Share(first_gathered_box(tile, step + 1), thread) : share;
        ptx::wait(barrier(EMPTY, at.stage), !at.parity);
        const u32 to = GATHERS_LEFT ? left_boxes(at.stage) : right_boxes(at.stage);
        share.copy(to, first_gathered_box(tile, step), thread);
        ptx::arrive_after_copies(barrier(FULL, at.stage));
        share = next;
      }
      if constexpr (Tiling::LOW_RANK) pass(tile.steps - copied_steps, at);
    }
    // A thread must outlive its copies. In a cluster, the barrier in `leave` sees to that.
    if constexpr (CLUSTER == 1)
      for (int i = 0; i < STAGES; ++i, at.advance()) ptx::wait(barrier(FULL, at.stage), !at.parity);
  }

  // The producer loads all of a low-rank term's stages, but their barriers still count on us.
  DEVICE void pass(int steps, Cursor& at) const {
#pragma unroll 1
    for (; steps > 0; --steps, at.advance()) {
      ptx::wait(barrier(EMPTY, at.stage), !at.parity);
      ptx::arrive(barrier(FULL, at.stage));
    }
  }

  DEVICE auto first_gathered_box(const Tile& tile, int step) const {
    if constexpr (GATHERS_LEFT)
      return op.gemm.left_box(tile, 0, step);
    else
      return op.gemm.right_box(tile, 0, step);
  }

  DEVICE void consume(int warp) const {
    const int group = warp / WARPGROUP;
    const Place<Tiling> place(warp);
    Buffers staging(shared + STAGING, warp, barrier(FETCHED, warp));
    for (int i = group % TILES_AT_ONCE;; i += TILES_AT_ONCE) {
      const Entry next = read(i);
      if (!next.tile.steps) break;
      Epilogue epilogue{{op, next.tile, place, staging}};
      epilogue.begin();
      epilogue.fetch_ahead();
      // The first product ignores the sums, but the assembler cannot tell. If they were left
      // unwritten, it would keep their registers live through the previous epilogue, and in
      // CUDA 12.3 to 12.8 it would also serialise every wgmma (warning C7515).
      typename Tiling::Sums sums;
      memset(&sums, 0, sizeof(sums));
      // Waiting its turn also keeps a warpgroup from mistaking an earlier lap of a stage for its
      // own.
      if (PINGPONG && i > 0) ptx::wait(barrier(TURN, group), (i - 1) / 2 % 2);
      multiply(sums, epilogue, Cursor(next.position), group);
      epilogue.finish(sums);
    }
    constexpr int MATH_THREADS = MATH_WARPS * WARP;
    Epilogue::after_tiles(op, ptx::block() * MATH_THREADS + ptx::thread(),
                          ptx::blocks() * MATH_THREADS);
    ptx::sync_warp();
    staging.drain();
  }

  DEVICE void multiply(typename Tiling::Sums& sums, Epilogue& epilogue, Cursor at,
                       int group) const {
    const int steps = epilogue.tile.steps, lane = epilogue.place.lane;
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, previous = at.stage, at.advance()) {
      ptx::wait(barrier(FULL, at.stage), at.parity);
      if constexpr (GATHERERS > 0) ptx::fence_async_proxy();  // cp.async is not of that proxy
      if (PINGPONG && step == steps - 1) {
        ptx::sync_warp();
        if (lane == 0) ptx::arrive(barrier(TURN, 1 - group));
      }
      const u32 left = left_boxes(at.stage) + (PINGPONG ? 0 : group * BOX_BYTES);
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < BOX; k += 16)
#pragma unroll
        for (int strip = 0; strip < Tiling::STRIPS; ++strip)
          ptx::wgmma<typename Op::Element, Gemm::LEFT, Gemm::RIGHT>(
              sums[strip], descriptor<Gemm::LEFT>(left, strip, k),
              descriptor<Gemm::RIGHT>(right_boxes(at.stage), 0, k), step > 0 || k > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > 0) release(previous, lane);
      epilogue.during(step, left_boxes(at.stage));
    }
    ptx::wgmma_wait<0>();
    release(previous, lane);
#pragma unroll
    for (auto& strip : sums)
#pragma unroll
      for (Patch& patch : strip) ptx::pin(patch);
  }

  DEVICE void release(int stage, int lane) const {
    ptx::sync_warp();
    if (lane < CLUSTER) ptx::arrive(in_block(barrier(EMPTY, stage), lane));
  }

  // Sixteen of K, from `box` on. Its fields count 16 bytes: the address, the distance between boxes
  // (which only MN-major operands use), the distance between groups of eight rows, and the swizzle.
  template <Major MAJOR>
  static DEVICE u64 descriptor(u32 boxes, int box, int k) {
    constexpr u64 SWIZZLE_128B = 1;
    constexpr u64 HIGH = SWIZZLE_128B << 30 | 8 * ROW_BYTES / 16;
    const u32 address = (boxes & 0x3ffff) / 16;  // in a cluster, upper bits name the block
    const u32 offset = (box * BOX_BYTES + k * (MAJOR == Major::K ? 2 : ROW_BYTES)) / 16;
    return HIGH << 32 | (address + offset + (BOX_BYTES / 16 << 16));
  }

  const Op& op;
  const u32 shared;
  const int rank;
};
