"""`GroupedMLP.routed` in the company that users keep it in."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_plugin import GroupedMLP
from tests.support.cases import assert_matches, give_main_grads, grads, main_grads, make_layer
from tests.support.routes import check_routed, expected_routed, make_routes


def test_micro_batches_accumulate_with_recomputation_and_every_wgrad_at_the_end():
    layer = make_layer("torch", delay_wgrad=True)
    give_main_grads(layer)
    batches = [make_routes(layer, seed=seed) for seed in range(2)]
    for routes, reentrant in zip(batches, (False, True), strict=True):
        arguments = routes.tokens, routes.indices, routes.weights
        checkpoint(layer.routed, *arguments, use_reentrant=reentrant).backward(routes.dy)
    assert len(layer._queue) == 2
    for _ in batches:
        layer.backward_dw()
    first, second = (expected_routed(layer, routes) for routes in batches)
    assert_matches(
        main_grads(layer), {name: first[name] + second[name] for name in main_grads(layer)}
    )


def test_tokens_changed_before_a_delayed_wgrad_are_an_error():
    layer = make_layer("torch", delay_wgrad=True)
    routes = make_routes(layer)
    routes.forward(layer).backward(routes.dy)
    routes.tokens.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified in place after backward"):
        layer.backward_dw()


def test_frozen_experts_keep_no_tokens():
    layer = make_layer("torch").requires_grad_(False)
    routes = make_routes(layer)
    y = routes.forward(layer)
    assert routes.tokens.shape not in [each.shape for each in y.grad_fn.saved_tensors]
    y.backward(routes.dy)
    assert_matches({"x": routes.tokens.grad}, {"x": expected_routed(layer, routes)["x"]})


def test_autocast_views_narrow_indices_and_hooks():
    layer, calls = make_layer("torch"), []
    routes = make_routes(layer)
    layer.register_forward_hook(lambda *_: calls.append(True))
    routes.indices = routes.indices.T.contiguous().T.to(torch.int8)
    with torch.autocast(routes.tokens.device.type, torch.bfloat16):
        y = routes.forward(layer)
    y.backward(routes.dy.bfloat16())
    wanted = expected_routed(layer, routes)
    assert (y.dtype, calls) == (torch.bfloat16, [True])
    assert_matches(grads(layer), {name: wanted[name] for name in grads(layer)}, torch.bfloat16)


def test_interleaved_gate_and_up():
    layer = make_layer("torch", glu_interleave_size=8)
    check_routed(layer, make_routes(layer))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted(device):
    layer = GroupedMLP(4, 32, 24, device=device)
    tokens, weights = (torch.ones(5, n, device=device, requires_grad=True) for n in (32, 2))
    with FlopCounterMode(display=False) as counter:
        layer.routed(tokens, weights.long(), weights).sum().backward()
    assert counter.get_total_flops() == 18 * 10 * 32 * 24


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": torch.tensor([[0, 4]])}, "indices holds 4; use 0 to 3 .* -1 for a dropped"),
        ({"indices": torch.tensor([[-2, 3]])}, "indices holds -2"),
        ({"indices": torch.ones(1, 2)}, "indices is torch.float32; pass integers"),
        ({"indices": [[0, 1]]}, "indices is a list; pass a tensor"),
        ({"weights": torch.ones(2)}, r"weights \(2,\); pass both as \[1, top_k\]"),
        ({"weights": torch.ones(1, 2, dtype=torch.int64)}, "weights is torch.int64"),
        ({"tokens": torch.ones(1, 1, 8)}, r"tokens has shape \(1, 1, 8\); pass \[tokens, 8\]"),
        ({"tokens": torch.ones(1, 8).half()}, "tokens is torch.float16 but the layer computes"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {
        "tokens": torch.ones(1, 8),
        "indices": torch.tensor([[0, 1]]),
        "weights": torch.ones(1, 2),
    }
    with pytest.raises((ValueError, TypeError), match=message):
        GroupedMLP(4, 8, 8).routed(**good | change)


def test_the_fine_grained_shape_keeps_under_1300_mib():
    """With a 256th of its tokens, and an eighth of its widths."""
    layer = GroupedMLP(128, 512, 128, dtype=torch.bfloat16)
    routes = make_routes(layer, torch.rand(128, 128).topk(8).indices)
    kept = {each.data_ptr(): each for each in routes.forward(layer).grad_fn.saved_tensors}.values()
    rows = sum(each.nbytes * (8 if each.dtype == torch.bfloat16 else 1) for each in kept)
    assert 1280 <= rows * 256 / 2**20 <= 1300
