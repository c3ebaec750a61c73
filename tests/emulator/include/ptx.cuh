// Takes the place of the kernels' ptx.cuh. The runtime defines what is only declared here.
// Every kernel includes this, so it includes no standard header: they would triple the build time.
#pragma once

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)

#include "types.cuh"

// ---- What NVRTC declares without a header

extern "C" {
void* memcpy(void*, const void*, decltype(sizeof 0)) noexcept;
void* memset(void*, int, decltype(sizeof 0)) noexcept;
float copysignf(float, float) noexcept;
float erff(float) noexcept;
float fabsf(float) noexcept;
}
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

#pragma GCC visibility push(default)

// The instructions whose wrappers are templates, with those parameters as arguments.
namespace emulator {

enum class Type { BF16, F16 };

template <class T>
constexpr Type TYPE = SAME<T, bf16> ? Type::BF16 : Type::F16;

struct Wgmma {
  Type type;
  Major a_major, b_major;
  int n;
  u64 a, b;
  bool accumulate;
  float* sums;
};

u32 shuffle(u32 value, int lane);
u32 pack(Type, float low, float high);
Floats unpack(Type, u32 word);
void check_global(const char* instruction, const void* address, int bytes, int alignment);
Words load_matrices(u32 row, bool transpose);
void copy_wait(int pending);
void mma(Type, float* sums, Words a, u32 b0, u32 b1);
void set_registers(int registers, bool grow);
void tma_wait_read(int pending);
void wgmma(Wgmma);
void wgmma_wait(int pending);

}  // namespace emulator

namespace ptx {

int thread();
int block();
int blocks();
void sync_warp();
void sync_block();
void sync_cluster();
bool elect();
u32 atomic_increment(u32* counter, u32 last);
void require(bool holds, const char* message);

float exp2(float x);
float reciprocal(float x);

u32 shared_base();
u32 in_block(u32 address, int rank);
u32 load_shared(u32 from);
Words load_shared_words(u32 from);
void store_shared(u32 to, u32 word);
void store_shared(u32 to, Floats pair);
void store_cluster(u32 to, u32 word);
void store_matrices(u32 row, Words words);

void barrier_init(u32 barrier, int arrivals);
void arrive(u32 barrier);
void arrive_releasing(u32 barrier);
void arrive_after_copies(u32 barrier);
void arrive_expecting(u32 barrier, int bytes);
void wait(u32 barrier, int parity);
void wait_acquiring(u32 barrier, int parity);

void copy_async(u32 to, const void* from, bool valid);
void copy_commit();
void tma_load(u32 to, const TensorMap* map, Coordinates at, u32 barrier);
void tma_multicast(u32 to, const TensorMap* map, Coordinates at, u32 barrier, unsigned short mask);
void tma_prefetch(const TensorMap* map, Coordinates at);
void tma_store(const TensorMap* map, Coordinates at, u32 from);
void tma_add(const TensorMap* map, Coordinates at, u32 from);
void tma_commit();
void fence_async_proxy();

void wgmma_fence();
void wgmma_commit();

}  // namespace ptx

#pragma GCC visibility pop

namespace ptx {

// Only a relaxed cluster barrier would need this fence, and `sync_cluster` releases.
inline void fence_barrier_init() {}
inline void pin(Patch&) {}

template <class T>
T shuffle(T value, int lane) {
  return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(u32, value), lane));
}

template <class T>
u32 pack(float low, float high) {
  return emulator::pack(emulator::TYPE<T>, low, high);
}

template <class T>
Floats unpack(u32 word) {
  return emulator::unpack(emulator::TYPE<T>, word);
}

template <class T>
T load(const T* from) {
  emulator::check_global("ld.global", from, sizeof(T), alignof(T));
  return *from;
}

template <class T>
void store(T* to, T value) {
  emulator::check_global("st.global", to, sizeof(T), alignof(T));
  *to = value;
}

template <bool TRANSPOSE>
Words load_matrices(u32 row) {
  return emulator::load_matrices(row, TRANSPOSE);
}

template <int PENDING>
void copy_wait() {
  emulator::copy_wait(PENDING);
}

template <class T>
void mma(float* sums, Words a, u32 b0, u32 b1) {
  emulator::mma(emulator::TYPE<T>, sums, a, b0, b1);
}

template <int REGISTERS>
void shrink_registers() {
  emulator::set_registers(REGISTERS, false);
}

template <int REGISTERS>
void grow_registers() {
  emulator::set_registers(REGISTERS, true);
}

template <int PENDING>
void tma_wait_read() {
  emulator::tma_wait_read(PENDING);
}

template <int PENDING>
void wgmma_wait() {
  emulator::wgmma_wait(PENDING);
}

template <class T, Major A, Major B, int PATCHES>
void wgmma(Patch (&sums)[PATCHES], u64 a, u64 b, bool accumulate) {
  emulator::wgmma({emulator::TYPE<T>, A, B, 64 * PATCHES, a, b, accumulate, sums[0].at});
}

}  // namespace ptx
