"""GroupedMLP in the ordinary ways of using a PyTorch module."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_plugin import GroupedMLP
from tests.support.cases import (
    DEVICE,
    assert_matches,
    check_step,
    expected,
    expected_parameter_grads,
    give_main_grads,
    grads,
    main_grads,
    make_batch,
    make_layer,
    stacked,
)

pytestmark = pytest.mark.smoke
COUNTS = [5, 0, 9, 3]


@pytest.fixture(params=["stacked", "per_expert"])
def layer(request):
    return make_layer("torch", layout=request.param)


@pytest.fixture
def batch(layer):
    return make_batch(layer, COUNTS)


def test_import_is_light():
    code = (
        "import sys, torch, moe_plugin;"
        "layer = moe_plugin.GroupedMLP(2, 8, 8);"
        "layer(torch.ones(2, 8), [1, 1], torch.ones(2)).sum().backward();"
        "print({'megatron', 'triton', 'transformer_engine'} & set(sys.modules),"
        " torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() False\n"


def test_parameter_names_shapes_and_order():
    def shapes(**options):
        return [(n, tuple(p.shape)) for n, p in GroupedMLP(2, 8, 3, **options).named_parameters()]

    assert shapes(activation="gelu") == [
        ("linear_fc1.weight", (2, 3, 8)),
        ("linear_fc2.weight", (2, 8, 3)),
    ]
    assert shapes(bias=True, layout="per_expert")[:5] == [
        ("linear_fc1.weight0", (6, 8)),
        ("linear_fc1.bias0", (6,)),
        ("linear_fc1.weight1", (6, 8)),
        ("linear_fc1.bias1", (6,)),
        ("linear_fc2.weight0", (8, 3)),
    ]
    assert GroupedMLP(2, 8, 3).linear_fc1.bias is None


def test_layouts_start_equal_and_experts_differ():
    one, many = (stacked(make_layer("torch", layout=name)) for name in ("stacked", "per_expert"))
    assert all(torch.equal(one[name], many[name]) for name in one)
    assert not torch.equal(one["w1"][0], one["w1"][1])


def test_gradcheck():
    layer = make_layer("torch", 2, 3, 2, dtype=torch.float64, clamp=0.7, linear_offset=1)
    batch = make_batch(layer, [2, 3])
    names = [name for name, _ in layer.named_parameters()]

    def call(x, probs, *parameters):
        replaced = dict(zip(names, parameters, strict=True))
        return torch.func.functional_call(layer, replaced, (x, batch.counts, probs))

    assert torch.autograd.gradcheck(call, (batch.x, batch.probs, *layer.parameters()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_and_then_with(layer, batch, mode):
    with mode():
        y = batch.forward(layer.eval())
    assert not y.requires_grad
    assert torch.equal(y, check_step(layer.train(), batch)["y"])


def test_built_under_inference_mode():
    with torch.inference_mode():
        layer = make_layer("torch")
        assert make_batch(layer, COUNTS).forward(layer).isfinite().all()


def test_gradients_accumulate_over_calls_and_repeated_backward(layer, batch):
    other = make_batch(layer, [0, 7, 1, 1], seed=1)
    y = batch.forward(layer)
    torch.autograd.backward([y, other.forward(layer)], [batch.dy, other.dy], retain_graph=True)
    y.backward(batch.dy)
    assert_matches(grads(layer), expected_parameter_grads(layer, batch, batch, other))


def test_inputs_that_need_no_gradient(layer, batch):
    layer(batch.x.detach(), COUNTS, batch.probs.detach()).backward(batch.dy)
    assert_matches(grads(layer), expected_parameter_grads(layer, batch))


@pytest.mark.parametrize("frozen", ["linear", "weight", "bias", "fc1", "2"])
def test_frozen_parameters_get_nothing_and_the_rest_are_right(layer, batch, frozen):
    reference = copy.deepcopy(layer)
    wanted_dx = check_step(reference, make_batch(layer, COUNTS))["x"]
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(frozen not in name)
    batch.step(layer)
    assert torch.equal(batch.x.grad, wanted_dx)
    for ours, full in zip(layer.parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours.grad, full.grad) if ours.requires_grad else ours.grad is None


def test_strided_inputs_a_broadcast_gradient_and_an_output_modified_in_place(layer, batch):
    batch.dy.fill_(2)
    wanted = expected(layer, batch)
    x, probs = batch.x.T.contiguous().T, torch.stack([batch.probs] * 2, dim=1)[:, 0]
    counts = torch.stack([batch.counts] * 2, dim=1)[:, 0]
    layer(x, counts, probs).mul_(2).sum().backward()
    del wanted["y"]
    assert_matches({"x": batch.x.grad, "probs": batch.probs.grad, **grads(layer)}, wanted)


@pytest.mark.parametrize(
    "convert", [list, tuple, torch.IntTensor, torch.ByteTensor, np.uint32, np.uint64]
)
def test_counts_of_any_integer_kind(layer, batch, convert):
    assert torch.equal(layer(batch.x, convert(COUNTS), batch.probs), batch.forward(layer))


def test_counts_may_be_reused_before_backward(layer, batch):
    wanted = expected_parameter_grads(layer, batch)
    y = batch.forward(layer)
    batch.counts.fill_(1)
    y.backward(batch.dy)
    assert_matches(grads(layer), wanted)


@pytest.mark.parametrize("changed", ["x", "weight"])
def test_modifying_what_backward_needs_is_an_error(layer, batch, changed):
    y = batch.forward(layer)
    with torch.no_grad():
        (batch.x if changed == "x" else next(layer.parameters())).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(batch.dy)


def test_second_derivatives_are_refused(layer, batch):
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(batch.forward(layer).sum(), batch.x, create_graph=True)


def test_autograd_grad_returns_gradients_and_leaves_main_grad_alone(layer, batch):
    give_main_grads(layer)
    torch.autograd.grad(batch.forward(layer), batch.x, batch.dy)
    batch.forward(layer).backward(batch.dy, inputs=[batch.probs])
    returned = torch.autograd.grad(batch.forward(layer), list(layer.parameters()), batch.dy)
    by_parameter = dict(zip(layer.parameters(), returned, strict=True))
    assert_matches(stacked(layer, by_parameter.get), expected_parameter_grads(layer, batch))
    assert not any(grad.any() for grad in main_grads(layer).values())


def test_main_grad_on_some_parameters_only(layer, batch):
    for parameter in list(layer.parameters())[::3]:
        parameter.main_grad = torch.ones_like(parameter)
    batch.step(layer)
    assert all((p.grad is None) == hasattr(p, "main_grad") for p in layer.parameters())
    actual = stacked(layer, lambda p: p.main_grad - 1 if p.grad is None else p.grad)
    assert_matches(actual, expected_parameter_grads(layer, batch))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activation_checkpointing_reaches_main_grad(layer, batch, use_reentrant):
    give_main_grads(layer)
    y = checkpoint(layer, batch.x, batch.counts, batch.probs, use_reentrant=use_reentrant)
    y.backward(batch.dy)
    assert_matches(main_grads(layer), expected_parameter_grads(layer, batch))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("layout", ["stacked", "per_expert"])
def test_autocast(backend, layout):
    layer = make_layer(backend, layout=layout)
    batch = make_batch(layer, COUNTS)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = batch.forward(layer)
        y.backward(batch.dy.bfloat16())
    assert (y.dtype, batch.x.grad.dtype) == (torch.bfloat16, torch.float32)
    actual = {"y": y, "x": batch.x.grad, "probs": batch.probs.grad, **grads(layer)}
    assert_matches(actual, expected(layer, batch), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_conversion_after_a_step(layer, batch, dtype):
    batch.step(layer)
    layer.to(dtype).zero_grad()
    check_step(layer, make_batch(layer, COUNTS))


def test_copies_are_independent(layer, batch):
    y = batch.step(layer)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    loaded = make_layer(
        "torch", seed=1, layout="stacked" if layer.linear_fc1.stacked else "per_expert"
    )
    loaded.load_state_dict(layer.state_dict())
    copies = [copy.deepcopy(layer), torch.load(file, weights_only=False), loaded]
    layer.reset_parameters()
    assert not torch.equal(batch.forward(layer), y)
    assert all(torch.equal(batch.forward(each), y) for each in copies)


def test_built_on_the_meta_device():
    with torch.device("meta"):
        layer = GroupedMLP(4, 32, 24, bias=True)
        assert layer(torch.empty(17, 32), COUNTS, torch.empty(17)).shape == (17, 32)
    layer.to_empty(device=DEVICE).reset_parameters()
    layer.oracle_options = {}
    check_step(layer, make_batch(layer, COUNTS))


@pytest.mark.parametrize("delay", [False, True])
def test_backward_on_the_meta_device(delay):
    with torch.device("meta"):
        layer = GroupedMLP(4, 32, 24, bias=True, delay_wgrad=delay)
        x, probs = torch.empty(17, 32, requires_grad=True), torch.empty(17, requires_grad=True)
        layer(x, torch.tensor(COUNTS), probs).sum().backward()
    layer.backward_dw()
    assert all(t.grad.shape == t.shape and t.grad.is_meta for t in (x, probs, *layer.parameters()))


@pytest.mark.parametrize(("dtype", "delay"), [(torch.float32, False), (torch.bfloat16, True)])
def test_a_flop_counter_sees_each_gemm_once(dtype, delay):
    layer = make_layer("torch", dtype=dtype, delay_wgrad=delay)
    batch, forward = make_batch(layer, COUNTS), 2 * 17 * 32 * 3 * 24
    batch.counts = batch.counts.cpu()
    with FlopCounterMode(display=False) as counter:
        y = batch.forward(layer)
        assert counter.get_total_flops() == forward
        y.backward(batch.dy)
        layer.backward_dw()
    assert counter.get_total_flops() == 3 * forward
    assert_matches(grads(layer), expected_parameter_grads(layer, batch), dtype)


def test_a_state_dict_loads_into_the_other_layout(layer):
    layout = "per_expert" if layer.linear_fc1.stacked else "stacked"
    other = make_layer("torch", seed=1, layout=layout)
    nn.Sequential(other).load_state_dict(nn.Sequential(layer).state_dict())
    torch.testing.assert_close(stacked(other), stacked(layer), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"(?s)Unexpected key.*linear_fc1.weight"):
        make_layer("torch", experts=3, layout=layout).load_state_dict(layer.state_dict())


def test_hooks_on_both_linears_run_at_every_step(layer, batch):
    batch.step(layer)
    calls = []
    for linear in (layer.linear_fc1, layer.linear_fc2):
        linear.register_forward_pre_hook(lambda *_: calls.append("before"))
        linear.register_forward_hook(lambda *_: calls.append("after"))
    batch.step(layer)
    assert calls == ["before", "after"] * 2


def test_parametrization():
    class Double(nn.Module):
        def forward(self, weight):
            return 2 * weight

    layer, doubled = make_layer("torch"), make_layer("torch")
    doubled.linear_fc1.weight.data *= 2
    parametrize.register_parametrization(layer.linear_fc1, "weight", Double())
    for each in (layer, doubled):
        make_batch(each, COUNTS).step(each)
    original = layer.linear_fc1.parametrizations.weight.original
    assert torch.equal(original.grad, 2 * doubled.linear_fc1.weight.grad)


def test_torch_compile_does_not_recompile_as_counts_change(layer):
    compiled = torch.compile(layer, backend="aot_eager")
    make_batch(layer, COUNTS).step(compiled)
    layer.zero_grad()
    batch = make_batch(layer, COUNTS[::-1])
    with torch.compiler.set_stance("fail_on_recompile"):
        batch.step(compiled)
    assert_matches(grads(layer), expected_parameter_grads(layer, batch))


def test_repr_shows_the_configuration():
    text = repr(GroupedMLP(2, 8, 4, activation="geglu", clamp=7))
    assert "activation='geglu', clamp=7" in text
    assert "num_experts=2, in_features=8, out_features=8, bias=False" in text
