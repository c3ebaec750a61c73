// Tensors in global memory, as arguments.py packs them.
//
// Through a tensor map or through pointers, a load gives zeros and a store does nothing beyond the
// edge of an expert's rows or of its weight. That is what makes ragged counts safe without padding.
#pragma once

#include "layout.cuh"

// What is left of a matrix from some row and column on. It may be empty.
template <class T>
struct View {
  const TensorMap* map;
  Coordinates corner;
  T* origin;
  int rows, columns, stride;

  DEVICE View from(int row, int column) const {
    return {map,
            {corner.x + column, corner.y + row, corner.z, corner.w},
            pointer(row, column),
            rows - row,
            columns - column,
            stride};
  }
  DEVICE T* pointer(int row, int column) const { return origin + i64(row) * stride + column; }
  DEVICE bool contains(int row, int column) const { return row < rows && column < columns; }
};

// The same, of rows that lie among the tokens. No tensor map can express it.
template <class T>
struct GatheredView {
  const int* source;
  T* origin;
  int rows, columns, stride;

  DEVICE GatheredView from(int row, int column) const {
    return {source + row, origin + column, rows - row, columns - column, stride};
  }
  DEVICE int token(int row) const { return has_row(row) ? ptx::load(source + row) : 0; }
  DEVICE T* pointer(int row, int column) const {
    return origin + i64(token(row)) * stride + column;
  }
  DEVICE bool has_row(int row) const { return row < rows; }
  DEVICE bool contains(int row, int column) const { return has_row(row) && column < columns; }
};

// A row for each token.
template <class T>
struct RowMatrix {
  TensorMap map;
  T* base;
  int columns, stride;
  const int* source;  // each row's place in `base`, for a kernel that gathers

  // One map clips at any expert's last row. Its y ends at REACH, so we start `size` short of that;
  // z steps forward by rows, and w steps back by REACH rows.
  DEVICE View<T> rows(int start, int size) const {
    constexpr int REACH = 1 << 30;
    const Coordinates corner = {0, REACH - size, start + size, REACH};
    return {&map, corner, base + i64(start) * stride, size, columns, stride};
  }

  template <bool GATHERED>
  DEVICE auto operand(int start, int size) const {
    if constexpr (GATHERED)
      return GatheredView<T>{source + start, base, size, columns, stride};
    else
      return rows(start, size);
  }
};

// A matrix for each expert, `slots[expert] * step` elements after `base`.
template <class T>
struct ExpertMatrices {
  TensorMap map;
  T* base;
  const i64* slots;
  i64 step;
  int rows, columns;

  DEVICE int slot(int expert) const { return base ? int(ptx::load(slots + expert)) : 0; }
  DEVICE View<T> in(int slot) const {
    return {&map, {0, 0, slot, 0}, base + slot * step, rows, columns, columns};
  }
};

// A vector for each expert, `distances[expert]` bytes after `base`, or none at all.
struct ExpertVectors {
  char* base;
  const i64* distances;

  DEVICE void* of(int expert) const {
    return base ? base + ptx::load(distances + expert) : nullptr;
  }
};

// Starts copying ROWS swizzled rows. Each of COPIERS threads calls this.
template <int ROWS, int COPIERS, template <class> class AnyView, class T>
DEVICE void copy_rows(u32 to, const AnyView<T>& from, int thread) {
  const int chunk = thread % 8, column = chunk * 16 / sizeof(T);
  // Each gathered row in flight takes registers for its address, and there are few to spare.
  constexpr int UNROLL = SAME<AnyView<T>, View<T>> ? ROWS : 1;
#pragma unroll UNROLL
  for (int first = 0; first < ROWS; first += COPIERS / 8) {
    const int row = first + thread / 8;
    ptx::copy_async(swizzled(to, row, chunk), from.pointer(row, column),
                    from.contains(row, column));
  }
}

// One thread's share of ROWS gathered rows that are BOXES wide: the same chunk of each box, in
// every eighth row. It holds those rows' tokens, so a row's address is one multiply-add, and all
// else is a constant offset.
template <int ROWS, int BOXES, int COPIERS>
class GatheredShare {
  static_assert(COPIERS == 8 * 8, "rows eight apart have the same swizzle");
  u32 tokens[ROWS / 8];

 public:
  template <class T>
  DEVICE GatheredShare(const GatheredView<T>& from, u32 thread) {
    const GatheredView<T> mine = from.from(thread / 8, 0);
#pragma unroll
    for (int i = 0; i < ROWS / 8; ++i) tokens[i] = mine.token(8 * i);
  }

  // Starts the copies. `from` has the rows that this was made with, from any column on.
  template <class T>
  DEVICE void copy(u32 to, const GatheredView<T>& from, u32 thread) const {
    const GatheredView<T> mine = from.from(thread / 8, thread % 8 * 16 / sizeof(T));
    const u32 first = swizzled(to, thread / 8, thread % 8), pitch = from.stride * sizeof(T);
#pragma unroll
    for (int i = 0; i < ROWS / 8; ++i) {
      const char* const row = reinterpret_cast<const char*>(mine.origin) + u64(tokens[i]) * pitch;
#pragma unroll
      for (int box = 0; box < BOXES; ++box)
        ptx::copy_async(first + 8 * i * ROW_BYTES + box * BOX_BYTES, row + box * ROW_BYTES,
                        mine.contains(8 * i, box * BOX));
    }
  }
};
