import copy
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from moe_plugin.functional import gradients
from moe_plugin.layer import wgrad_queue
from tests.support.cases import (
    DEVICE,
    assert_matches,
    expected_parameter_grads,
    give_main_grads,
    grads,
    main_grads,
    make_batch,
    make_layer,
    stacked,
)

pytestmark = pytest.mark.smoke


@pytest.fixture(params=["stacked", "per_expert"])
def layer(request):
    return make_layer("torch", layout=request.param, delay_wgrad=True)


@pytest.fixture
def batch(layer):
    return make_batch(layer, [5, 0, 9, 3])


def peek(gradient):
    """The sum so far, without the read that would finish it."""
    return getattr(gradient, "gradient", gradient)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("layout", ["stacked", "per_expert"])
@pytest.mark.parametrize("read", [grads, main_grads])
def test_micro_batches_add_up_oldest_first(backend, layout, read):
    layer = make_layer(backend, layout=layout, delay_wgrad=True)
    if read is main_grads:
        give_main_grads(layer)
    counts = ([5, 0, 9, 3], [0, 0, 0, 0], [1, 20, 0, 2])
    batches = [make_batch(layer, each, surplus=2, seed=i) for i, each in enumerate(counts)]
    for batch in batches:
        batch.step(layer)
    for done in (1, 2, 3):
        layer.backward_dw()
        so_far = stacked(layer, lambda p: peek(p.main_grad if read is main_grads else p.grad))
        assert_matches(so_far, expected_parameter_grads(layer, *batches[:done]))
    assert_matches(read(layer), so_far)
    assert all(type(getattr(p, "main_grad", p.grad)) is torch.Tensor for p in layer.parameters())


@pytest.mark.parametrize("odd", ["overwritten", "bf16", "absent"])
def test_one_expert_whose_main_grad_is_unlike_the_others(odd):
    options = {"layout": "per_expert", "dtype": torch.bfloat16, "delay_wgrad": True}
    alike, layer = (make_layer("triton", **options) for _ in range(2))
    give_main_grads(alike)
    give_main_grads(layer, fill=1.0)
    weight = layer.linear_fc2.weight2
    weight.overwrite_main_grad = odd == "overwritten"
    if odd != "overwritten":
        weight.main_grad = torch.zeros_like(weight) if odd == "bf16" else None
    for each in (alike, layer):
        make_batch(each, [5, 0, 9, 3]).step(each)
        each.backward_dw()
    found, wanted = weight.grad if odd == "absent" else weight.main_grad, main_grads(alike)["w2"]
    assert torch.equal(found, wanted[2].to(found.dtype))
    assert torch.equal(layer.linear_fc2.weight0.main_grad, 1 + wanted[0])


def test_a_wgrad_that_waits_does_not_keep_the_graph_before_the_layer(layer, batch):
    x, dy = (Identity.apply(each.detach().requires_grad_()) for each in (batch.x, batch.dy))
    nodes = [weakref.ref(each.grad_fn) for each in (x, dy)]
    layer(x, batch.counts, batch.probs).backward(dy)
    del x, dy
    assert [node() for node in nodes] == [None, None]
    assert len(layer._queue) == 1


def test_need_backward_dw(layer):
    assert layer.need_backward_dw()
    assert not layer.requires_grad_(False).need_backward_dw()
    assert not make_layer("torch").need_backward_dw()


def test_backward_dw_with_nothing_waiting_is_an_error(layer, batch):
    torch.autograd.grad(batch.forward(layer), batch.x, batch.dy)  # asks for no weight gradient
    with pytest.raises(RuntimeError, match="once after each backward"):
        layer.backward_dw()


def test_backward_dw_does_nothing_when_undelayed_or_frozen(layer, batch):
    undelayed = make_layer("torch")
    batch.step(undelayed)
    batch.step(layer.requires_grad_(False))
    undelayed.backward_dw()
    layer.backward_dw()
    assert_matches(grads(undelayed), expected_parameter_grads(undelayed, batch))
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_inputs_that_need_no_gradient(layer, batch):
    layer(batch.x.detach(), batch.counts, batch.probs.detach()).backward(batch.dy)
    with torch.no_grad():
        layer.backward_dw()
    assert_matches(grads(layer), expected_parameter_grads(layer, batch))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activation_checkpointing(layer, batch, use_reentrant):
    y = checkpoint(layer, batch.x, batch.counts, batch.probs, use_reentrant=use_reentrant)
    y.backward(batch.dy)
    layer.backward_dw()
    assert_matches(grads(layer), expected_parameter_grads(layer, batch))


class Identity(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, tensor: tensor)


@pytest.mark.filterwarnings("ignore:delay_wgrad")
@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("view", [lambda p: p.expand_as(p), lambda p: p.view_as(p), Identity.apply])
def test_gradients_pass_through_identity_views_of_the_parameters(view, delay):
    layer = make_layer("torch", delay_wgrad=delay)
    batch = make_batch(layer, [5, 0, 9, 3])
    views = {name: view(parameter) for name, parameter in layer.named_parameters()}
    y = torch.func.functional_call(layer, views, (batch.x, batch.counts, batch.probs))
    y.backward(batch.dy)
    layer.backward_dw()
    assert_matches(grads(layer), expected_parameter_grads(layer, batch))


@pytest.mark.parametrize("changed", ["x", "probs", "dy"])
def test_an_operand_modified_while_waiting_is_an_error(layer, batch, changed):
    batch.step(layer)
    with torch.no_grad():
        getattr(batch, changed).zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        layer.backward_dw()


def test_an_operand_freed_while_waiting_is_an_error(layer, batch):
    batch.step(layer)
    batch.x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="was freed"):
        layer.backward_dw()


def test_another_stream_waits_for_the_dgrads_and_is_recorded_on_every_buffer(monkeypatch):
    layer = make_layer("triton", delay_wgrad=True)
    backward, side = (mock.Mock(device=DEVICE) for _ in range(2))
    monkeypatch.setattr(wgrad_queue, "stream_of", lambda _: backward)
    batch = make_batch(layer, [5, 0, 9, 3])
    batch.step(layer)

    recorded, read = [], []
    monkeypatch.setattr(gradients, "stream_of", lambda _: side)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *pair: recorded.append(pair))
    monkeypatch.setattr(
        "moe_plugin.backends.triton.launch.TritonKernels.wgrad",
        lambda _, groups, operands, into: read.extend([groups.offsets, *operands[1:]]),
    )
    layer.backward_dw()
    side.wait_event.assert_called_once_with(backward.record_event.return_value)
    addresses = {tensor.data_ptr() for tensor in read if tensor is not None}
    assert len(addresses) == 6  # the offsets, x, dh, a, dy and the probabilities
    assert addresses <= {tensor.data_ptr() for tensor, stream in recorded if stream is side}


def test_a_copy_starts_with_nothing_waiting(layer, batch):
    batch.step(layer)
    with pytest.raises(RuntimeError, match="no weight gradients"):
        copy.deepcopy(layer).backward_dw()


@pytest.mark.parametrize("with_x", [False, True])
def test_backward_with_the_parameters_among_its_inputs(layer, batch, with_x):
    asked = [*layer.linear_fc1.parameters()]
    batch.forward(layer).backward(batch.dy, inputs=[*asked, *[batch.x] * with_x])
    layer.backward_dw()
    assert all(parameter.grad is None for parameter in layer.linear_fc2.parameters())
    found = stacked(layer, lambda p: p.detach() if p.grad is None else p.grad)
    wanted = expected_parameter_grads(layer, batch)
    assert_matches(
        {n: found[n] for n in found if "1" in n}, {n: wanted[n] for n in found if "1" in n}
    )


def test_autograd_grad_returns_the_parameters_gradients(layer, batch):
    returned = torch.autograd.grad(batch.forward(layer), [*layer.parameters()], batch.dy)
    layer.backward_dw()
    by_parameter = dict(zip(layer.parameters(), returned, strict=True))
    assert_matches(stacked(layer, by_parameter.get), expected_parameter_grads(layer, batch))
    assert all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.filterwarnings("ignore:delay_wgrad")
def test_a_cached_parametrization_that_is_used_twice():
    def gradient(delay):
        layer = make_layer("torch", delay_wgrad=delay)
        parametrize.register_parametrization(layer.linear_fc1, "weight", torch.nn.Tanh())
        batch = make_batch(layer, [5, 0, 9, 3])
        with parametrize.cached():
            (batch.forward(layer) + batch.forward(layer)).backward(batch.dy)
        layer.backward_dw()
        layer.backward_dw()
        return layer.linear_fc1.parametrizations.weight.original.grad

    torch.testing.assert_close(gradient(True), gradient(False))
