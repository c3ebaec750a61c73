// Copies between tokens and their rows. A thread has 16 bytes of one token, whose slots it walks in
// order. COMBINES says which way.
#include "vectors.cuh"

struct Arguments {
  const Words* from;
  const int* slots;
  Words* to;
  int tokens, top_k, chunks;  // of a token
};

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const Arguments arguments) {
  const auto [from, all_slots, to, tokens, top_k, chunks] = arguments;
  const i64 index = i64(ptx::block()) * THREADS + ptx::thread(), token = index / chunks;
  if (token >= tokens) return;
  const int* const slots = all_slots + token * top_k;
  const int chunk = index - token * chunks;

  if constexpr (COMBINES) {
    float sums[8] = {};
#pragma unroll 4
    for (int slot = 0; slot < top_k; ++slot) {
      const i64 row = ptx::load(slots + slot);
      const Words values = row < 0 ? Words{} : ptx::load(from + row * chunks + chunk);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += element_of<ELEMENT>(values, i);
    }
    Words total;
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] = ptx::pack<ELEMENT>(sums[2 * i], sums[2 * i + 1]);
    ptx::store(to + index, total);
  } else {
    const Words values = ptx::load(from + index);
    for (int slot = 0; slot < top_k; ++slot)
      if (const i64 row = ptx::load(slots + slot); row >= 0)
        ptx::store(to + row * chunks + chunk, values);
  }
}
