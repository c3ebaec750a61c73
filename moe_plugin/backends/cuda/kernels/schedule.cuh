// Which tiles a GEMM has, in what order, and which boxes each one multiplies.
//
// Clusters draw tiles from a counter as they become free. That evens out skewed counts and SMs lost
// to communication. One block sums a whole tile, so results do not depend on who drew it.
#pragma once

#include "operands.cuh"
#include "plan.cuh"

struct Tile {
  void* bias;       // the expert's bias or its gradient, or null
  int slot;         // of the expert's weight or its gradient
  int start, size;  // the tokens
  int row, column;  // in the output
  int steps;        // along K; zero when there are no more tiles

  // A tile of tokens has `start` for its row, so that field is free for a `LowRankTerm`.
  DEVICE int factor_slot() const { return row; }
};

struct Schedule {
  Plan* plan;
  int counter, experts;
  int band;  // rows of cluster tiles that are walked together

  // Every cluster draws until it gets `tiles` or more. The last draw leaves the counter at zero.
  DEVICE int draw(int tiles, int clusters) const {
    return ptx::atomic_increment(plan->counters + counter, tiles + clusters - 1);
  }

  // Walks down bands, so that the tiles in flight cover a near-square patch and share L2.
  DEVICE void locate(int index, int tiles_m, int tiles_n, int& m, int& n) const {
    const int first = index / (band * tiles_n) * band, within = index - first * tiles_n;
    const int height = smaller(tiles_m - first, band);
    m = first + within % height;
    n = within / height;
  }
};

// A box of W for left · Wᵀ (MAJOR is K) or left · W (MN). With two HALVES, boxes of gate and up
// alternate, so that a lane gets matching columns of each.
template <Major MAJOR, int HALVES, class Element>
DEVICE View<Element> weight_box(const ExpertMatrices<Element>& weights, int slot, const Tile& tile,
                                int box, int step) {
  const View<Element> weight = weights.in(slot);
  // A box of gate may run on into up. Those columns are never stored.
  const int n = tile.column / HALVES + box / HALVES * BOX + box % HALVES * (weights.rows / HALVES);
  return MAJOR == Major::K ? weight.from(n, step * BOX) : weight.from(step * BOX, n);
}

// LoRA's share of a `TokenGemm`: a second pair of operands, whose steps follow those of the first
// in the same sum. Its K is the rank, and its rows are never gathered.
template <bool PRESENT, class Element, Major RIGHT, int HALVES>
struct LowRankTerm {
  RowMatrix<Element> left;
  ExpertMatrices<Element> factors;

  DEVICE void extend(Tile& tile, int expert) const {
    tile.row = factors.slot(expert);
    tile.steps += ceil_div(left.columns, BOX);
  }

  DEVICE View<Element> left_box(const Tile& tile, int box, int step) const {
    return left.rows(tile.start, tile.size).from(box * BOX, step * BOX);
  }

  DEVICE View<Element> right_box(const Tile& tile, int box, int step) const {
    return weight_box<RIGHT, HALVES>(factors, tile.factor_slot(), tile, box, step);
  }
};

template <class Element, Major RIGHT, int HALVES>
struct LowRankTerm<false, Element, RIGHT, HALVES> {};

// left · Wᵀ (RIGHT is K) or left · W (MN), with a row for each token.
template <class Tiling, class Element, Major RIGHT_, int HALVES = 1>
struct TokenGemm {
  static constexpr Major LEFT = Major::K, RIGHT = RIGHT_;
  RowMatrix<Element> left;
  ExpertMatrices<Element> weights;
  ExpertVectors biases;
  Schedule schedule;
  LowRankTerm<Tiling::LOW_RANK, Element, RIGHT, HALVES> term;  // if empty, it lies in the padding

  DEVICE int weight_steps() const { return ceil_div(left.columns, BOX); }
  DEVICE int row_tiles() const { return ptx::load(&schedule.plan->row_tiles); }
  DEVICE int tiles_m() const { return ceil_div(row_tiles(), Tiling::CLUSTER); }
  DEVICE int tiles_n() const {
    return ceil_div(RIGHT == Major::K ? weights.rows : weights.columns, Tiling::N);
  }
  DEVICE int tiles() const { return tiles_m() * tiles_n(); }

  // A cluster takes consecutive row tiles, of one expert or not. An odd one out gets no rows.
  DEVICE Tile tile(int index, int rank) const {
    int m, n;
    schedule.locate(index, tiles_m(), tiles_n(), m, n);
    const int wanted = m * Tiling::CLUSTER + rank, last = row_tiles() - 1;
    const Span span = ptx::load(schedule.plan->spans() + schedule.experts + smaller(wanted, last));
    const int size = wanted <= last ? span.size : 0, steps = weight_steps();
    Tile tile = {biases.of(span.expert),
                 weights.slot(span.expert),
                 span.start,
                 size,
                 0,
                 n * Tiling::N,
                 steps};
    if constexpr (Tiling::LOW_RANK) term.extend(tile, span.expert);
    return tile;
  }

  DEVICE auto left_box(const Tile& tile, int box, int step) const {
    return left.template operand<Tiling::GATHER == Gather::LEFT>(tile.start, tile.size)
        .from(box * BOX, step * BOX);
  }

  DEVICE View<Element> right_box(const Tile& tile, int box, int step) const {
    return weight_box<RIGHT, HALVES>(weights, tile.slot, tile, box, step);
  }
};

// leftᵀ · right, summed over each expert's tokens. The largest experts go first.
template <class Tiling, class Element, class Grad>
struct WeightGemm {
  static constexpr Major LEFT = Major::MN, RIGHT = Major::MN;
  RowMatrix<Element> left, right;
  ExpertMatrices<Grad> grads;  // with none, only the first column of tiles runs, for the bias
  ExpertVectors bias_grads;
  Schedule schedule;
  int skips_empty_experts;

  DEVICE int tiles_m() const { return ceil_div(left.columns, TILE_M * Tiling::CLUSTER); }
  DEVICE int tiles_n() const { return grads.base ? ceil_div(right.columns, Tiling::N) : 1; }
  DEVICE int tiles() const {
    const int busy = ptx::load(&schedule.plan->busy_experts);
    return (skips_empty_experts ? busy : schedule.experts) * tiles_m() * tiles_n();
  }

  DEVICE Tile tile(int index, int rank) const {
    const int per_expert = tiles_m() * tiles_n();
    const Span span = ptx::load(schedule.plan->spans() + index / per_expert);
    int m, n;
    schedule.locate(index % per_expert, tiles_m(), tiles_n(), m, n);
    // An empty expert takes one step over zeros, so the pipeline has no special case.
    const int row = (m * Tiling::CLUSTER + rank) * TILE_M;
    const int steps = span.size ? ceil_div(span.size, BOX) : 1;
    return {bias_grads.of(span.expert),
            grads.slot(span.expert),
            span.start,
            span.size,
            row,
            n * Tiling::N,
            steps};
  }

  DEVICE auto left_box(const Tile& tile, int box, int step) const {
    return left.template operand<Tiling::GATHER == Gather::LEFT>(tile.start, tile.size)
        .from(step * BOX, tile.row + box * BOX);
  }

  DEVICE auto right_box(const Tile& tile, int box, int step) const {
    return right.template operand<Tiling::GATHER == Gather::RIGHT>(tile.start, tile.size)
        .from(step * BOX, tile.column + box * BOX);
  }
};

// Passes a struct through shared memory. `store` is given each word's offset and value.
template <class T, class Store>
DEVICE void write_words(const T& value, Store store) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32 i = 0; i < sizeof(T) / 4; ++i) store(4 * i, words[i]);
}

template <class T>
DEVICE T read_words(u32 address) {
  u32 words[sizeof(T) / 4];
#pragma unroll
  for (u32 i = 0; i < sizeof(T) / 4; ++i) words[i] = ptx::load_shared(address + 4 * i);
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}
