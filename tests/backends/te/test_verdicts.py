"""The gate, `auto` and Megatron's DDP on the release and GPU that `te_source` has set up."""

import logging
import re
import sys
from unittest import mock

import pytest
import torch

from moe_plugin import GroupedMLP, installed, make_graphed
from moe_plugin.backends.te import gate
from moe_plugin.cli import main
from tests.emulator.gpu import emulated_gpu
from tests.megatron.test_experts import reduce_under_ddp
from tests.support import te_source
from tests.support.cases import check_step, make_batch
from tests.support.ranks import on_ranks
from tests.support.te_layers import make_layer, reasons_against

if (SETUP := te_source.current_setup()) is None:
    pytest.skip("test_releases.py runs these, on each release", allow_module_level=True)
pytestmark = pytest.mark.usefixtures("backend")

MINOR = int(SETUP.release.split(".")[1])
COUNTS_ON_DEVICE = (16 if SETUP.capability >= 100 else 17) <= MINOR and SETUP.cublas >= 130400


@pytest.fixture
def native():
    return sys.modules["transformer_engine_torch"]


def auto_layer(experts=4, **options):
    layer = GroupedMLP(experts, 32, 24, dtype=torch.bfloat16, **options)
    layer.oracle_options = {
        "activation": options.get("activation", "swiglu"),
        "offset": options.get("linear_offset", 0),
        "softcaps": options.get("softcaps"),
    }
    return layer


def test_a_native_function_with_no_stand_in_raises(native):
    with pytest.raises(NotImplementedError, match="fused_attn_fwd has no stand-in"):
        native.fused_attn_fwd()
    assert not hasattr(native, "misspelt")


def test_each_feature_is_there_from_the_release_that_the_table_names():
    te = installed.installed_te()
    found = {feature.probe: te.has(feature.probe) for feature in gate.FEATURES}
    assert found == {feature.probe: te.is_at_least(feature.since) for feature in gate.FEATURES}


@pytest.mark.parametrize(
    ("options", "minor", "feature"),
    [
        ({"delay_wgrad": True}, 14, "delayed wgrad"),
        ({"bias": True}, 15, "grouped bias scaled by probabilities"),
        ({"activation": "quick_geglu", "linear_offset": 1}, 15, "clamp or an offset"),
        ({"activation": "quick_geglu"}, 17, "linear_offset other than 1"),
        ({"activation": "squared_relu"}, 17, "squared_relu"),
        ({"activation": "situ_glu", "softcaps": (0.5, 0.8)}, 20, "situ_glu"),
    ],
    ids=str,
)
def test_a_feature_runs_or_the_reason_is_right_and_the_fallback_trains(options, minor, feature):
    if minor <= MINOR:
        layer = auto_layer(backend="te", **options)
    else:
        with pytest.raises(ValueError, match=f"{feature} needs TE 2.{minor}, found {SETUP[0]}"):
            auto_layer(backend="te", **options)
        layer = auto_layer(**options)
    assert layer.backend_name == ("te" if minor <= MINOR else "torch")
    layer.register_full_backward_hook(lambda *_: layer.backward_dw())
    check_step(layer, make_batch(layer, [5, 0, 9, 3]))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "tanh_geglu"}, "TE has no tanh_geglu"),
        ({"activation": "tanh_gelu"}, "TE has no tanh_gelu"),
        ({"activation": "post_clamp_swiglu", "clamp": 7}, "TE has no post_clamp_swiglu"),
        ({"activation": "situ_glu", "softcaps": (4, None)}, "needs both soft caps"),
        ({"activation": "situ_glu", "linear_offset": 1}, "has no linear_offset"),
    ],
    ids=str,
)
def test_an_activation_that_no_release_has_is_refused_by_name(options, reason):
    with pytest.raises(ValueError, match=reason):
        auto_layer(backend="te", **options)
    assert auto_layer(**options).backend_name == "torch"


def test_auto_takes_cuda_on_hopper_and_te_elsewhere(capsys, caplog):
    caplog.set_level(logging.INFO, "moe_plugin.backends")  # to have doctor's level undone
    with emulated_gpu("sm_90"):  # so that `cuda` could run, whatever TE is told
        wanted = "cuda" if SETUP.capability == 90 else "te"
        assert auto_layer().backend_name == wanted
        assert auto_layer(backend="te").backend_name == "te"
        assert main(["doctor"]) == 0
    why = "TE runs the MLP unfused" if wanted == "cuda" else "measured only on Hopper"
    assert re.search(f"`auto` takes {wanted}. It tries {wanted}, .*{why}", capsys.readouterr().out)
    assert auto_layer().backend_name == "te"  # before `torch`, when ours cannot run
    assert GroupedMLP(4, 32, 24).backend_name == "torch"  # fp32 would run in TF32


def test_the_log_says_where_te_has_the_counts(caplog, native):
    caplog.set_level(logging.INFO, "moe_plugin")
    layer = make_layer("te", dtype=torch.bfloat16)
    unused = "te_general_grouped_gemm" + ("" if COUNTS_ON_DEVICE else "_for_discrete_in")
    with mock.patch.object(native, unused, side_effect=AssertionError("TE took its other path")):
        check_step(layer, make_batch(layer, [5, 0, 9, 3]))
    place = "device" if COUNTS_ON_DEVICE else "host"
    assert f"runs unfused, with the counts on the {place}" in caplog.messages[-1]


@pytest.mark.skipif(not COUNTS_ON_DEVICE, reason="this setup reads the counts on the host")
class TestWithCountsOnTheDevice:
    def test_at_most_64_experts(self):
        assert [auto_layer(experts).backend_name for experts in (64, 65)] == ["te", "torch"]

    def test_a_cublas_that_is_too_old(self, native, monkeypatch):
        monkeypatch.setattr(native, "get_cublasLt_version", lambda: 130201)
        reasons = reasons_against(dtype=torch.bfloat16)
        if MINOR < 19:  # later releases notice, and take their other path
            assert "on this GPU, found 13.2.1" in reasons[0]
        else:
            assert not reasons
        assert auto_layer().backend_name == ("torch" if reasons else "te")

    def test_auto_captures_graphs_on_another_backend(self):
        layer = auto_layer()
        batch = make_batch(layer, [5, 0, 9, 3])
        with pytest.raises(ValueError, match="The 'torch' backend"):  # the next, with no GPU
            make_graphed(layer, (batch.x, batch.counts, batch.probs))
        assert layer.backend_name == "te"

    @pytest.mark.parametrize(
        ("fault", "reason"),
        [(RuntimeError("built too early"), "RuntimeError: built too early"), (None, "dW2 differs")],
    )
    def test_the_self_check_finds_a_faulty_build(self, native, monkeypatch, caplog, fault, reason):
        def wgrad(*_):
            if fault:
                raise fault

        monkeypatch.setattr(native, "te_general_grouped_gemm_for_discrete_out", wgrad)
        monkeypatch.setenv("MOE_PLUGIN_SELF_CHECK", "1")
        assert auto_layer().backend_name == "torch"
        assert f"failed its self-check on cpu: {reason}" in caplog.text


def test_fp8_around_the_layer_does_not_reach_it():
    te = installed.installed_te().pytorch
    layer = make_layer("te", dtype=torch.bfloat16)
    recipe = sys.modules["transformer_engine.common.recipe"].Float8CurrentScaling()
    with te.autocast(enabled=True, recipe=recipe):
        check_step(layer, make_batch(layer, [5, 0, 9, 3]))
        assert te.quantization.FP8GlobalStateManager.is_fp8_enabled()


def reduce_on_te():
    settings = {"params_dtype": torch.bfloat16, "add_bias_linear": MINOR >= 15}
    for layout, overlap in (("stacked", True), ("per_expert", True), ("stacked", False)):
        for delay in (False, MINOR >= 14):
            reduce_under_ddp(layout, overlap, delay, backend="te", **settings)


def test_megatrons_ddp_reduces_after_the_wgrad():
    on_ranks(2, reduce_on_te)
