// Every instruction that C++ cannot say, with no logic. The CPU emulator replaces this file alone.
// Shared memory is reached only through here, by 32-bit addresses.
#pragma once

#include "types.cuh"

namespace ptx {

// ---- Threads

DEVICE int thread() { return threadIdx.x; }
DEVICE int block() { return blockIdx.x; }
DEVICE int blocks() { return gridDim.x; }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }

// `value` as `lane` has it. The whole warp takes part.
template <class T>
DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

// Adds one, or wraps to zero from `last`, and returns what was there.
DEVICE u32 atomic_increment(u32* counter, u32 last) { return atomicInc(counter, last); }

// A device-side assertion, which `NDEBUG` does not remove. If it fails, the driver prints the
// message, and the host's next synchronisation raises.
DEVICE void require(bool holds, const char* message) {
  if (!holds) __assertfail(message, "moe_plugin", 0, "cuda backend", sizeof(char));
}

// ---- Arithmetic

DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds to nearest even.
template <class T>
DEVICE u32 pack(float low, float high) {
  u32 word;
  if constexpr (SAME<T, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <class T>
DEVICE Floats unpack(u32 word) {
  if constexpr (SAME<T, bf16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  } else {
    Floats pair;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(pair.low), "=f"(pair.high)
        : "r"(word));
    return pair;
  }
}

// ---- Global memory

template <class T>
DEVICE T load(const T* from) {
  return *from;
}

template <class T>
DEVICE void store(T* to, T value) {
  *to = value;
}

// ---- Shared memory

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

DEVICE u32 load_shared(u32 from) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

DEVICE Words load_shared_words(u32 from) {
  Words w;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
               : "r"(from)
               : "memory");
  return w;
}

DEVICE void store_shared(u32 to, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

DEVICE void store_shared(u32 to, Floats pair) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(pair.low), "f"(pair.high)
               : "memory");
}

// Four 8 x 8 matrices. Lane l names row l % 8 of matrix l / 8.
template <bool TRANSPOSE>
DEVICE Words load_matrices(u32 row) {
  Words w;
#define LDMATRIX(trans)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])                \
               : "r"(row)                                                                  \
               : "memory")
  if constexpr (TRANSPOSE)
    LDMATRIX(".trans");
  else
    LDMATRIX("");
#undef LDMATRIX
  return w;
}

// ---- sm_80: asynchronous copies and warp-wide products

// Sixteen bytes or, if not `valid`, zeros with no read.
DEVICE void copy_async(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// sums[0..3] += a (16 x 16) · b (16 x 8)
template <class T>
DEVICE void mma(float* sums, Words a, u32 b0, u32 b1) {
#define MMA(types)                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (SAME<T, bf16>)
    MMA("bf16.bf16");
  else
    MMA("f16.f16");
#undef MMA
}

// ---- sm_90a: warps and clusters

// True in one lane of the whole warp, always the same one.
DEVICE bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in another block of the cluster.
DEVICE u32 in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void store_cluster(u32 to, u32 word) {
  asm volatile("st.shared::cluster.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

DEVICE void store_matrices(u32 row, Words w) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(w.at[0]), "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3])
               : "memory");
}

// ---- sm_90a: mbarriers

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// On a barrier of any block in the cluster.
DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Also shows this thread's stores to those, in any block, that `wait_acquiring` the barrier.
DEVICE void arrive_releasing(u32 barrier) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier)
               : "memory");
}

// Arrives once this thread's `copy_async`s have landed. It is one of the arrivals that are
// expected.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

#define WAIT(semantics)                                                         \
  asm volatile("{ .reg .pred p; retry: mbarrier.try_wait.parity" semantics      \
               ".shared::cta.b64 p, [%0], %1; @!p bra retry; }" ::"r"(barrier), \
               "r"(parity)                                                      \
               : "memory")
// Until the phase of this parity is over. On a new barrier, that of parity 1 is.
DEVICE void wait(u32 barrier, int parity) { WAIT(""); }
DEVICE void wait_acquiring(u32 barrier, int parity) { WAIT(".acquire.cluster"); }
#undef WAIT

// ---- sm_90a: the copy engine (TMA)

#define BOX_AT "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)

DEVICE void tma_load(u32 to, const TensorMap* map, Coordinates at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%5], [%0, {%1, %2, %3, %4}], [%6];" ::BOX_AT,
      "r"(to), "r"(barrier)
      : "memory");
}

// To the same place, and the same barrier, in each block of the mask.
DEVICE void tma_multicast(u32 to, const TensorMap* map, Coordinates at, u32 barrier,
                          unsigned short mask) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%5], [%0, {%1, %2, %3, %4}], [%6], %7;" ::BOX_AT,
      "r"(to), "r"(barrier), "h"(mask)
      : "memory");
}

DEVICE void tma_prefetch(const TensorMap* map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::BOX_AT);
}

DEVICE void tma_store(const TensorMap* map, Coordinates at, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group "
      "[%0, {%1, %2, %3, %4}], [%5];" ::BOX_AT,
      "r"(from)
      : "memory");
}

DEVICE void tma_add(const TensorMap* map, Coordinates at, u32 from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group "
      "[%0, {%1, %2, %3, %4}], [%5];" ::BOX_AT,
      "r"(from)
      : "memory");
}

#undef BOX_AT

DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but PENDING of this thread's groups of stores have read their shared memory.
template <int PENDING>
DEVICE void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Shows this thread's stores in shared memory to the copy engine.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- sm_90a: warpgroup-wide products

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// No instruction. It keeps the compiler from reading the sums before the wait that precedes this.
DEVICE void pin(Patch& sums) {
#pragma unroll
  for (float& sum : sums.at) asm volatile("" : "+f"(sum)::"memory");
}

// sums = (accumulate ? sums : 0) + a (64 x 16) · b (16 x 64 * PATCHES), from two descriptors.
template <class T, Major A, Major B, int PATCHES>
DEVICE void wgmma(Patch (&sums)[PATCHES], u64 a, u64 b, bool accumulate) {
#define TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define FIRST_60 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define FIRST_90 FIRST_60 TEN(6) TEN(7) TEN(8)
#define FIRST_120 FIRST_90 TEN(9) TEN(10) TEN(11)
#define FOUR(p, i) "+f"(p.at[i]), "+f"(p.at[i + 1]), "+f"(p.at[i + 2]), "+f"(p.at[i + 3])
#define SUMS(p)                                                                           \
  FOUR(p, 0), FOUR(p, 4), FOUR(p, 8), FOUR(p, 12), FOUR(p, 16), FOUR(p, 20), FOUR(p, 24), \
      FOUR(p, 28)
#define WGMMA_OF(type, n, registers, descriptors, flag, majors, ...)                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" n \
               "k16.f32" type type " {" registers "}, " descriptors ", p, 1, 1, " majors "; }"   \
               : __VA_ARGS__                                                                     \
               : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(A == Major::MN)),                 \
                 "n"(int(B == Major::MN)))
#define WGMMA(...)                  \
  if constexpr (SAME<T, bf16>)      \
    WGMMA_OF(".bf16", __VA_ARGS__); \
  else                              \
    WGMMA_OF(".f16", __VA_ARGS__)

  static_assert(2 <= PATCHES && PATCHES <= 4);
  if constexpr (PATCHES == 2) {
    WGMMA("128", FIRST_60 ",%60,%61,%62,%63", "%64, %65", "%66", "%67, %68", SUMS(sums[0]),
          SUMS(sums[1]));
  } else if constexpr (PATCHES == 3) {
    WGMMA("192", FIRST_90 ",%90,%91,%92,%93,%94,%95", "%96, %97", "%98", "%99, %100", SUMS(sums[0]),
          SUMS(sums[1]), SUMS(sums[2]));
  } else {
    WGMMA("256", FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127", "%128, %129", "%130",
          "%131, %132", SUMS(sums[0]), SUMS(sums[1]), SUMS(sums[2]), SUMS(sums[3]));
  }
}

}  // namespace ptx
