"""The choice between the forms of the gather, with emulated kernels and a made-up clock."""

import json
import logging
import pickle
from unittest import mock

import pytest
import torch

from moe_plugin import backends
from moe_plugin.backends import Needs, load_backend
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.cuda import gather_choice
from moe_plugin.backends.cuda.launch import CudaKernels
from moe_plugin.backends.cuda.tiles import built_in_tiles
from moe_plugin.backends.gpu import self_check
from moe_plugin.backends.gpu.trial import difference_in_kernels
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.rows import Gathered
from moe_plugin.bench.shapes import SHAPES
from tests.emulator.gpu import emulated_gpu

PROBLEM = Problem(2, 328, 72, Activation.named("swiglu"), torch.bfloat16, torch.device("cpu"))
ON_GPU = PROBLEM._replace(device=torch.device("cuda:3"))


class Machine:
    """Stands in for a GPU and for the processes that try it."""

    def __init__(self):
        self.name, self.verdict, self.finding = "GPU-1", "", (10.0, 9.0, "")
        self.checks = self.timings = 0

    def run_apart(self, trial, load, problem, seconds):
        if pickle.loads(pickle.dumps(trial)) is difference_in_kernels:
            self.checks += 1
            return self.verdict.encode()
        self.timings += 1
        if isinstance(self.finding, Exception):
            raise self.finding
        return json.dumps(self.finding).encode()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def load(problem, named):
        return CudaKernels(problem, built_in_tiles("sm_90", problem.activation), 132, driver=None)

    machine = Machine()
    monkeypatch.setenv("MOE_PLUGIN_CACHE", str(tmp_path))
    monkeypatch.delenv("MOE_PLUGIN_SELF_CHECK")
    monkeypatch.delenv("MOE_PLUGIN_FUSED_GATHER", raising=False)
    monkeypatch.setitem(backends._LOADERS, "cuda", load)
    monkeypatch.setattr(self_check, "_machine", lambda _: machine.name)
    monkeypatch.setattr(self_check, "run_apart", machine.run_apart)
    monkeypatch.setattr(self_check.capture, "is_capturing", lambda _: False)
    return machine


def fuses(problem=ON_GPU, **needs):
    return load_backend("cuda", problem, Needs(**needs), named=True)[0].mover.fuses_gather


@pytest.mark.parametrize(("fused_ms", "wanted"), [(9.0, True), (9.95, False), (11.0, False)])
def test_a_clear_win_is_taken_and_cached(machine, fused_ms, wanted):
    machine.finding = (10.0, fused_ms, "")
    assert fuses() == wanted
    machine.finding = (10.0, 20 - fused_ms, "")
    assert fuses() == wanted
    _, remark = load_backend("cuda", ON_GPU, Needs(), named=True)
    assert f"{fused_ms:.2f} ms fused and 10.00 ms copied" in remark
    assert (machine.checks, machine.timings) == (1, 1)


def test_another_layer_or_gpu_is_timed_anew(machine):
    for sizes in ({}, {"hidden_size": 64}, {"ffn_hidden_size": 64}, {"num_experts": 3}):
        fuses(ON_GPU._replace(**sizes))
    fuses(bias=True)
    machine.name = "GPU-2"
    fuses()
    assert (machine.checks, machine.timings) == (2, 6)


@pytest.mark.parametrize(
    ("variable", "value", "wanted"),
    [("FUSED_GATHER", "0", False), ("FUSED_GATHER", "1", True), ("SELF_CHECK", "0", False)],
)
def test_the_environment_overrules_a_cached_choice(machine, monkeypatch, variable, value, wanted):
    machine.finding = (10.0, 11.0 if wanted else 9.0, "")
    assert fuses() != wanted
    monkeypatch.setenv(f"MOE_PLUGIN_{variable}", value)
    assert fuses() == wanted
    assert (machine.checks, machine.timings) == (1 + wanted, 1)  # A forced form is checked too.


@pytest.mark.parametrize(
    ("finding", "reason", "timings"),
    [
        ((0, 0, "routed y differs"), "routed y differs (to try again, delete", 1),
        (self_check.NoVerdictError("it did not finish"), "not finish (to try again, delete", 1),
        (self_check.CrashError("out of memory"), "out of memory", 2),
    ],
)
def test_a_failure_leaves_the_copies_and_warns(machine, caplog, finding, reason, timings):
    machine.finding = finding
    assert [fuses(), fuses()] == [False, False]
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [reason in warning for warning in warnings] == [True, True]
    assert machine.timings == timings


def test_kernels_that_failed_are_not_timed(machine):
    machine.verdict = "y differs"
    with pytest.raises(backends.UnavailableError, match="y differs"):
        fuses()
    assert machine.timings == 0


def test_nothing_is_timed_in_a_capture(machine, monkeypatch):
    fuses()
    monkeypatch.setattr(self_check.capture, "is_capturing", lambda _: True)
    assert fuses()
    with pytest.raises(RuntimeError, match="run a warm-up step before capturing"):
        fuses(bias=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_timed_step_has_the_layers_widths_and_fills_the_gpu(shape):
    real = SHAPES[shape].problem(torch.bfloat16, ON_GPU.device)
    timed, tokens = gather_choice._timed_sizes(real)
    assert timed._replace(num_experts=real.num_experts) == real
    assert 1 <= timed.num_experts <= real.num_experts
    assert 2048 <= tokens <= 8192


def compared(monkeypatch, tokens, problem=PROBLEM):
    """A step takes a made-up millisecond for each of its launches that gathers, and one more."""

    def milliseconds(run):
        del device.launched[:]
        run()
        return 1 + sum("Gather::LEFT" in k.source or "::RIGHT" in k.source for k in device.launched)

    monkeypatch.setattr(gather_choice, "_TOKENS", tokens)
    monkeypatch.setattr(gather_choice, "_SAMPLES", 1)
    monkeypatch.setattr(gather_choice, "_milliseconds", milliseconds)
    with emulated_gpu("sm_90") as device:
        kernels = backends._LOADERS["cuda"](problem, True)
        return json.loads(gather_choice.compare_forms(kernels, bias=True))


@pytest.mark.slow
def test_the_real_forms_pass_and_agree_to_the_bit_and_each_is_timed(monkeypatch):
    assert compared(monkeypatch, tokens=75) == [1, 5, ""]


@pytest.mark.exhaustive
def test_with_lora_the_factors_are_timed_in_place_of_the_wgrads(monkeypatch):
    """Two row GEMMs gather, and two of each narrow kind."""
    assert compared(monkeypatch, 75, PROBLEM._replace(ranks=(16, 5))) == [1, 7, ""]


@pytest.mark.slow
def test_a_fused_form_that_is_one_bit_off_is_not_timed(monkeypatch):
    def one_bit_off(self, groups, operands, into):
        wgrad(self, groups, operands, into)
        if isinstance(operands.inputs, Gathered):
            into.weight.tensors.view(torch.int32)[-1, -1, -1] ^= 1

    wgrad = CudaKernels.wgrad
    monkeypatch.setattr(CudaKernels, "wgrad", one_bit_off)
    monkeypatch.setattr(gather_choice, "difference_in_kernels", lambda _: "")
    assert compared(monkeypatch, 2) == [0, 0, "its results are not the copied form's to the bit"]


def test_it_is_the_fused_form_that_takes_the_self_checks_trial(monkeypatch):
    def trial(kernels):
        assert kernels.problem.ranks == (16, 0)  # or LoRA's fused kernels would go untried
        return "y differs" if kernels.resized(PROBLEM, 4).fuses_gather else ""

    with mock.patch.object(gather_choice, "difference_in_kernels", trial):
        assert compared(monkeypatch, 2, PROBLEM._replace(ranks=(16, 0))) == [0, 0, "y differs"]
