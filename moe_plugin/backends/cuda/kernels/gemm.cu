// A grouped GEMM. kernel.py defines NAME, OP, MAIN_LOOP, THREADS, BLOCKS_PER_CLUSTER and
// SHARED_BYTES.
#include "ampere.cuh"
#include "fc1_forward.cuh"
#include "fc2_dgrad.cuh"
#include "hopper.cuh"
#include "linear.cuh"
#include "wgrad.cuh"

using Arguments = OP;
using MainLoop = MAIN_LOOP<Arguments>;
static_assert(MainLoop::NUM_THREADS == THREADS && MainLoop::NUM_SHARED_BYTES <= SHARED_BYTES);
static_assert(Arguments::Tiling::CLUSTER == BLOCKS_PER_CLUSTER);

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if BLOCKS_PER_CLUSTER > 1
    __cluster_dims__(BLOCKS_PER_CLUSTER, 1, 1)
#endif
        NAME(const __grid_constant__ Arguments arguments) {
  MainLoop(arguments).run();
}
