"""Cached FP8 weights give the bits of a layer that quantises them for every GEMM."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_plugin import make_graphed
from moe_plugin.layer import graphs
from tests.support import exhaustive
from tests.support.cases import DEVICE, engine_of, give_main_grads, make_batch
from tests.support.fp8_cases import make_layer
from tests.support.graphs import record_launches
from tests.support.quantisations import quantisations
from tests.support.routes import make_routes


def step(layer, seed=0):
    """The parameters' gradients are left unread, as reading them would end the cache."""
    layer.zero_grad()
    batch = make_batch(layer, [3, 2], seed=seed)
    y = batch.step(layer)
    layer.backward_dw()
    return {"y": y, "x": batch.x.grad, "probs": batch.probs.grad}


def assert_same_bits(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


def negate_unseen(layer):
    for parameter in layer.parameters():
        parameter.data.neg_()


@pytest.mark.parametrize(
    "options",
    [{"layout": "per_expert"}, exhaustive({"glu_interleave_size": 8, "delay_wgrad": True})],
    ids=str,
)
def test_a_step_quantises_each_orientation_once_with_recomputation_and_routing(backend, options):
    layer = make_layer(backend, 2, dtype=torch.bfloat16, **options)
    routes = make_routes(layer, tokens=3)

    def micro_batches():
        first = step(layer)
        layer.zero_grad()
        arguments = routes.tokens, routes.indices, routes.weights
        checkpoint(layer.routed, *arguments, use_reentrant=True).backward(routes.dy)
        layer.backward_dw()
        return first, [parameter.grad for parameter in layer.parameters()]

    with quantisations() as count:
        wanted = micro_batches()
        assert count() == 4 + 6
        layer.cache_fp8_weights()
        assert_same_bits(micro_batches(), wanted)
        assert count() == 4 + 6 + 4
    assert layer.backend_name == backend


def step_an_optimizer_of_copies(layer):
    """As Megatron's does."""
    for parameter in layer.parameters():
        master = parameter.detach().float().clone()
        master.grad = parameter.grad.float() if parameter.itemsize < 4 else parameter.grad
        torch.optim.SGD([master]).step()
    negate_unseen(layer)


def step_with_a_closure(layer):
    """A fused step leaves no trace on the weights, and this one begins before the signal."""
    optimizer = torch.optim.Adam(layer.parameters(), 0.05, fused=True)
    optimizer.step(lambda: (layer.cache_fp8_weights(), step(layer)))


def step_on_gradients_from_before_the_signal(layer):
    layer.train()
    layer.cache_fp8_weights()
    make_batch(layer, [3, 2]).forward(layer)
    torch.optim.Adam(layer.parameters(), 0.05, fused=True).step()


def step_on_returned_gradients(layer):
    layer.zero_grad()
    torch.autograd.grad(make_batch(layer, [3, 2]).forward(layer).sum(), [*layer.parameters()])
    negate_unseen(layer)


def step_on_main_grad(layer):
    give_main_grads(layer)
    step(layer)
    for parameter in layer.parameters():
        parameter.data.sub_(parameter.main_grad)
        del parameter.main_grad


def step_after_a_compiled_call(layer):
    with FlopCounterMode(display=False):  # Like the compiler, it takes the custom op.
        step(layer)
    negate_unseen(layer)


def swap_and_promise_again(layer):
    negate_unseen(layer)
    layer.cache_fp8_weights()


EVENTS = {
    "an optimizer's step": step_an_optimizer_of_copies,
    "a fused step with a closure": step_with_a_closure,
    "a step on older gradients": step_on_gradients_from_before_the_signal,
    "a step on what autograd.grad returned": step_on_returned_gradients,
    "a step on main_grad": step_on_main_grad,
    "a step after a compiled call": step_after_a_compiled_call,
    "train() in training mode": lambda layer: negate_unseen(layer.train()),
    "a swap through .data, and the call": swap_and_promise_again,
    "a new .data": lambda layer: [setattr(p, "data", -p.data) for p in layer.parameters()],
    "a change in place": lambda layer: [p.detach().neg_() for p in layer.parameters()],
    "a load": lambda layer: (layer.load_state_dict({}, strict=False), negate_unseen(layer)),
    "a move": lambda layer: negate_unseen(layer.to(DEVICE)),
    "eval()": lambda layer: negate_unseen(layer.eval()),
}


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("delay", [False, True])
def test_no_weight_is_stale_after(event, delay):
    layer = make_layer("torch", 2, delay_wgrad=delay)
    layer.cache_fp8_weights()
    before = step(layer)
    EVENTS[event](layer)
    assert_same_bits(after := step(layer), step(copy.deepcopy(layer)))
    assert not torch.equal(after["y"], before["y"])


def test_layers_that_share_an_engine_keep_their_own_and_autocast_gets_others():
    first, second = (make_layer("torch", 2, 16, 16, activation="gelu") for _ in range(2))
    negate_unseen(second)
    assert engine_of(first) is engine_of(second)
    for layer in (first, second):
        layer.cache_fp8_weights()
    for casts in (False, True):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=casts):
            for layer in (first, second):
                batch = make_batch(layer, [3, 2])
                assert_same_bits(batch.forward(layer), batch.forward(copy.deepcopy(layer)))


def test_the_cache_is_in_no_state_dict_or_pickle_and_an_optimizers_step_frees_it():
    layer = make_layer("torch", 2)
    with torch.no_grad():
        make_batch(layer, [3, 2]).forward(layer)
        before = len(pickle.dumps(layer)), [*layer.state_dict()]
        layer.cache_fp8_weights()
        make_batch(layer, [3, 2]).forward(layer)
    assert (len(pickle.dumps(layer)), [*layer.state_dict()]) == before
    step(layer)
    optimizer = torch.optim.SGD(layer.parameters())
    optimizer.zero_grad(set_to_none=False)
    assert len(layer._weight_cache.kept) == 4
    optimizer.step()
    assert not layer._weight_cache.kept
    assert all(type(parameter.grad) is torch.Tensor for parameter in layer.parameters())


@pytest.mark.parametrize("backend", ["triton_sm_90"], indirect=True)
@pytest.mark.slow
def test_a_graphs_buffers_are_refilled_before_its_replay(backend):
    layer = make_layer(backend, 2, dtype=torch.bfloat16)
    sample = make_batch(layer, [3, 2])
    capture = graphs._capture if DEVICE.type == "cuda" else record_launches
    with mock.patch.object(graphs, "_capture", capture):
        graphed = make_graphed(layer, (sample.x, sample.counts, sample.probs))
    graphed.cache_fp8_weights()
    for event, launches in ((None, 4), (None, 0), (step_an_optimizer_of_copies, 4)):
        if event:
            event(graphed)
        with quantisations() as count:
            actual = copy.deepcopy(step(graphed))
        assert count() == launches
        assert_same_bits(actual, step(copy.deepcopy(layer)))
