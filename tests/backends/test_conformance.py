"""Every backend against the float64 loop. On a GPU machine these run on the GPU."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import exhaustive, oracle
from tests.support.cases import (
    DEVICE,
    assert_matches,
    check_step,
    dtype_of,
    engine_of,
    expected,
    expected_parameter_grads,
    fp32_or,
    give_main_grads,
    input_grads_after_recomputation,
    main_grads,
    make_batch,
    make_layer,
    results,
    stacked,
)
from tests.support.races import programs_reversed

DTYPES = [None, torch.bfloat16, torch.float16]  # None is the backend's most precise
LAYOUTS = ["stacked", "per_expert"]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["precise", "bf16"])
@pytest.mark.parametrize(
    "activation",
    # test_activations.py has these every day.
    [
        exhaustive(name) if name.startswith(("tanh", "post", "situ")) else name
        for name in oracle.ACTIVATIONS
    ],
)
def test_activations(backend, activation, dtype):
    layer = make_layer(backend, experts=2, activation=activation, dtype=dtype)
    check_step(layer, make_batch(layer, [5, 19], surplus=3))


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "quick_geglu", exhaustive("tanh_geglu")])
def test_clamp_and_linear_offset(backend, activation):
    # Midway between two fp16 values, so that rounding h cannot carry it across the clamp.
    clamp = 1638.5 / 4096
    layer = make_layer(backend, experts=2, activation=activation, clamp=clamp, linear_offset=1.0)
    check_step(layer, make_batch(layer, [21, 9]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_interleaved_gate_and_up(backend, layout):
    layer = make_layer(backend, experts=3, glu_interleave_size=8, layout=layout)
    batch = make_batch(layer, [5, 0, 19], surplus=3)
    check_step(layer, batch)
    give_main_grads(layer, fill=1.0)
    batch.step(layer)
    wanted = {name: 1 + grad for name, grad in expected_parameter_grads(layer, batch).items()}
    assert_matches(main_grads(layer), wanted, dtype_of(layer))


def test_weights_may_move_between_forward_and_backward(backend):
    """As under FSDP, whose old buffer then holds another layer."""
    layer = make_layer(backend, experts=2, layout="per_expert")
    batch = make_batch(layer, [5, 9])
    wanted, y = expected(layer, batch), batch.forward(layer)
    for parameter in layer.parameters():
        old, parameter.data = parameter.data, parameter.data.clone()
        old.fill_(torch.nan)
    y.backward(batch.dy)
    assert_matches({"x": batch.x.grad}, {"x": wanted["x"]}, dtype_of(layer))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, True), (torch.float16, False)])
def test_full_size_tiles_with_ragged_edges_in_every_dimension(backend, dtype, bias, layout):
    layer = make_layer(backend, 3, hidden=264, ffn=264, bias=bias, dtype=dtype, layout=layout)
    check_step(layer, make_batch(layer, [131, 0, 65], surplus=7))


@pytest.mark.parametrize(
    ("counts", "surplus"),
    [
        ([70, 0, 130, 0], 0),
        ([0, 0, 0, 1], 0),
        ([1, 127, 129, 0], 0),
        ([128, 256, 64, 0], 0),
        ([0, 0, 0, 0], 0),
        ([0, 0, 0, 0], 300),
        ([3, 0, 1, 2], 411),
    ],
    ids=str,
)
def test_counts(backend, counts, surplus):
    layer = make_layer(backend, dtype=torch.float16)
    check_step(layer, make_batch(layer, counts, surplus))


@pytest.mark.slow
def test_more_row_tiles_than_one_band(backend):
    layer = make_layer(backend, experts=19, hidden=72, ffn=8)
    check_step(layer, make_batch(layer, [1 + e % 3 for e in range(19)]))


def test_one_expert_with_more_tiles_than_the_planner_writes_at_once(backend):
    layer = make_layer(backend, experts=1, hidden=8, ffn=8)
    batch = make_batch(layer, [129 * 64 + 1])
    with torch.no_grad():
        y = batch.forward(layer)
    assert_matches({"y": y}, {"y": expected(layer, batch)["y"]}, y.dtype)


def test_nan_in_surplus_rows_stays_out_over_several_passes(backend):
    layer = make_layer(backend, dtype=torch.bfloat16)
    for seed in range(3):
        layer.zero_grad()
        check_step(layer, make_batch(layer, [50, 60, 0, 90], surplus=56, seed=seed))


@pytest.mark.parametrize(
    "options",
    [{"clamp": 1.0}, {"activation": "squared_relu"}, exhaustive({"activation": "situ_glu"})],
    ids=str,
)
def test_nan_in_a_live_row_shows_in_that_row_and_expert_alone(backend, options):
    layer = make_layer(backend, experts=3, **options)
    batch = make_batch(layer, [4, 5, 6])
    batch.x.data[6, 0] = torch.nan
    actual = results(layer, batch)
    for name in ("y", "x", "probs"):
        assert actual[name].isnan().reshape(15, -1).any(1).nonzero().tolist() == [[6]], name
    for name in ("w1", "w2", "b1"):
        assert actual[name].isnan().flatten(1).any(1).tolist() == [False, True, False], name


@pytest.mark.parametrize("probs_dtype", [torch.bfloat16, torch.float64], ids=str)
def test_probs_dtype_is_independent_of_the_layers(backend, probs_dtype):
    layer = make_layer(backend, experts=2, dtype=torch.bfloat16)
    actual = check_step(layer, make_batch(layer, [9, 8], probs_dtype=probs_dtype))
    assert actual["probs"].dtype == probs_dtype


def test_second_bias_is_scaled_by_the_probabilities(backend):
    layer = make_layer(backend)
    with torch.no_grad():
        layer.linear_fc2.weight.zero_()
        layer.linear_fc2.bias.fill_(1)
    batch = make_batch(layer, [1, 1, 1, 1])
    batch.probs.data.fill_(0.25)
    assert (batch.step(layer).sum(0) == 1).all()
    torch.testing.assert_close(batch.probs.grad, batch.dy.float().sum(1))


def test_clamp_caps_the_gate_above_and_the_linear_half_on_both_sides(backend):
    dtype = fp32_or(torch.bfloat16, backend)  # silu(-20) is zero in fp16
    layer = make_layer(backend, experts=1, hidden=16, ffn=8, bias=False, clamp=7.0, dtype=dtype)
    with torch.no_grad():
        layer.linear_fc1.weight[0] = torch.eye(16)  # h = x
    batch = make_batch(layer, [41 * 5])
    grid = torch.cartesian_prod(torch.arange(-20.0, 21), torch.tensor([-20.0, -7, 3, 7, 20]))
    batch.x.data = grid.repeat_interleave(8, dim=1).to(DEVICE, dtype)
    dx = check_step(layer, batch)["x"].cpu()
    assert torch.equal(dx[:, 0] == 0, grid[:, 0] > 7)
    assert torch.equal(dx[:, 8] == 0, (grid[:, 1].abs() > 7) | (grid[:, 0] == 0))


def test_saturated_activations_stay_finite(backend):
    layer = make_layer(backend, experts=1, dtype=fp32_or(torch.bfloat16, backend))
    batch = make_batch(layer, [16])
    batch.x.data *= 1000
    assert all(value.isfinite().all() for value in results(layer, batch).values())


@pytest.mark.smoke
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("overwrite", [False, True], ids=["add", "overwrite"])
def test_main_grad(backend, overwrite, grad_dtype, layout):
    layer = make_layer(backend, dtype=torch.bfloat16, layout=layout)
    give_main_grads(layer, fill=0.5, dtype=grad_dtype)
    for parameter in layer.parameters():
        parameter.overwrite_main_grad = overwrite
    batch = make_batch(layer, [9, 0, 9, 9])
    batch.step(layer)
    before = 0 if overwrite else 0.5
    wanted = {name: grad + before for name, grad in expected_parameter_grads(layer, batch).items()}
    assert_matches(main_grads(layer), wanted, torch.bfloat16)
    assert all((grad[1] == before).all() for grad in main_grads(layer).values())
    assert all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.parametrize("overwrite", [False, True], ids=["add", "overwrite"])
def test_main_grad_with_no_rows(backend, overwrite):
    layer = make_layer(backend)
    give_main_grads(layer, fill=5)
    for parameter in layer.parameters():
        parameter.overwrite_main_grad = overwrite
    make_batch(layer, [0, 0, 0, 0]).step(layer)
    assert all((grad == (0 if overwrite else 5)).all() for grad in main_grads(layer).values())


def test_adding_to_a_bf16_main_grad_rounds_once(backend):
    totals = {}
    for dtype in (torch.float32, torch.bfloat16):
        layer = make_layer(backend, dtype=torch.bfloat16)
        give_main_grads(layer, fill=0.375, dtype=dtype)
        make_batch(layer, [40, 3, 0, 17]).step(layer)
        totals[dtype] = main_grads(layer)
    for name, unrounded in totals[torch.float32].items():
        assert not torch.equal(unrounded, unrounded.bfloat16().float()), name
        assert torch.equal(totals[torch.bfloat16][name], unrounded.bfloat16()), name


def test_results_repeat_bit_for_bit(backend):
    """Under the interpreter, in another order of programs too: a race between two would show."""
    layer = make_layer(backend, dtype=torch.bfloat16)
    on_gpu = DEVICE.type == "cuda"
    counts, repeats = ([3000, 1, 0, 1095], 20) if on_gpu else ([300, 1, 0, 95], 2)
    runs = []
    for repeat in range(repeats):
        layer.zero_grad()
        with programs_reversed(repeat == 1 and backend == "triton" and not on_gpu):
            runs.append(results(layer, make_batch(layer, counts)))
    assert all(torch.equal(run[name], runs[0][name]) for run in runs[1:] for name in run)


def test_backward_keeps_only_input_preactivation_probs_and_counts(backend):
    layer = make_layer(backend, hidden=32, ffn=24, dtype=torch.bfloat16)
    batch = make_batch(layer, [100, 0, 27, 129])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = batch.forward(layer)
    allowed = batch.x.nbytes + 256 * 48 * 2 + batch.probs.nbytes + batch.counts.nbytes
    assert sum(tensor.untyped_storage().nbytes() for tensor in saved) == allowed
    assert vars(y.grad_fn).keys() == {"call", "outline", "parameters", "num_factors"}
    assert {*map(id, y.grad_fn.parameters._tensors)} == {*map(id, layer.parameters())}
    plan = [field for field in vars(y.grad_fn.outline.memo).values() if torch.is_tensor(field)]
    assert 0 < sum(tensor.untyped_storage().nbytes() for tensor in plan) < allowed / 100


@pytest.mark.parametrize("frozen", ["fc1", "fc2"])
def test_a_frozen_projection_costs_no_wgrad_and_only_fc1_keeps_x(backend, frozen):
    layer, saved = make_layer(backend), []
    getattr(layer, f"linear_{frozen}").requires_grad_(False)
    batch, kernels = make_batch(layer, [9, 0, 20, 3]), engine_of(layer).kernels
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        mock.patch.object(kernels, "wgrad", wraps=kernels.wgrad) as wgrad,
    ):
        actual = {name: grad for name, grad in results(layer, batch).items() if grad is not None}
    assert wgrad.call_count == 1
    assert any(tensor.shape == batch.x.shape for tensor in saved) == (frozen == "fc2")
    wanted = {name: v for name, v in expected(layer, batch).items() if name[-1] != frozen[-1]}
    assert_matches(actual, wanted, dtype_of(layer))


def test_a_step_plans_once(backend):
    layer = make_layer(backend)
    batch = make_batch(layer, [9, 0, 20, 3])
    kernels = engine_of(layer).kernels
    with mock.patch.object(kernels, "group", wraps=kernels.group) as group:
        batch.step(layer)
    assert group.call_count == 1


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_backward_follows_a_recomputation_that_routes_otherwise(backend, dtype):
    layer = make_layer(backend, dtype=dtype)
    first, second = make_batch(layer, [9, 0, 16, 3], surplus=4), make_batch(layer, [1, 17, 0, 14])
    wanted = expected(layer, second)
    actual = input_grads_after_recomputation(layer, first, second)
    assert_matches(actual, {name: wanted[name] for name in actual}, dtype_of(layer))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_storage_may_move_between_steps(backend, layout):
    layer = make_layer(backend, layout=layout)
    check_step(layer, make_batch(layer, [3, 4, 5, 6]))
    # As Megatron's DDP does: one flat buffer, last parameter first, with uneven padding.
    size = 2 * sum(p.numel() for p in layer.parameters())
    flat = torch.full((size,), torch.nan, dtype=dtype_of(layer), device=DEVICE)
    start = 0
    for index, parameter in enumerate(reversed(list(layer.parameters()))):
        view = flat[start : start + parameter.numel()].view_as(parameter)
        old, parameter.data = parameter.data, view.copy_(parameter.data)
        old.fill_(torch.nan)
        start += parameter.numel() + 16 // flat.itemsize * (index % 3)
    layer.zero_grad()
    check_step(layer, make_batch(layer, [6, 5, 4, 3]))


@pytest.mark.filterwarnings("ignore:Expert parameters or their main_grad")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_misaligned_and_strided_tensors(backend, layout):
    def misaligned(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    layer = make_layer(backend, layout=layout)
    for parameter in layer.linear_fc1.parameters():
        parameter.data = misaligned(parameter.data)
    for parameter in layer.linear_fc2.parameters():
        parameter.data = torch.stack([parameter.data] * 2, dim=-1)[..., 0]
    for parameter in layer.parameters():
        parameter.main_grad = misaligned(torch.ones_like(parameter))
    batch = make_batch(layer, [3, 0, 5, 6])
    for tensor in (batch.x, batch.probs, batch.dy):
        tensor.data = misaligned(tensor.data)
    wanted = expected(layer, batch)
    wanted |= {name: wanted[name] + 1 for name in stacked(layer)}
    actual = {"y": batch.step(layer), "x": batch.x.grad, "probs": batch.probs.grad}
    assert_matches(actual | main_grads(layer), wanted, dtype_of(layer))


_ANY = given(
    counts=st.lists(st.just(0) | st.integers(0, 140), min_size=1, max_size=4),
    surplus=st.integers(0, 40),
    hidden=st.integers(1, 10),
    ffn=st.integers(1, 10),
    activation=st.sampled_from(oracle.ACTIVATIONS),
    bias=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
)


def check_configuration(backend, counts, surplus, hidden, ffn, activation, bias, dtype, layout):
    options = {"activation": activation, "bias": bias, "dtype": dtype, "layout": layout}
    layer = make_layer(backend, len(counts), 8 * hidden, 8 * ffn, **options)
    check_step(layer, make_batch(layer, counts, surplus))


@pytest.mark.parametrize("examples", [3, exhaustive(15)])
@pytest.mark.slow
def test_any_configuration(backend, examples):
    if DEVICE.type == "cuda" and examples > 4:
        pytest.skip("on a GPU, every new width is a new compilation")
    settings(max_examples=examples)(_ANY(check_configuration))(backend)


@given(
    hidden=st.integers(2, 21),
    ffn=st.integers(2, 21),
    counts=st.lists(st.integers(2, 9), min_size=1, max_size=5),
)
def test_torch_backend_takes_any_size(hidden, ffn, counts):
    layer = make_layer("torch", len(counts), hidden, ffn, dtype=torch.float64)
    check_step(layer, make_batch(layer, counts))
