"""The emulator's checks that no seeded fault reaches, each on the smallest thing that breaks it."""

from unittest import mock

import pytest
import torch

from moe_plugin.backends.cuda import driver, launch
from moe_plugin.backends.cuda.driver import TensorMap
from moe_plugin.backends.cuda.kernel import Kernel
from tests.emulator.device import KernelFault
from tests.emulator.gpu import emulated_gpu
from tests.support.cases import DEVICE

SOURCE = """
#include <ptx.cuh>
#define NAME tiny
struct Arguments {{ u32* words; }};
void NAME(Arguments arguments) {{
  const u32 shared = ptx::shared_base(), thread = ptx::thread();
  u32* const words = arguments.words;
  {body}
}}
"""


@pytest.fixture
def gpu():
    with emulated_gpu("sm_90"):
        yield driver.driver_for(DEVICE, "sm_90")


def run(gpu, body="", blocks=1, pointers=1, **options):
    """One warp, with 32 words of global memory and 32 of shared."""
    words = torch.zeros(32, dtype=torch.int32)
    kernel = Kernel("tiny", SOURCE.format(body=body), threads=32, shared_bytes=128)
    arguments = launch.Arguments().fields((words,) * pointers)
    gpu.launch(kernel._replace(**options), blocks, arguments.packed())
    return words.tolist()


def test_lanes_exchange_words_across_a_barrier(gpu):
    body = """ptx::store_shared(shared + 4 * thread, thread);
              ptx::sync_warp();
              ptx::store(words + thread, ptx::load_shared(shared + 4 * (31 - thread)));"""
    assert run(gpu, body) == list(reversed(range(32)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ptx::load(words + thread + 1);", "thread 31: ld.global at .* outside every tensor"),
        ("ptx::store((Words*)(words + 1), {});", "st.global at .* is misaligned"),
        ("ptx::store_shared(shared + 128, 0);", "offset 128 is outside the 128 bytes"),
        ("ptx::store_shared(shared + 4, Floats{});", "offset 4 is misaligned"),
        ("ptx::load_shared(shared);", "which nothing has written"),
        ("ptx::store_shared(shared, thread);", "no barrier orders them"),
        ("ptx::store_cluster(ptx::in_block(shared, 1), 0);", "outside the cluster"),
        ("thread ? ptx::sync_warp() : void(ptx::elect());", "while others wait for it at elect"),
        ("if (thread) ptx::sync_warp();", "deadlock:\n  block 0, threads 1 to 31 wait"),
        ("if (!thread) ptx::copy_async(shared, words, true);", "exits with a cp.async in flight"),
        ("ptx::barrier_init(shared, 1); ptx::load_shared(shared);", "races with the mbarrier"),
        ("ptx::barrier_init(shared + 8, 0);", "an mbarrier cannot count 0"),
        (
            "if (!thread) ptx::barrier_init(shared, 1); ptx::sync_warp(); ptx::arrive(shared);",
            "two phases with no wait between them",
        ),
        ("TensorMap blank = {}; ptx::tma_prefetch(&blank, {});", "other than a tensor map"),
    ],
)
def test_a_kernel_faults(gpu, body, message):
    with pytest.raises(KernelFault, match=message):
        run(gpu, body)


@pytest.mark.parametrize("pointers", [0, 9])
def test_arguments_must_fill_the_kernels_struct(gpu, pointers):
    with pytest.raises(KernelFault, match="takes 8 bytes"):
        run(gpu, pointers=pointers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": 0}, "cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"),
        ({"blocks": 3, "cluster": 2}, "cuLaunchKernel failed with CUDA_ERROR_INVALID_CLUSTER_SIZE"),
        ({"shared_bytes": 228 * 1024}, "cuFuncSetAttribute failed with CUDA_ERROR_INVALID_VALUE"),
    ],
    ids=["no blocks", "half a cluster", "too much shared memory"],
)
def test_a_refused_launch_raises(gpu, options, message):
    with pytest.raises(RuntimeError, match=message):
        run(gpu, **options)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_threads_context_is_kept_and_replaced_only_if_it_is_another_gpus(gpu, is_ours):
    driver.cu.contexts.append(current := gpu.context + (not is_ours))
    with mock.patch.object(driver.cu, "cuCtxPushCurrent", wraps=driver.cu.cuCtxPushCurrent) as push:
        run(gpu, body="")
    assert push.called != is_ours
    assert driver.cu.contexts.pop() == current


def test_the_driver_needs_a_context(gpu):
    status, _ = driver.cu.cuModuleLoadData(b"")
    assert status.name == "CUDA_ERROR_INVALID_CONTEXT"


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": 1032}, "the address is a multiple of 16"),
        ({"sizes": (64, 0, 1, 1)}, "sizes are 1 to 2^32"),
        ({"sizes": (64, 2**32 + 1, 1, 1)}, "sizes are 1 to 2^32"),
        ({"strides": (136, 1024, 1024)}, "strides are multiples of 16"),
        ({"strides": (128, 2**40, 1024)}, "strides are under 2^40"),
        ({"strides": (128, 1024)}, "arrays match the rank"),
        ({"box": (64, 257, 1, 1)}, "box sizes are 1 to 256"),
        ({"box": (60, 8, 1, 1)}, "a box's row is a multiple of 16 bytes"),
        ({"dtype": torch.float32}, "a box's row fits the swizzle"),
    ],
    ids=str,
)
def test_a_tensor_map_is_refused(gpu, change, rule, caplog):
    valid = TensorMap(torch.float16, 1024, (64, 8, 1, 1), (128, 1024, 1024), (64, 8, 1, 1))
    assert any(gpu.encode(valid))
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        gpu.encode(valid._replace(**change))
    assert caplog.messages == [f"cuTensorMapEncodeTiled requires that {rule}"]
