// The stable sort of the slots by expert, as gpu/sorting.py describes it. NAME says which kernel.
//
// The host never sees the routing, so these kernels assert that it is valid. They also drop what is
// not, so that staying within the buffers does not depend on how soon an assertion stops the GPU.
#include "vectors.cuh"

constexpr int WARPS = THREADS / WARP;

struct Arguments {
  const unsigned char* routing_map;
  i64* indices;
  PROBS *by_token, *by_row;
  int *slots, *source;
  i64* counts;
  int* runs;
  int experts, top_k, tokens, chunk, most_rows;
};

template <class T>
DEVICE bool is_zero(T value) {
  if constexpr (sizeof(T) == 2)
    return !(value.bits & 0x7fff);
  else
    return value == 0;
}

struct Sums {
  int before, total;
};

// Over the lanes of a warp.
DEVICE Sums scan(int value, int lane) {
  int sum = value;
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int lower = ptx::shuffle(sum, (lane - distance) & (WARP - 1));
    if (lane >= distance) sum += lower;
  }
  return {sum - value, ptx::shuffle(sum, WARP - 1)};
}

// One block's tokens.
struct Chunk : Arguments {
  const int thread = ptx::thread(), lane = thread % WARP, warp = thread / WARP;
  const int first_token = ptx::block() * chunk, end_token = smaller(first_token + chunk, tokens);
  const int first_slot = first_token * top_k, end_slot = end_token * top_k;
  const int keys = experts + 1;

  // Numbers each slot among the chunk's slots of its expert, and counts those.
  DEVICE void count_slots() const {
    if (routing_map)
      for (int token = first_token + warp; token < end_token; token += WARPS) list_experts(token);
    // Shared memory has counters for this many keys. More take further passes.
    constexpr int WINDOW = SHARED_BYTES / 4;
    for (int first_key = 0; first_key < keys; first_key += WINDOW) {
      const int size = smaller(keys - first_key, WINDOW);
      for (int i = thread; i < size; i += THREADS) ptx::store_shared(shared(i), 0u);
      ptx::sync_block();  // for the indices too
      for (int first = first_slot; first < end_slot; first += THREADS)
        number_slots(first, first_key, size);
      for (int i = thread; i < size; i += THREADS)
        ptx::store(sizes_in(ptx::block()) + first_key + i, int(ptx::load_shared(shared(i))));
    }
  }

  // Turns each slot's number into its row.
  DEVICE void place_slots() const {
    int* const starts = sizes_in(ptx::blocks() + ptx::block());
    find_starts(starts);
    for (int slot = first_slot + thread; slot < end_slot; slot += THREADS) {
      const i64 index = ptx::load(indices + slot);
      const int key = key_of(index), token = slot / top_k;
      const int row = ptx::load(starts + key) + ptx::load(slots + slot);
      const bool is_live = key < experts && row < most_rows;
      ptx::store(slots + slot, is_live ? row : -1);
      if (row <= most_rows) {
        ptx::store(source + row, token);
        const i64 place = routing_map ? i64(token) * experts + key : slot;
        if (by_row) ptx::store(by_row + row, is_live ? ptx::load(by_token + place) : PROBS{});
      }
      ptx::require(key < experts || index == -1,
                   "indices must be -1 or one of this layer's experts");
      ptx::require(is_live || key == experts, "most_rows must cover the live slots");
    }
  }

  // `indices` is null unless the result has a column for each expert.
  DEVICE void unsort() const {
    if (indices) {
      for (i64 i = i64(first_token) * experts + thread; i < i64(end_token) * experts; i += THREADS)
        ptx::store(by_token + i, PROBS{});
      ptx::sync_block();
    }
    for (int slot = first_slot + thread; slot < end_slot; slot += THREADS) {
      const int row = ptx::load(slots + slot);
      const PROBS value = row < 0 ? PROBS{} : ptx::load(by_row + row);
      if (!indices)
        ptx::store(by_token + slot, value);
      else if (row >= 0)
        ptx::store(by_token + i64(slot / top_k) * experts + ptx::load(indices + slot), value);
    }
  }

  // A warp writes a token's indices from its row of the map. Each lane has consecutive experts.
  DEVICE void list_experts(int token) const {
    const int share = ceil_div(experts, WARP);
    const i64 row = i64(token) * experts;
    const auto for_each_mark = [&](auto visit) {
      const int end = smaller((lane + 1) * share, experts);
#pragma unroll 4
      for (int expert = lane * share; expert < end; ++expert) {
        // It is read whether marked or not, so that neither load waits for the other.
        const bool has_weight = !by_token || !is_zero(ptx::load(by_token + row + expert));
        if (ptx::load(routing_map + row + expert)) visit(expert, has_weight);
      }
    };
    int my_weighty = 0, my_zeros = 0;
    for_each_mark([&](int, bool has_weight) { my_weighty += has_weight, my_zeros += !has_weight; });
    const Sums weighty = scan(my_weighty, lane), zeros = scan(my_zeros, lane);

    i64* const list = indices + token * top_k;
    int next_weighty = weighty.before, next_zero = weighty.total + zeros.before;
    for_each_mark([&](int expert, bool has_weight) {
      const int slot = has_weight ? next_weighty++ : next_zero++;
      if (slot < top_k) ptx::store(list + slot, i64(expert));
    });
    for (int slot = weighty.total + zeros.total + lane; slot < top_k; slot += WARP)
      ptx::store(list + slot, i64(-1));
    ptx::require(weighty.total <= top_k, "routing_map must give a token at most top_k experts");
  }

  // A slot for each thread. Warps advance the counters in turns, which keeps the sort stable.
  DEVICE void number_slots(int first, int first_key, int size) const {
    const int slot = first + thread;
    const int key = slot < end_slot ? key_of(ptx::load(indices + slot)) - first_key : -1;
    const bool is_counted = 0 <= key && key < size;
    int number = 0, equals = 0;
    for (int other = 0; other < WARP; ++other) {
      const bool is_equal = ptx::shuffle(key, other) == key;
      number += is_equal && other < lane, equals += is_equal;
    }
    const bool is_last = is_counted && number == equals - 1;
    for (int turn = 0; turn < WARPS && first + turn * WARP < end_slot; ++turn) {
      if (turn == warp) {
        if (is_counted) number += ptx::load_shared(shared(key));
        ptx::sync_warp();
        if (is_last) ptx::store_shared(shared(key), u32(number + 1));
      }
      ptx::sync_block();
    }
    if (is_counted) ptx::store(slots + slot, number);
  }

  // A key's run follows all rows of the lower keys, and its own rows from the earlier chunks.
  DEVICE void find_starts(int* starts) const {
    int rows_so_far = 0;
    for (int first_key = 0; first_key < keys; first_key += THREADS) {
      const int key = first_key + thread;
      int earlier = 0, count = 0;
#pragma unroll 16
      for (int other = 0; other < ptx::blocks(); ++other) {
        const int size = load_or_zero<int>(sizes_in(other), key, keys);
        count += size, earlier += other < ptx::block() ? size : 0;
      }
      const Sums in_warp = scan(count, lane);
      if (lane == 0) ptx::store_shared(shared(warp), u32(in_warp.total));
      ptx::sync_block();
      const Sums in_block = scan(lane < WARPS ? ptx::load_shared(shared(lane)) : 0, lane);
      const int lower = rows_so_far + ptx::shuffle(in_block.before, warp) + in_warp.before;
      if (key < keys) ptx::store(starts + key, lower + earlier);
      if (key < experts && ptx::block() == 0) ptx::store(counts + key, i64(count));
      rows_so_far += in_block.total;
      ptx::sync_block();
    }
  }

  DEVICE int key_of(i64 index) const { return 0 <= index && index < experts ? index : experts; }
  DEVICE int* sizes_in(int block) const { return runs + i64(block) * keys; }
  DEVICE static u32 shared(int word) { return ptx::shared_base() + 4 * word; }
};

extern "C" __global__ void __launch_bounds__(THREADS) NAME(const Arguments arguments) {
  Chunk{arguments}.NAME();
}
