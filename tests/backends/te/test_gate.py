"""The gate's reasoning, over made-up facts. `test_verdicts` holds it to the real releases."""

import sys
from types import SimpleNamespace

import pytest
import torch

from moe_plugin import installed
from moe_plugin.backends import Needs
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.te import gate
from tests.support.training import ROOT

DELAYING = """
class GroupedLinear:
    def __init__(self, accumulate_into_main_grad, delay_wgrad_compute): ...
"""
NOT_DELAYING = DELAYING.replace(", delay_wgrad_compute", "")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package of that name on the path, with no metadata."""

    def install(init, ops=""):
        package = tmp_path / "transformer_engine"
        (package / "pytorch").mkdir(parents=True)
        (package / "__init__.py").write_text(init)
        (package / "pytorch" / "__init__.py").write_text("from . import ops")
        (package / "pytorch" / "ops.py").write_text(f"class ScaledSwiGLU: ...\n{ops}")
        monkeypatch.syspath_prepend(tmp_path)

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] == "transformer_engine"]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(installed, "installed_te", installed.installed_te.__wrapped__)
    yield install
    for name in loaded():
        del sys.modules[name]


def reasons(experts=8, hidden=64, activation="swiglu", dtype=torch.bfloat16, **needs):
    problem = Problem(experts, hidden, 64, Activation.named(activation), dtype, torch.device("cpu"))
    return "; ".join(gate.judge(problem, Needs(**needs)).reasons)


@pytest.mark.parametrize(
    ("version", "ops", "reason"),
    [
        ("2.14.0+abc", DELAYING, ""),
        ("2.100.1", DELAYING, ""),
        ("2.9.0", DELAYING, "delayed wgrad needs TE 2.14, found 2.9.0"),
        ("2.14.0.dev0+abc", DELAYING, ""),
        ("2.14.0.dev0+abc", NOT_DELAYING, "delay_wgrad_compute of TE 2.14, which 2.14.0.dev0+abc"),
        ("2.21.0", NOT_DELAYING, "which 2.21.0 lacks"),
        ("main-abc", DELAYING, "version, 'main-abc', cannot be parsed"),
    ],
    ids=lambda value: {DELAYING: "has", NOT_DELAYING: "lacks"}.get(value, value),
)
def test_versions(install, monkeypatch, version, ops, reason):
    install(f"__version__ = {version!r}", ops)
    monkeypatch.setattr(installed, "capability_of", lambda _: (9, 0))
    found = reasons(delay_wgrad=True)
    assert reason in found if reason else not found


@pytest.mark.parametrize("error", ["RuntimeError", "OSError", "ImportError"])
def test_a_broken_install_is_quoted_even_with_no_gpu(install, error):
    install(f"raise {error}('no libcudnn\\n anywhere')")
    assert reasons() == f"importing Transformer Engine failed with {error}: no libcudnn anywhere"


def test_a_missing_dependency_is_not_taken_for_a_missing_te(install):
    install("import absent_dependency_of_te")
    assert "No module named 'absent_dependency_of_te'" in reasons()


def test_every_reason_is_given(install):
    install("__version__ = '2.13.0'", NOT_DELAYING)
    assert reasons(bias=True) == (
        "grouped bias scaled by probabilities needs TE 2.15, found 2.13.0; "
        "needs a GPU, and the layer is on cpu"
    )


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({}, ""),
        ({"activation": "geglu"}, "TE has no geglu"),
        ({"dtype": torch.float64}, "not torch.float64"),
        ({"hidden": 100}, "hidden_size to be a multiple of 8, not 100"),
        ({"graphed": True}, "make_graphed"),
        ({"deterministic": True}, ""),
        ({"deterministic": True, "bias": True}, "deterministic mode is on"),
        ({"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "bias": True}, "deterministic mode is on"),
        ({"MOE_PLUGIN_SM_MARGIN": "8"}, "(set NVTE_EXT_MARGIN_SM=8)"),
        ({"MOE_PLUGIN_SM_MARGIN": "8", "NVTE_EXT_MARGIN_SM": "8"}, ""),
        ({"capability": (7, 5)}, "needs compute capability 8.0, found 7.5"),
        ({"cublas": 130300}, "needs cuBLAS 13.4.0 on this GPU, found 13.3.0"),
        ({"cublas": 130300, "capability": (10, 0)}, ""),
        ({"cublas": 130700}, "cuBLAS 13.7.0 corrupts TE's grouped wgrad (upgrade to 13.8.1)"),
        ({"cublas": 130801}, ""),
        ({"cublas": None}, "probing TE 2.17.0 failed with TypeError"),
        ({"experts": 65}, "takes 64 local experts, not 65"),
        ({"experts": 65, "cublas": 120800, "on_device": False}, ""),
    ],
    ids=str,
)
def test_conditions(monkeypatch, case, reason):
    case = dict(case)
    for name in [name for name in case if name.isupper()]:
        monkeypatch.setenv(name, case.pop(name))
    capability, cublas = case.pop("capability", (9, 0)), case.pop("cublas", 130400)
    on_device = case.pop("on_device", True)
    te = SimpleNamespace(
        version="2.17.0",
        failure=None,
        is_at_least=bool,
        has=bool,
        cublas_version=lambda: cublas,
        keeps_counts_on_device=lambda _: on_device,
    )
    monkeypatch.setattr(installed, "installed_te", lambda: te)
    monkeypatch.setattr(installed, "capability_of", lambda _: capability)
    found = reasons(**case)
    assert reason in found if reason else not found


def test_the_docs_show_the_gates_table():
    page = (ROOT / "docs" / "development" / "selection.md").read_text()
    rows = [f"| {name} | {since} | `{probe}` |" for name, since, probe, _ in gate.FEATURES]
    assert "|---|\n" + "\n".join(rows) + "\n\n" in page
    assert f"at most {gate.MAX_EXPERTS} local experts" in page
