import logging
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moe_plugin import GroupedMLP, installed
from moe_plugin.backends import select_backend, shared_engine
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.cuda import compiler, driver
from moe_plugin.backends.interface import Problem
from moe_plugin.functional.choice import EngineMemo
from tests.support.cases import DEVICE, engine_of, make_batch, make_layer


@pytest.fixture(autouse=True)
def fresh_selection(caplog):
    caplog.set_level(logging.INFO, "moe_plugin")
    shared_engine.cache_clear()
    yield
    shared_engine.cache_clear()


@pytest.fixture
def auto_on(monkeypatch):
    """`auto`'s choice, with no TE, on a GPU of which only the properties exist."""
    monkeypatch.setattr(installed, "installed_te", lambda: installed.Installed(failure="hidden"))

    def select(capability=(9, 0), amd=None, hidden=2880, dtype=torch.bfloat16, requested="auto"):
        gpu = SimpleNamespace(
            major=capability[0], minor=capability[1], gcnArchName=amd, multi_processor_count=132
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        monkeypatch.setattr(torch.version, "hip", "7.0" if amd else None)
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setattr(driver, "driver_for", lambda device, arch: None)
        problem = Problem(
            8, hidden, 2880, Activation.named("swiglu"), dtype, torch.device("cuda:0")
        )
        return select_backend(requested, problem)

    import moe_plugin.backends.triton.launch  # noqa: F401 (before the interpreter is off)

    return select


def test_auto_takes_torch_on_the_cpu_and_logs_one_line_for_equal_layers(caplog):
    assert [GroupedMLP(2, 8, 8).backend_name for _ in range(3)] == ["torch"] * 3
    [line] = caplog.messages
    assert re.match("experts run on the torch backend .*te: .*cuda: .*triton: needs a GPU", line)


def test_auto_takes_cuda_on_hopper(auto_on):
    backend = auto_on((9, 0))
    assert backend.name == "cuda"
    assert all(tile.uses_tma for tile in backend.kernels.tiles)


@pytest.mark.parametrize(("capability", "limit"), [((8, 0), 163), ((8, 6), 99), ((8, 9), 99)])
def test_cuda_runs_on_ampere_and_ada_if_named(auto_on, capability, limit):
    backend = auto_on(capability, requested="cuda")
    assert backend.name == "cuda"
    assert all(not t.uses_tma and t.shared_bytes <= limit * 1024 for t in backend.kernels.tiles)


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (RuntimeError("no libnvrtc.so\nin any folder"), "needs NVRTC (pip install cuda-bindings"),
        ([(12, 1)], "needs NVRTC 12.3, found 12.1"),
    ],
)
def test_auto_takes_triton_without_a_usable_nvrtc(auto_on, caplog, version, reason):
    with mock.patch.object(compiler, "nvrtc_version", side_effect=version):
        assert auto_on().name == "triton"
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("gpu", "descriptors"),
    [
        ({"capability": (8, 0)}, False),
        ({"capability": (8, 9)}, False),
        ({"capability": (9, 0), "dtype": torch.float32}, True),
        ({"capability": (10, 0)}, True),
        ({"capability": (9, 4), "amd": "gfx942:sramecc+:xnack-"}, False),
    ],
    ids=str,
)
def test_auto_takes_triton_otherwise(auto_on, gpu, descriptors):
    backend = auto_on(**gpu)
    assert backend.name == "triton"
    assert {tile.descriptors for tile in backend.kernels.tiles} == {descriptors}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"capability": (7, 5)}, "has no tiles for sm_75"),
        ({"hidden": 100}, "needs hidden_size to be a multiple of 8, not 100"),
        ({"dtype": torch.float64}, "not torch.float64"),
    ],
)
def test_auto_falls_back_with_the_reason(auto_on, caplog, case, reason):
    assert auto_on(**case).name == "torch"
    assert reason in caplog.text


def test_auto_falls_back_without_triton(auto_on, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert auto_on((8, 0)).name == "torch"
    assert "Triton is not installed" in caplog.text


def test_equal_layers_share_an_engine_until_the_environment_configures_another(monkeypatch):
    def engine():
        return engine_of(GroupedMLP(2, 16, 8, backend="triton", device=DEVICE))

    monkeypatch.setenv("MOE_PLUGIN_FUSED_GATHER", "0")
    assert (copying := engine()) is engine()
    monkeypatch.setenv("MOE_PLUGIN_FUSED_GATHER", "1")
    assert (copying.mover.fuses_gather, engine().mover.fuses_gather) == (False, True)


def test_a_layer_that_has_run_follows_its_dtype_and_the_environment(monkeypatch):
    layer = make_layer("triton")

    def engine_after_a_call():
        make_batch(layer, [1, 0, 0, 1]).forward(layer)
        return layer._engine.last

    monkeypatch.setenv("MOE_PLUGIN_FUSED_GATHER", "0")
    assert not engine_after_a_call().mover.fuses_gather
    monkeypatch.setenv("MOE_PLUGIN_FUSED_GATHER", "1")
    assert engine_after_a_call().mover.fuses_gather
    with torch.autocast(DEVICE.type, torch.float16):
        assert engine_after_a_call().problem.dtype == torch.float16


def test_a_remembered_engine_follows_the_options_and_the_device():
    memo, layer = EngineMemo(), make_layer("torch")
    for ranks, device in [((0, 0), "cpu"), ((4, 0), "cpu"), ((4, 0), "meta")]:
        problem = memo.for_call(layer._choice(ranks), torch.empty(0, device=device)).problem
        assert (problem.ranks, problem.device.type) == (ranks, device)


def test_sm_margin(auto_on, monkeypatch):
    monkeypatch.setenv("NVTE_EXT_MARGIN_SM", "16")
    assert auto_on().kernels.num_sms == 116
    shared_engine.cache_clear()
    monkeypatch.setenv("MOE_PLUGIN_SM_MARGIN", "132")
    with pytest.raises(ValueError, match="MOE_PLUGIN_SM_MARGIN='132' is not valid; use 0 to 131"):
        auto_on()
    monkeypatch.setenv("MOE_PLUGIN_SM_MARGIN", "20")
    assert auto_on().kernels.num_sms == 112


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("te", "not installed|multiple of 8"),
        ("cuda", "needs a GPU"),
        ("triton", "multiple of 8, not 12"),
    ],
)
def test_a_named_backend_that_cannot_run_is_an_error(backend, reason):
    with pytest.raises(ValueError, match=f"backend='{backend}' cannot run .*({reason})"):
        _ = GroupedMLP(2, 12, 8, backend=backend).backend_name


def test_triton_on_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match="needs a GPU or TRITON_INTERPRET=1"):
        _ = GroupedMLP(2, 8, 8, backend="triton").backend_name
