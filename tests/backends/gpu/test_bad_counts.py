"""Counts on a GPU, which the host cannot check without waiting for them."""

import os
import subprocess
import sys

import pytest
import torch

from moe_plugin.backends.cuda.compiler import compiled
from moe_plugin.backends.cuda.kernel import PLAN
from tests.emulator.gpu import emulated_gpu
from tests.support.cases import (
    DEVICE,
    assert_matches,
    engine_of,
    expected,
    make_batch,
    make_layer,
    poisoned_allocations,
    results,
)
from tests.support.training import ROOT

ROWS = 12
NEGATIVE, TOO_MANY = "must not be negative", "must not sum to more than the rows"
# The counts, what the assertion says, and the counts that the kernels are left with.
BAD_COUNTS = [
    ([5, -3, 4, 2], NEGATIVE, [5, 0, 4, 2]),
    ([1, 2, 3, -(2**32)], NEGATIVE, [1, 2, 3, 0]),
    ([3, 3, 3, 4], TOO_MANY, [3, 3, 3, 3]),
    ([8, 8, 8, 8], TOO_MANY, [8, 4, 0, 0]),
    ([2**32, 0, 0, 0], TOO_MANY, [12, 0, 0, 0]),
    ([1, 2**62, 2**62, 1], TOO_MANY, [1, 11, 0, 0]),
]
KERNELS = [("cuda", None), ("triton", None), ("triton", "blockwise")]

without_a_gpu = pytest.mark.skipif(
    DEVICE.type == "cuda", reason="a failed assertion would ruin this process's CUDA context"
)


@without_a_gpu
@pytest.mark.parametrize(("name", "fp8"), KERNELS)
def test_bad_counts_fail_an_assertion_and_good_ones_pass(name, fp8):
    with emulated_gpu("sm_90"):
        kernels = engine_of(make_layer(name, fp8=fp8)).kernels
        for counts, message, _ in BAD_COUNTS:
            with pytest.raises(Exception, match=f"tokens_per_expert {message}"):
                kernels.group(torch.tensor(counts), ROWS)
        with pytest.raises(Exception, match=TOO_MANY):
            kernels.group(torch.tensor([0, 1, 0, 0]), 0)
        for counts, rows in (([0, 12, 0, 0], ROWS), ([1, 0, 2, 3], ROWS), ([0, 0, 0, 0], 0)):
            assert kernels.group(torch.tensor(counts), rows).counts.tolist() == counts


@without_a_gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_one_bad_count_among_many_experts(name):
    with emulated_gpu("sm_90"):
        kernels = engine_of(make_layer(name, experts=70, hidden=8, ffn=8)).kernels
        counts = torch.ones(70, dtype=torch.int64)
        with pytest.raises(Exception, match=TOO_MANY):
            kernels.group(counts, 69)
        counts[37] = -1
        with pytest.raises(Exception, match=NEGATIVE):
            kernels.group(counts, 70)


@without_a_gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_kernels_that_ran_on_would_stay_within_their_buffers(name, monkeypatch):
    from moe_plugin.backends.triton.kernels import schedule

    monkeypatch.setattr(schedule, "assert_valid_count", lambda *_: None)
    with emulated_gpu("sm_90") as device, poisoned_allocations():
        device.stops_at_assertions = False
        layer = make_layer(name)
        kernels = engine_of(layer).kernels
        group = kernels.group
        for counts, _, clamped in BAD_COUNTS:
            assert group(torch.tensor(counts), ROWS).counts.tolist() == clamped

        # The bad counts enter below the host's check, as they would if they were on a GPU.
        monkeypatch.setattr(
            kernels, "group", lambda _, n: group(torch.tensor([8, -3, 2**62, 1]), n)
        )
        batch = make_batch(layer, [8, 0, 4, 0])
        assert_matches(results(layer, batch), expected(layer, batch), batch.x.dtype)


def test_the_torch_backend_reads_the_counts_and_raises():
    kernels = engine_of(make_layer("torch")).kernels
    for counts, _, _ in BAD_COUNTS:
        with pytest.raises(ValueError, match=r"cannot be negative|but x has 12 rows"):
            kernels.group(torch.tensor(counts, device=DEVICE), ROWS)


def test_the_compiled_cuda_kernel_has_the_assertions():
    cubin = compiled(PLAN, "sm_90").cubin
    assert all(text.encode() in cubin for text in ("__assertfail", NEGATIVE, TOO_MANY))


COMPILE_WITH_TRITON = """
import sys, torch
from scripts.kernel_report.triton_kernels import compiling_kernels
from moe_plugin.bench.shapes import SHAPES

problem = SHAPES["qwen3-30b"].problem(torch.bfloat16, torch.device("meta"))
counts = torch.empty(problem.num_experts, dtype=torch.int64, device="meta")
compiled = []
compiling_kernels(problem, "sm_90", compiled).group(counts, 100)
[(_, kernel)] = compiled
sys.stdout.buffer.write(kernel.asm["cubin"])
"""


@pytest.mark.slow
def test_the_compiled_triton_kernel_has_the_assertions_without_triton_debug():
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEBUG": "0"}
    command = [sys.executable, "-c", COMPILE_WITH_TRITON]
    cubin = subprocess.check_output(command, env=environment, cwd=ROOT)
    assert all(text.encode() in cubin for text in ("__assertfail", NEGATIVE, TOO_MANY))
    assert b"overflow" not in cubin


STEP_ON_A_GPU = """
import sys, torch
from tests.support.cases import make_batch, make_layer

layer = make_layer(sys.argv[1], dtype=torch.bfloat16, fp8=sys.argv[2] or None)
batch = make_batch(layer, [3, 3, 3, 3])
batch.forward(layer)
torch.cuda.synchronize()
batch.counts += 1
torch.cuda.set_sync_debug_mode("error")
batch.forward(layer)
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "fp8"), KERNELS)
def test_bad_counts_stop_a_gpu(name, fp8):
    if (fp8 or name == "cuda") and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this case is for Hopper")
    command = [sys.executable, "-c", STEP_ON_A_GPU, name, fp8 or ""]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0
    assert f"tokens_per_expert {TOO_MANY}" in done.stdout + done.stderr
    assert "synchronizing CUDA operation" not in done.stderr
