// From g = dy · W2: dh, the recomputed a, and each warp's share of dp = ⟨g, act(h)⟩ + ⟨dy, b2⟩.
#pragma once

#include "activations.cuh"
#include "epilogue.cuh"

template <class Tiling_, class Element_, class Probs, class Activation>
struct Fc2Dgrad {
  using Tiling = Tiling_;
  using Element = Element_;
  static constexpr int HALVES = Activation::HALVES, INPUT_BUFFERS = HALVES;

  TokenGemm<Tiling, Element, Major::MN> gemm;
  RowMatrix<Element> h[HALVES], dh[HALVES], a;
  const Probs* probs;
  float* dp_partials;  // a row of `rows` for each warp's width of columns
  int rows;
  Activation activation;

  struct Epilogue;
};

template <class Tiling, class Element, class Probs, class Activation>
struct Fc2Dgrad<Tiling, Element, Probs, Activation>::Epilogue : EpilogueBase<Fc2Dgrad> {
  using Base = EpilogueBase<Fc2Dgrad>;
  using Base::op, Base::tile, Base::place, Base::staging, Base::nth_patch, Base::ALL_PATCHES;

  RowValues<Tiling, Probs> p;
  RowDots<Tiling, Element, Major::K, Element> dp;

  DEVICE bool adds_bias_share() const { return tile.bias && this->column() == 0; }
  DEVICE const Element* bias() const { return static_cast<Element*>(tile.bias); }

  DEVICE void begin() {
    p.load(op.probs, tile, place);
    if (adds_bias_share()) dp.begin(bias(), op.gemm.left.columns, place.lane);
  }

  DEVICE void during(int step, u32 left_boxes) {
    // A low-rank term's steps lie beyond the end of the bias, so they add zeros.
    if (adds_bias_share()) dp.add_step(left_boxes, bias(), op.gemm.left.columns, step, place);
    if (const int n = this->piece_to_prefetch(step, ALL_PATCHES); n > 0)
      for (const auto& half : op.h) staging.prefetch(nth_patch(half, n));
  }

  DEVICE void fetch_ahead(int n = 0) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) staging.fetch(half, nth_patch(op.h[half], n));
  }

  DEVICE void finish(typename Tiling::Sums& sums) {
#pragma unroll
    for (int n = 0; n < ALL_PATCHES; ++n)
      finish_patch(n, sums[n / Tiling::PATCHES][n % Tiling::PATCHES]);
    store_dp();
  }

  // h comes and dh leaves 16 columns at a time, and a takes the place of g. Holding more would
  // spill.
  DEVICE void finish_patch(int n, const Patch& g) {
    const int strip = n / Tiling::PATCHES;
    u32 buffers[HALVES] = {staging.acquire()};
    if constexpr (HALVES == 2) buffers[1] = staging.template acquire<1>();

    Patch a, dh[2];
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const Words gate = staging.read(0, fragment),
                  up = HALVES == 2 ? staging.read(1, fragment) : gate;
      if (fragment == FRAGMENTS - 1 && n + 1 < ALL_PATCHES) fetch_ahead(n + 1);
      float shares[2] = {};
#pragma unroll
      for (int i = 8 * fragment; i < 8 * fragment + 8; ++i) {
        const Activated activated =
            op.activation(element_of<Element>(gate, i), element_of<Element>(up, i));
        const float prob = p.of(strip, i), scaled = g.at[i] * prob;
        shares[half_of(i)] += g.at[i] * activated.value;
        a.at[i] = activated.value * prob;
        dh[0].at[i] = scaled * activated.by_gate;
        dh[1].at[i] = scaled * activated.by_up;
      }
      dp.add(strip, shares, place.lane);
      staging.template write<Element>(buffers[0], fragment, dh[0]);
      if constexpr (HALVES == 2) staging.template write<Element>(buffers[1], fragment, dh[1]);
    }
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      staging.send(nth_patch(op.dh[half], n), buffers[half]);
    staging.store(nth_patch(op.a, n), a);
  }

  DEVICE void store_dp() const {
    const i64 partial = this->column() / (Tiling::PATCHES * BOX);
    float* const to = op.dp_partials + partial * op.rows + tile.start;
#pragma unroll
    for (int strip = 0; strip < Tiling::STRIPS; ++strip)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = place.lane_row(strip, half);
        if (place.lane % 4 == 0 && row < tile.size) ptx::store(to + row, dp.sums[strip][half]);
      }
  }
};
