"""The check that a backend passes before a GPU trusts it. Its process is real; the GPU is not."""

import re
import subprocess
import time
from unittest import mock

import psutil
import pytest
import torch

from moe_plugin import backends, installed
from moe_plugin.backends import select_backend, shared_engine
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.gpu import self_check, trial
from moe_plugin.backends.gpu.trial import difference_in_kernels
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.backends.torch.fp8 import TorchFp8Kernels
from moe_plugin.backends.torch.kernels import TorchKernels
from tests.support import exhaustive, faulty_backends
from tests.support.cases import (
    DEVICE,
    VARIANTS,
    check_step,
    engine_of,
    make_batch,
    make_layer,
    variant_selected,
)

CLAMPED = Activation.named("quick_geglu", clamp=1.0, linear_offset=1.0)
PROBLEM = Problem(8, 64, 64, CLAMPED, torch.bfloat16, torch.device("cpu"))


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    facts = ["GPU-1", "driver 1"]
    monkeypatch.setenv("MOE_PLUGIN_CACHE", str(tmp_path))
    monkeypatch.delenv("MOE_PLUGIN_SELF_CHECK")
    monkeypatch.setattr(self_check, "_machine", lambda device: tuple(facts))
    shared_engine.cache_clear()
    yield facts
    shared_engine.cache_clear()


def failure_of(load, problem=PROBLEM):
    return self_check.failure_apart("cuda", load, faulty_backends.sound(problem, True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", [*map(exhaustive, VARIANTS[1:3]), "cuda_sm90", exhaustive("cuda_sm80")]
)
def test_the_real_kernels_pass(variant):
    with variant_selected(variant) as name:
        kernels = backends._LOADERS[name](PROBLEM._replace(device=DEVICE), True)
        assert difference_in_kernels(kernels) == ""


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["cuda_sm90", "triton_descriptors"])
@pytest.mark.parametrize(
    "activation", [("situ_glu",), ("post_clamp_swiglu", 1.0), ("tanh_geglu",)], ids=str
)
def test_the_real_kernels_pass_with_other_activations(variant, activation):
    problem = PROBLEM._replace(device=DEVICE, activation=Activation.named(*activation))
    with variant_selected(variant) as name:
        assert difference_in_kernels(backends._LOADERS[name](problem, True)) == ""


FP8_PROBLEM = PROBLEM._replace(device=DEVICE, fp8=Recipe.named("blockwise_hybrid"))


@pytest.mark.exhaustive
def test_the_fp8_kernels_pass(monkeypatch):
    if DEVICE.type != "cuda":  # the interpreter has no pipeline to fill
        monkeypatch.setattr(trial, "_FP8", trial._PLAIN)
    with variant_selected("triton"):
        assert difference_in_kernels(backends._LOADERS["triton"](FP8_PROBLEM, True)) == ""


@pytest.mark.slow
def test_one_lost_fragment_fails_in_fp8():
    class Losing(TorchFp8Kernels):
        def wgrad(self, *arguments):
            super().wgrad(*arguments)
            arguments[-1].weight.tensors[0, 16:32, :8] = 0

    assert re.match("dW2 differs .* in 2 patches", difference_in_kernels(Losing(FP8_PROBLEM)))


def test_a_sort_that_loses_an_underflowed_probabilitys_slot_fails():
    class Losing(TorchKernels):
        def sort(self, routing, probs, num_experts):
            if routing.top_k:
                routing = routing._replace(indices=routing.indices & (probs != 0))
            return super().sort(routing, probs, num_experts)

    assert difference_in_kernels(Losing(PROBLEM)).startswith("the sort of a routing map differs")


@pytest.mark.parametrize("variant", ["cuda_sm90", "triton_descriptors"])
def test_resized_kernels_and_their_original_each_keep_their_own_sizes(variant):
    """Kernels that mix the two would launch out of bounds."""
    with variant_selected(variant) as name:
        real, small = make_layer(name, 5, 24, 16), make_layer(name, 2, 16, 8)
        check_step(real, make_batch(real, [1, 0, 3, 2, 9]))
        resized = engine_of(real).kernels.resized(engine_of(small).problem, num_sms=1)
        small._graphs = SixGemms(name, resized)
        check_step(small, make_batch(small, [4, 3]))
        real.zero_grad()
        check_step(real, make_batch(real, [1, 0, 3, 2, 9]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "fp8"), [("cuda", None), ("triton", None), ("triton", "blockwise")]
)
def test_this_gpu_passes_in_a_process_of_its_own(name, fp8, tmp_path, caplog):
    problem = Problem(8, 2048, 768, CLAMPED, torch.bfloat16, DEVICE, Recipe.named(fp8))
    try:
        backends._LOADERS[name](problem, True)
    except backends.UnavailableError as reason:
        pytest.skip(f"{name} {reason}")
    assert select_backend(name, problem).name == name
    assert list(tmp_path.glob(f"verdict-{name}-*"))
    assert name != "cuda" or list(tmp_path.glob("gather-cuda-*"))
    assert "fused gather failed" not in caplog.text


def test_a_nan_fails():
    assert difference_in_kernels(faulty_backends.not_a_number(PROBLEM, True)).startswith(
        "dx differs"
    )


@pytest.mark.slow
def test_a_pass_is_cached_by_device_driver_kernels_and_dtype(machine):
    assert failure_of(faulty_backends.sound) is None
    with mock.patch.object(self_check, "_run_trial", return_value=b"") as trials:
        failure_of(faulty_backends.sound)
        assert trials.call_count == 0
        for index in range(2):
            machine[index] += " replaced"
            failure_of(faulty_backends.sound)
        with mock.patch.object(self_check.cache, "digest_of_sources", return_value="edited"):
            failure_of(faulty_backends.sound)
        failure_of(faulty_backends.sound, PROBLEM._replace(dtype=torch.float16))
        failure_of(faulty_backends.sound, PROBLEM._replace(fp8=Recipe.named("blockwise")))
        assert trials.call_count == 5


@pytest.mark.slow
def test_one_wrong_element_fails_and_the_verdict_is_cached(tmp_path):
    failure = failure_of(faulty_backends.one_wrong_gradient)
    [entry] = tmp_path.iterdir()
    assert re.match(f"dW1 differs .* delete {entry}", failure)
    assert failure_of(faulty_backends.sound) == failure


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (faulty_backends.raises, "status 1: RuntimeError: CUDA error: an illegal memory"),
        exhaustive(faulty_backends.crashes, "status -9"),
        (faulty_backends.hangs, "did not finish in 0.5 seconds"),
    ],
)
@pytest.mark.slow
def test_a_fault_stays_in_its_process(load, reason, tmp_path, tmp_path_factory, monkeypatch):
    reached = tmp_path_factory.mktemp("hang") / "reached"

    class TimedFromTheHang(subprocess.Popen):
        """Or the limit would run out while it still imports torch."""

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            while not reached.exists() and self.poll() is None:
                time.sleep(0.02)

    monkeypatch.setenv("HANG_REACHED", str(reached))
    monkeypatch.setattr(subprocess, "Popen", TimedFromTheHang)
    monkeypatch.setattr(self_check, "TIME_LIMIT", 0.5)
    before = set(psutil.Process().children())
    assert reason in failure_of(load)
    assert reached.exists() == (load is faulty_backends.hangs)
    assert set(psutil.Process().children()) <= before
    assert not list(tmp_path.iterdir())  # it may have been the machine's fault


def test_the_switch(monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_SELF_CHECK", "0")
    assert failure_of(faulty_backends.crashes) is None
    monkeypatch.setenv("MOE_PLUGIN_SELF_CHECK", "off")
    message = "MOE_PLUGIN_SELF_CHECK='off' is not supported; use one of '0', '1'"
    with pytest.raises(ValueError, match=message):
        failure_of(faulty_backends.sound)


ON_GPU = PROBLEM._replace(device=torch.device("cuda:3"))


def on_hopper_with(monkeypatch, **loaders):
    monkeypatch.setattr(installed, "capability_of", lambda _: (9, 0))
    monkeypatch.setattr(installed, "installed_te", lambda: installed.Installed(failure="absent"))
    monkeypatch.setattr(self_check.capture, "is_capturing", lambda _: False)
    for name, load in loaders.items():
        monkeypatch.setitem(backends._LOADERS, name, load)


def test_a_trial_that_dies_once_is_run_again(monkeypatch):
    trials = mock.Mock(side_effect=[self_check.CrashError("a stale file handle"), b""])
    monkeypatch.setattr(self_check, "_run_trial", trials)
    assert failure_of(faulty_backends.sound) is None


def test_one_rank_of_many_never_falls_to_torch(monkeypatch):
    on_hopper_with(monkeypatch, cuda=faulty_backends.sound, triton=faulty_backends.sound)
    monkeypatch.setattr(self_check, "_run_trial", mock.Mock(side_effect=self_check.CrashError("x")))
    assert select_backend("auto", ON_GPU).name == "torch"
    shared_engine.cache_clear()
    monkeypatch.setattr(backends.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(backends.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match=r"hold up the others .*self-check.*backend='torch'"):
        select_backend("auto", ON_GPU)
    assert select_backend("torch", ON_GPU).name == "torch"


def test_it_never_runs_in_a_capture(monkeypatch):
    monkeypatch.setattr(self_check.capture, "is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="run a warm-up step before capturing"):
        failure_of(faulty_backends.sound)


def test_auto_warns_and_moves_on_but_a_named_backend_raises(monkeypatch, caplog):
    on_hopper_with(
        monkeypatch, cuda=faulty_backends.one_wrong_gradient, triton=faulty_backends.sound
    )

    def on_the_cpu(load, problem):
        return difference_in_kernels(load(PROBLEM, True)).encode()

    monkeypatch.setattr(self_check, "_run_trial", on_the_cpu)
    assert select_backend("auto", ON_GPU).name == "triton"
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith("The cuda backend failed its self-check on cuda:3: dW1 differs")
    with pytest.raises(ValueError, match=r"backend='cuda' cannot run .*self-check on cuda:3"):
        select_backend("cuda", ON_GPU)
