// y = a · W2ᵀ + p * b2 (RIGHT is K) or dx = dh · W1 (MN), with zeros in the padding rows.
// With a LoRA factor in the place of W2, it is also `narrow`.
#pragma once

#include "epilogue.cuh"

template <class Tiling_, class Element_, class Probs, Major RIGHT>
struct Linear {
  using Tiling = Tiling_;
  using Element = Element_;
  static constexpr int INPUT_BUFFERS = 0;

  TokenGemm<Tiling, Element, RIGHT> gemm;
  RowMatrix<Element> out;
  const Probs* probs;
  int rows;

  struct Epilogue;
};

template <class Tiling, class Element, class Probs, Major RIGHT>
struct Linear<Tiling, Element, Probs, RIGHT>::Epilogue : EpilogueBase<Linear> {
  using Base = EpilogueBase<Linear>;
  using Base::op, Base::tile, Base::place, Base::staging;

  RowValues<Tiling, Probs> p;
  ColumnValues<Element> bias[Tiling::PATCHES];

  DEVICE bool has_bias() const { return RIGHT == Major::K && tile.bias; }

  DEVICE void begin() {
    if (!has_bias()) return;
    p.load(op.probs, tile, place);
#pragma unroll
    for (int j = 0; j < Tiling::PATCHES; ++j) {
      const int first = this->column() + j * BOX;
      bias[j].load(static_cast<Element*>(tile.bias), first, op.out.columns, place.lane);
    }
  }

  DEVICE void finish(typename Tiling::Sums& sums) {
#pragma unroll
    for (int n = 0; n < Base::ALL_PATCHES; ++n) {
      const int strip = n / Tiling::PATCHES, j = n % Tiling::PATCHES;
      Patch& y = sums[strip][j];
      if (has_bias()) {
        const Patch b = bias[j].spread(place.lane);
#pragma unroll
        for (int i = 0; i < 32; ++i) y.at[i] += p.of(strip, i) * b.at[i];
      }
      staging.store(this->nth_patch(op.out, n), y);
    }
  }

  static DEVICE void after_tiles(const Linear& op, int thread, int threads) {
    const i64 live = ptx::load(&op.gemm.schedule.plan->live_rows), per_row = op.out.columns / 8;
    Words* const out = reinterpret_cast<Words*>(op.out.base);
    for (i64 i = live * per_row + thread; i < op.rows * per_row; i += threads)
      ptx::store(out + i, Words{});
  }
};
