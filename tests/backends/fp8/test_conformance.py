"""The layer in FP8 against the plain recipe. On a GPU machine these run on the GPU."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_plugin import GroupedMLP, make_graphed
from moe_plugin.backends import Needs, load_backend
from moe_plugin.layer import graphs
from tests.backends.test_routing import by_hand
from tests.support import exhaustive, oracle
from tests.support.cases import (
    DEVICE,
    engine_of,
    expected,
    give_main_grads,
    grads,
    main_grads,
    make_batch,
    results,
    stacked,
    step_on,
)
from tests.support.fp8_cases import (
    FROM_FLOAT64,
    FROM_THE_RECIPE,
    assert_within,
    by_the_recipe,
    check_step,
    make_layer,
)
from tests.support.graphs import record_launches
from tests.support.routes import make_routes

BF16 = torch.bfloat16
only_triton = pytest.mark.parametrize("backend", ["triton_sm_90"], indirect=True)


def summed(layer, batches):
    steps = [by_the_recipe(layer, batch) for batch in batches]
    return {name: sum(step[name] for step in steps) for name in stacked(layer)}


def assert_equal(actual, wanted):
    assert [name for name in wanted if not torch.equal(actual[name], wanted[name])] == []


@pytest.mark.parametrize(
    "backend", ["torch", "triton_sm_90", exhaustive("triton_sm_100")], indirect=True
)
@pytest.mark.parametrize(
    ("recipe", "options"),
    [("blockwise", {"bias": False}), ("blockwise_hybrid", {"layout": "per_expert"})],
    ids=["e4m3", "hybrid"],
)
def test_several_blocks_with_ragged_edges_in_every_dimension(backend, recipe, options):
    layer = make_layer(backend, 4, 264, 136, fp8=recipe, dtype=BF16, **options)
    batch = make_batch(layer, [1, 127, 129, 0], surplus=7)
    # Blocks of different sizes, so that a scale taken from the wrong one shows.
    batch.x.data[:, 128:] *= 4
    batch.dy[::2, :128] /= 8
    for weight in stacked(layer).values() if layer.linear_fc1.stacked else ():
        weight[:, 128:, :128] /= 4
    actual, exact = check_step(layer, batch), expected(layer, batch)
    assert_within(FROM_FLOAT64[recipe], actual, exact)
    with pytest.raises(AssertionError):  # or the recipe's tolerance could not tell FP8 from bf16
        assert_within(FROM_THE_RECIPE, actual, exact)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("recipe", FROM_FLOAT64)
def test_sums_longer_than_the_pipelines_and_more_tiles_than_programs(backend, recipe):
    layer = make_layer(backend, 4, 1864, 1160, fp8=recipe, dtype=BF16)
    batch = make_batch(layer, [2501, 0, 130, 1700], surplus=7)
    for matrix in (batch.x.data, batch.dy, stacked(layer)["w1"], stacked(layer)["w2"]):
        rows, columns = (torch.arange(size, device=DEVICE) // 128 for size in matrix.shape[-2:])
        matrix *= 2.0 ** ((rows[:, None] + columns) % 3 - 1)
    first = check_step(layer, batch)
    layer.zero_grad()
    batch.x.grad = batch.probs.grad = None
    assert_equal(results(layer, batch), first)


# The functions themselves are those of the 16-bit kernels, whose tests cover each.
@pytest.mark.parametrize(
    "activation",
    [each if each in ("quick_geglu", "gelu") else exhaustive(each) for each in oracle.ACTIVATIONS],
)
def test_activations(backend, activation):
    limits = {
        "quick_geglu": {"clamp": 0.4, "linear_offset": 1.0},
        "post_clamp_swiglu": {"clamp": 0.4},
        "situ_glu": {"softcaps": (0.5, 0.8)},
    }.get(activation, {})
    layer = make_layer(backend, 2, activation=activation, dtype=BF16, **limits)
    check_step(layer, make_batch(layer, [21, 9], surplus=3))


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes(backend, dtype):
    layer = make_layer(backend, 2, dtype=dtype)
    check_step(layer, make_batch(layer, [21, 9], probs_dtype=BF16))


@pytest.mark.parametrize(
    ("counts", "surplus"),
    [([128, 256, 0], 0), ([0, 0, 1], 0), ([0] * 3, 0), ([0] * 3, 140)],
    ids=str,
)
def test_counts(backend, counts, surplus):
    layer = make_layer(backend, 3, dtype=BF16)
    check_step(layer, make_batch(layer, counts, surplus))


def test_torch_takes_any_size():
    layer = make_layer("torch", 2, 131, 5, dtype=BF16)
    check_step(layer, make_batch(layer, [30, 7]))


def test_one_expert_in_a_padded_buffer_equals_the_unpadded_call(backend):
    layer = make_layer(backend, 1, dtype=BF16)
    padded = make_batch(layer, [256], surplus=256)
    wanted = {name: value[:256].clone() for name, value in results(layer, padded).items()}
    layer.zero_grad()
    x, probs = (rows.detach()[:256].requires_grad_() for rows in (padded.x, padded.probs))
    assert_equal(results(layer, type(padded)(x, padded.counts, probs, padded.dy[:256])), wanted)


def test_no_scale_spans_two_experts(backend):
    layer = make_layer(backend, 2, bias=False, dtype=BF16)
    runs = []
    for factor in (1, 2.0**30):
        batch = make_batch(layer, [5, 7])
        batch.x.data[:5] *= factor
        batch.dy[:5] *= factor
        layer.zero_grad()
        batch.step(layer)
        runs.append({name: grad[1] for name, grad in grads(layer).items()})
    assert_equal(*runs)


def test_all_zero_blocks(backend):
    layer = make_layer(backend, 3, bias=False, dtype=BF16)
    layer.linear_fc2.weight.data[2] = 0
    batch = make_batch(layer, [5, 6, 7])
    batch.x.data[:5], batch.dy[8] = 0, 0
    actual = check_step(layer, batch)
    assert not actual["y"][:5].any()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["x", "dy", "weight"])
def test_inf_and_nan_stay_visible_and_within_their_expert(backend, where, value):
    # A clamp, like FP8's saturation, could turn an Inf into a number.
    layer = make_layer(backend, 3, fp8="blockwise_hybrid", clamp=1.0, dtype=BF16)
    batch = make_batch(layer, [4, 5, 6])
    victims = {"x": batch.x[6], "dy": batch.dy[6], "weight": layer.linear_fc1.weight[1, 0]}
    victims[where].data[0] = value
    actual = results(layer, batch)
    rows = [4, 5, 6, 7, 8] if where == "weight" else [6]
    for name in ("x", "probs") if where == "dy" else ("y", "x", "probs"):
        assert (~actual[name].isfinite()).view(15, -1).any(1).nonzero()[:, 0].tolist() == rows, name
    for name in ("w1", "w2", "b1"):
        assert (~actual[name].isfinite()).flatten(1).any(1).tolist() == [False, True, False], name


@pytest.mark.parametrize(
    ("grad_dtype", "overwrite"), [(torch.float32, False), (torch.float32, True), (BF16, False)]
)
def test_delayed_wgrads_reach_main_grad(backend, grad_dtype, overwrite):
    layer = make_layer(backend, 3, dtype=BF16, delay_wgrad=True)
    give_main_grads(layer, fill=0.5, dtype=grad_dtype)
    for parameter in layer.parameters():
        parameter.overwrite_main_grad = overwrite
    batches = [make_batch(layer, [0, 0, 0]), make_batch(layer, [9, 0, 30])]
    for batch in batches:
        batch.step(layer)
    assert len(layer._queue) == 2
    for _ in batches:
        layer.backward_dw()
    wanted = {name: grad + 0.5 * (not overwrite) for name, grad in summed(layer, batches).items()}
    assert_within(FROM_THE_RECIPE, main_grads(layer), wanted)


@pytest.mark.parametrize("frozen", ["fc1", "fc2"])
def test_a_frozen_projection_leaves_the_other_gradients_as_they_were(backend, frozen):
    layer = make_layer(backend, 2, dtype=BF16)
    getattr(layer, f"linear_{frozen}").requires_grad_(False)
    batch = make_batch(layer, [9, 30])
    actual = {name: grad for name, grad in results(layer, batch).items() if grad is not None}
    assert len(actual) == 5
    assert_within(FROM_THE_RECIPE, actual, by_the_recipe(layer, batch))


def test_a_hook_that_moves_the_bias_gradient_sees_it_once(backend):
    layer = make_layer(backend, 2, dtype=BF16, delay_wgrad=True)
    moved = []

    def move(bias):
        moved.append(bias.grad)
        bias.grad = None

    layer.linear_fc1.bias.register_post_accumulate_grad_hook(move)
    layer.linear_fc1.weight.requires_grad_(False)
    batch = make_batch(layer, [9, 30])
    batch.step(layer)
    layer.backward_dw()
    (b1,) = moved
    assert_within(FROM_THE_RECIPE, {"b1": b1}, by_the_recipe(layer, batch))


@pytest.mark.parametrize("reentrant", [False, exhaustive(True)])
def test_recomputing_changes_no_bit(backend, reentrant):
    layer = make_layer(backend, 2, dtype=BF16)
    twin = copy.deepcopy(layer)
    wanted = results(layer, make_batch(layer, [9, 30]))
    batch = make_batch(layer, [9, 30])
    y = batch.step(functools.partial(checkpoint, twin, use_reentrant=reentrant))
    assert_equal({"y": y, "x": batch.x.grad, "probs": batch.probs.grad, **grads(twin)}, wanted)


def test_a_weight_that_changes_with_no_new_version_is_quantised_again(backend):
    layer = make_layer(backend, 2, dtype=BF16)
    make_batch(layer, [9, 30]).step(layer)
    for parameter in layer.parameters():
        parameter.data.neg_()
    layer.zero_grad()
    check_step(layer, make_batch(layer, [9, 30]))


def test_backward_keeps_less_than_in_bf16(backend):
    def kept(fp8):
        layer, saved = make_layer(backend, 1, 256, 8, fp8=fp8, dtype=BF16), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            make_batch(layer, [1024]).forward(layer)
        return sum(tensor.untyped_storage().nbytes() for tensor in saved)

    x_in_fp8 = (1024 + 2 * 128) * 256 * (1 + 4 / 128) + 8  # spare tiles, scales and offsets
    assert kept("blockwise") <= kept(None) - 1024 * 256 * 2 + x_in_fp8 < 0.7 * kept(None)


@only_triton
@pytest.mark.parametrize("delay", [exhaustive(False), True], ids=["undelayed", "delayed"])
def test_graphs_serve_other_counts_and_new_weights(backend, delay, monkeypatch):
    if DEVICE.type != "cuda":
        monkeypatch.setattr(graphs, "_capture", record_launches)
    layer = make_layer(backend, 2, dtype=BF16, delay_wgrad=delay)
    give_main_grads(layer)
    sample = make_batch(layer, [70, 70])
    with torch.no_grad():
        graphed = make_graphed(layer, (sample.x, sample.counts, sample.probs))
    for parameter in layer.parameters():
        parameter.data.neg_()

    batches = [make_batch(layer, [130, 9], surplus=1, seed=1), make_batch(layer, [0, 20], seed=2)]
    outputs = [batch.forward(graphed) for batch in batches]
    for batch, y in zip(batches, outputs, strict=True):
        y.backward(batch.dy)
        actual = {"y": y, "x": batch.x.grad, "probs": batch.probs.grad}
        assert_within(FROM_THE_RECIPE, actual, by_the_recipe(layer, batch))
    for _ in batches:
        graphed.backward_dw()
    assert_within(FROM_THE_RECIPE, main_grads(layer), summed(layer, batches))


@only_triton
def test_triton_reads_no_device_data_on_the_host(backend):
    """Tensors on the meta device have none to read, so any attempt raises."""
    from moe_plugin.backends.triton import support

    dispatch, empty = mock.Mock(), functools.partial(torch.empty, device="meta")
    layer = make_layer(backend, dtype=BF16)
    problem = engine_of(layer).problem._replace(device=torch.device("meta"))
    kernels = support.kernels_for(problem)(
        problem, support.tiles_for("sm_90", problem), 1, dispatch
    )
    x, counts = empty(99, 32, dtype=BF16), empty(4, dtype=torch.int64)
    step_on(kernels, layer.to("meta"), x, counts, empty(99))
    assert dispatch.launch.call_count == 14


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp8": "delayed"}, "fp8='delayed' is not supported; use one of 'blockwise'"),
        ({"fp8": "blockwise", "backend": "cuda"}, "cuda: has no FP8 kernels"),
        ({"fp8": "blockwise", "dtype": torch.float64}, "fp8 needs bfloat16, float16 or float32"),
        ({"fp8": "mxfp8", "backend": "triton"}, "has the blockwise recipe, not fp8='mxfp8'"),
        ({"fp8": "nvfp4", "dtype": torch.float64}, "No backend can run .* fp8='nvfp4' .te: "),
    ],
    ids=str,
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        GroupedMLP(2, 128, 128, device=DEVICE, **options)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it names another chip to the interpreter")
def test_triton_declines_chips_without_the_kernels(monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    with pytest.raises(ValueError, match="FP8 kernels for sm_90, sm_100, sm_103, not for sm_80"):
        GroupedMLP(2, 40, 40, fp8="blockwise", backend="triton")


def test_auto_warns_where_a_gpu_is_left_with_the_imitation(caplog):
    problem = engine_of(make_layer("torch", dtype=BF16)).problem._replace(
        device=torch.device("cuda")
    )
    load_backend("torch", problem, Needs(), named=True)
    assert "only imitates FP8" not in caplog.text
    load_backend("torch", problem, Needs(), named=False)
    assert "only imitates FP8" in caplog.text


@pytest.mark.parametrize(("top_k", "delay"), [(3, True), (1, False)])
def test_routed_gives_the_bits_of_sorted_rows_and_triton_copies_none(backend, top_k, delay):
    layer = make_layer(backend, 2, 136, 16, dtype=BF16, delay_wgrad=delay)
    routes, kernels = make_routes(layer, tokens=9, top_k=top_k), engine_of(layer).kernels
    with mock.patch.object(kernels, "gather", wraps=kernels.gather) as gather:
        actual = routes.results(layer)
    assert gather.called == (backend == "torch")
    wanted = by_hand(layer, routes)
    torch.testing.assert_close({name: actual[name] for name in wanted}, wanted, rtol=0, atol=0)
    assert {"b1", "b2"} < {*wanted}
    kept = routes.forward(layer).grad_fn.saved_tensors
    assert any(each.itemsize == 1 for each in kept) == (top_k == 1)  # or else only the tokens
