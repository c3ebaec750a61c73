"""FP8 and FP4 recipes on `te`, wherever a Transformer Engine can run."""

from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from moe_plugin import GroupedMLP, backends, installed
from moe_plugin.backends.gpu.trial import difference_in_library
from moe_plugin.backends.te.rows import FittedRows
from moe_plugin.backends.te.step import Step
from tests.support import fp8_cases, te_quantised, te_source
from tests.support.cases import (
    DEVICE,
    assert_promised_zeros,
    engine_of,
    expected,
    give_main_grads,
    input_grads_after_recomputation,
    main_grads,
    make_batch,
    results,
)
from tests.support.te_layers import make_layer, reasons_against, skip_module_without_te

skip_module_without_te()
BF16, SETUP = torch.bfloat16, te_source.current_setup()
stood_in = pytest.mark.skipif(SETUP is None, reason="it inspects the stand-in for the native code")


def fp8_layer(recipe, experts=4, **options):
    layer = make_layer("te", experts, 256, 128, fp8=recipe, dtype=BF16, **options)
    layer.recipe = recipe
    return layer


@pytest.mark.parametrize("recipe", ["blockwise", "blockwise_hybrid"])
def test_blockwise_on_counts_of_any_alignment(backend, recipe):
    layer = fp8_layer(recipe)
    batch = make_batch(layer, [1, 127, 0, 129], surplus=5)
    actual = results(layer, batch)
    assert_promised_zeros(actual, batch)
    # TE rounds to bf16 at more places than the recipe, and each can tip an FP8 rounding.
    fp8_cases.assert_within(0.04, actual, fp8_cases.by_the_recipe(layer, batch))
    fp8_cases.assert_within(fp8_cases.FROM_FLOAT64[recipe], actual, expected(layer, batch))


def test_a_recomputation_may_route_otherwise_within_the_same_padding(backend):
    layer = fp8_layer("tensorwise")
    first, second = make_batch(layer, [9, 1, 19, 3]), make_batch(layer, [1, 16, 1, 14])
    wanted = results(layer, second)
    actual = input_grads_after_recomputation(layer, first, second)
    assert all(torch.equal(actual[name], wanted[name]) for name in actual)


def test_an_inf_reaches_the_quantisers_as_a_nan():
    rows = FittedRows.of(torch.tensor([1, 0, 1, 0]), 2, DEVICE, False, 128)
    padded = rows.cut(torch.tensor([[torch.inf, 2], [3, 4]], device=DEVICE))
    assert padded.isnan().nonzero().tolist() == [[0, 0]]
    assert padded[128].tolist() == [3, 4]


def test_delayed_wgrad_holds_the_quantised_operands(backend):
    prompt, delayed = (fp8_layer("tensorwise", delay_wgrad=delay) for delay in (False, True))
    for layer in (prompt, delayed):
        give_main_grads(layer)
        make_batch(layer, [9, 0, 130, 3]).step(layer)
    (waiting,) = delayed._queue._waiting
    assert len(waiting._wgrad.operands()) >= 2 + 4 * 3  # x and dy; four of each expert with rows
    delayed.backward_dw()
    torch.testing.assert_close(main_grads(delayed), main_grads(prompt), rtol=1e-2, atol=1e-2)


@stood_in
@pytest.mark.parametrize(
    ("recipe", "quantiser", "formats"),
    [
        ("blockwise_hybrid", "Float8BlockQuantizer", ["kFloat8E4M3", "kFloat8E5M2"]),
        ("tensorwise", "Float8CurrentScalingQuantizer", ["kFloat8E4M3"]),
        ("mxfp8", "MXFP8Quantizer", ["kFloat8E4M3"]),
        ("nvfp4", "NVFP4Quantizer", ["kFloat4E2M1"]),
    ],
)
def test_each_recipe_reaches_its_own_quantiser(backend, recipe, quantiser, formats):
    layer = fp8_layer(recipe, experts=2)
    if recipe in ("mxfp8", "nvfp4") and installed.installed_te().keeps_counts_on_device(BF16):
        pytest.skip("there is no stand-in for the quantisers that read counts on the device")
    te_quantised.used.clear()
    batch = make_batch(layer, [35, 49])
    fp8_cases.assert_within(0.125, results(layer, batch), expected(layer, batch))
    assert te_quantised.used == {(quantiser, name) for name in formats}


@stood_in
def test_the_gate_names_what_a_recipe_lacks():
    assert reasons_against(fp8="tensorwise", dtype=BF16) == (
        "fp8='tensorwise' needs ffn_hidden_size to be a multiple of 16, not 24",
    )
    too_old = f"fp8='blockwise' needs TE 2.19, found {SETUP.release}"
    wanted = (too_old,) if SETUP.release < "2.19" else ()
    assert reasons_against(fp8="blockwise", dtype=BF16, size=128) == wanted
    on_hopper = "".join(reasons_against(fp8="mxfp8", dtype=BF16, size=128))
    assert ("cannot run fp8='mxfp8' here" in on_hopper) == (SETUP.capability < 100)


@stood_in
@pytest.mark.parametrize("recipe", ["blockwise", "tensorwise"])
def test_auto_on_hopper_takes_te_only_for_recipes_that_ours_lack(backend, recipe, monkeypatch):
    if reasons := reasons_against(fp8=recipe, dtype=BF16, size=128):
        pytest.skip(reasons[0])
    named_triton = backends._LOADERS["triton"]
    monkeypatch.setitem(backends._LOADERS, "triton", lambda problem, _: named_triton(problem, True))
    ours = recipe == "blockwise" and SETUP.capability == 90
    layer = GroupedMLP(2, 32, 32, fp8=recipe, dtype=BF16)
    assert layer.backend_name == ("triton" if ours else "te")


@pytest.mark.parametrize("delay", [False, True])
def test_only_the_quantised_x_outlives_forward(backend, delay):
    layer, held = fp8_layer("tensorwise", delay_wgrad=delay), []
    batch, cut = make_batch(layer, [9, 0, 130, 3]), FittedRows.cut

    def watched(*arguments):
        held.append(StorageWeakRef((rows := cut(*arguments)).untyped_storage()))
        return rows

    x = batch.x * 1
    held.append(StorageWeakRef(x.untyped_storage()))
    with mock.patch.object(FittedRows, "cut", watched):
        y = layer(x, batch.counts, batch.probs)
    del x
    assert [reference.expired() for reference in held[:2]] == [True, True]  # x, and x padded
    y.backward(batch.dy, retain_graph=True)
    once = batch.x.grad.clone()
    y.backward(batch.dy)
    assert torch.equal(batch.x.grad, 2 * once)


def test_a_recomputation_with_other_padding_is_refused(backend):
    layer = fp8_layer("tensorwise")
    first, second = make_batch(layer, [129, 1, 1, 1]), make_batch(layer, [1, 129, 1, 1])
    with pytest.raises(RuntimeError, match="other counts than forward had"):
        input_grads_after_recomputation(layer, first, second)


def test_the_self_check_passes_fp8_and_fails_a_wrong_gradient(backend, monkeypatch):
    layer = fp8_layer("tensorwise_hybrid")
    assert difference_in_library(engine_of(layer), 1, bias=False, delay=False) == ""
    backward = Step.backward
    monkeypatch.setattr(Step, "backward", lambda step, dy, *more: backward(step, 2 * dy, *more))
    assert "dp differs" in difference_in_library(engine_of(layer), 1, bias=False, delay=False)
