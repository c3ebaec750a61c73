"""TE's fused grouped MLP, on Blackwell."""

import logging

import pytest
import torch

from moe_plugin.backends.gpu.trial import difference_in_library
from tests.support import fp8_cases, te_microscaled, te_source
from tests.support.cases import (
    assert_promised_zeros,
    engine_of,
    expected,
    give_main_grads,
    main_grads,
    make_batch,
    results,
    variant_selected,
)
from tests.support.te_layers import make_layer, reasons_against

if reasons := reasons_against(fp8="mxfp8", dtype=torch.bfloat16, size=128):
    pytest.skip(f"{reasons[0]}; test_releases.py runs these", allow_module_level=True)
if (SETUP := te_source.current_setup()) and not SETUP.cudnn:
    pytest.skip("this setup has no cuDNN front end", allow_module_level=True)
FROM_FLOAT64 = fp8_cases.FROM_FLOAT64["blockwise"]  # the same format, with smaller blocks


@pytest.fixture(autouse=True)
def fresh_choice():
    """With no poisoned memory: that takes a deterministic mode, which the fused MLP refuses."""
    with variant_selected("te"):
        yield


def fused_layer(aligned=False, **options):
    options = {"fp8": "mxfp8", "dtype": torch.bfloat16, "glu_interleave_size": 32} | options
    layer = make_layer("te", 3, 128, 128, **options)
    layer._needs = layer._needs._replace(count_alignment=256 if aligned else 1)
    return layer


def operations_that_ran(layer):
    from moe_plugin.backends.te.operations import _built

    [fuser] = _built[layer.linear_fc1.first_weight()][1]._fuser._module_groups
    return [type(op).__name__ for op, _ in (*fuser._forward_ops, *fuser._backward_ops)]


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "quick_geglu", "clamp": 7.0, "linear_offset": 1.0, "layout": "per_expert"}],
    ids=str,
)
@pytest.mark.parametrize(("aligned", "counts"), [(False, [70, 0, 257]), (True, [256, 0, 256])])
def test_the_fuser_picks_it_with_bias_and_delayed_wgrad(options, aligned, counts):
    layer = fused_layer(aligned, bias=True, delay_wgrad=True, **options)
    assert engine_of(layer).capturable == aligned
    give_main_grads(layer)
    batch = make_batch(layer, counts, surplus=5)
    te_microscaled.launched.clear()
    y = batch.step(layer)
    assert operations_that_ran(layer) == ["GroupedMLP_CuTeGEMMGLU"] * 2
    assert len(layer._queue) == 1
    layer.backward_dw()
    if SETUP:
        assert te_microscaled.launched == ["glu", "quant", "dglu", "quant", "wgrad", "wgrad"]
    actual = {"y": y, "x": batch.x.grad, "probs": batch.probs.grad, **main_grads(layer)}
    assert_promised_zeros(actual, batch)
    fp8_cases.assert_within(FROM_FLOAT64, actual, expected(layer, batch))


@pytest.mark.parametrize("frozen", ["linear_fc1", "linear_fc2"])
def test_one_projection_may_be_frozen(frozen):
    layer = fused_layer()
    batch = make_batch(layer, [70, 0, 57])
    wanted = results(layer, batch)
    layer.zero_grad()
    getattr(layer, frozen).requires_grad_(False)
    actual = results(layer, batch)
    trained = "w2" if frozen == "linear_fc1" else "w1"
    assert torch.equal(actual[trained], wanted[trained])
    assert getattr(layer, frozen).weight.grad is None


@pytest.mark.parametrize("aligned", [False, True])
def test_it_passes_the_self_check(aligned):
    engine = engine_of(fused_layer(aligned, delay_wgrad=True))
    assert difference_in_library(engine, engine.count_alignment, bias=True, delay=True) == ""


def test_the_log_says_whether_it_is_fused_and_what_it_lacks(caplog):
    caplog.set_level(logging.INFO, "moe_plugin")
    fused_layer()
    assert "runs the fused grouped MLP" in caplog.messages[-1]
    fused_layer(glu_interleave_size=None)
    assert "runs unfused" in caplog.messages[-1]
    assert "moe_mlp_glu_interleave_size=32" in caplog.messages[-1]
