"""`routed` on every backend, in both forms of the gather, against the float64 loop."""

import contextlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moe_plugin.backends.interface import Prepared
from moe_plugin.backends.rows import Gathered, Routing, RowMap
from tests.support import exhaustive
from tests.support.cases import (
    DEVICE,
    engine_of,
    grads,
    make_batch,
    make_layer,
    variant_selected,
    weights_of,
)
from tests.support.routes import as_map, check_routed, gathering, make_routes


@pytest.fixture(params=[False, True], ids=["copied", "fused"])
def fused(request, backend):
    if request.param and backend in ("torch", "te"):
        pytest.skip("this backend always copies")
    with gathering(request.param):
        yield request.param


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "per_expert", "delay_wgrad": True},
        {"bias": False, "dtype": torch.bfloat16, "activation": "squared_relu"},
    ],
    ids=str,
)
def test_routed_step(backend, fused, options):
    layer = make_layer(backend, **options)
    assert engine_of(layer).mover.fuses_gather == fused
    check_routed(layer, make_routes(layer))


@pytest.mark.parametrize(
    "indices",
    [torch.empty(0, 2, dtype=torch.int64), [[-1, -1]] * 3, [[2, 2, 2]] * 2, [[3], [-1], [0], [3]]],
    ids=["no tokens", "all dropped", "one expert thrice", "one slot"],
)
def test_routed_edges(backend, indices):
    layer = make_layer(backend, experts=4, hidden=16, ffn=8)
    check_routed(layer, make_routes(layer, indices))


def by_hand(layer, routes):
    """Gather, `forward`, and a sum in fp32 in the order of the slots."""
    layer.zero_grad()
    flat, top_k = routes.indices.flatten(), routes.indices.shape[1]
    order = torch.cat([(flat == e).nonzero()[:, 0] for e in range(layer.num_experts)])
    x = routes.tokens.detach()[order // top_k].requires_grad_()
    y = layer(x, flat[order].bincount(minlength=layer.num_experts), routes.weights.flatten()[order])
    y.backward(routes.dy[order // top_k])
    layer.backward_dw()

    def summed(rows):
        slots = rows.new_zeros(len(flat), rows.shape[1]).index_copy(0, order, rows.detach())
        return sum(slots.float().unflatten(0, (-1, top_k)).unbind(1)).to(rows.dtype)

    return {"y": summed(y), "x": summed(x.grad), **grads(layer)}


def test_it_equals_copies_made_by_hand_bit_for_bit(backend, fused):
    layer = make_layer(backend, experts=3, dtype=torch.bfloat16)
    routes = make_routes(layer, tokens=21, top_k=5)
    actual, wanted = routes.results(layer), by_hand(layer, routes)
    torch.testing.assert_close({name: actual[name] for name in wanted}, wanted, rtol=0, atol=0)


def test_backward_keeps_no_copy_of_the_rows(backend):
    layer, kept = make_layer(backend, hidden=40, ffn=8), []
    routes = make_routes(layer, tokens=10, top_k=4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        routes.forward(layer)
    wide = [tensor for tensor in kept if tensor.shape[1:] == (40,) or tensor.numel() > 40 * 16]
    assert [tensor.data_ptr() for tensor in wide] == [routes.tokens.data_ptr()]


@pytest.mark.parametrize("experts", [128, 512])
def test_routed_with_as_many_experts_as_real_models_have(experts):
    layer = make_layer("torch", experts, hidden=8, ffn=8)
    indices = torch.randperm(experts + 8, generator=torch.Generator().manual_seed(0)) - 8
    check_routed(layer, make_routes(layer, indices.clamp(min=-1).view(-1, 8)))


@pytest.mark.parametrize(
    "way",
    [
        "torch",
        "cuda_sm90",
        exhaustive("triton"),
        "op",
        pytest.param("compiled", marks=pytest.mark.slow),
    ],
)
def test_a_map_gives_the_results_of_its_list(way):
    with variant_selected("torch" if way in ("op", "compiled") else way) as backend:
        layer = make_layer(backend, delay_wgrad=way == "torch")
        routes = make_routes(layer, [[0, 3], [1, -1], [-1, -1], [2, 3], [0, 1]])
        routes.weights.data[3, 1] = 0  # as if it had underflowed
        wanted = check_routed(layer, routes)
        routing, probs = as_map(layer, routes)
        call = layer
        if way == "compiled":
            torch.compiler.reset()
            call = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
        routes.forward = lambda _: call(routes.tokens, None, probs, routing)
        with FlopCounterMode(display=False) if way == "op" else contextlib.nullcontext() as counter:
            torch.testing.assert_close(routes.results(layer), wanted, rtol=0, atol=0)
        assert way != "op" or counter.get_total_flops() == 18 * 10 * 32 * 24


@pytest.mark.parametrize(
    ("dtype", "experts", "top_k"), [(torch.int64, 4, 2), (torch.bool, 5, 2), (torch.bool, 4, 0)]
)
def test_a_map_that_the_kernels_would_misread_is_refused(dtype, experts, top_k):
    layer, probs = make_layer("torch"), torch.zeros(3, experts, device=DEVICE)
    with pytest.raises(ValueError, match="pass booleans for 4 experts, and a positive top_k"):
        layer(probs.new_zeros(3, 32), None, probs, Routing(probs.to(dtype), top_k=top_k))


@pytest.mark.parametrize("variant", ["triton_descriptors", "cuda_sm90"])
def test_tokens_and_rows_beyond_32_bits(variant):
    """Only the last few are touched, so the rest of the memory is never mapped on a CPU."""
    with variant_selected(variant) as backend, gathering(fused=True):
        layer = make_layer(backend, experts=1, hidden=1024, ffn=8, dtype=torch.float16)
        kernels, near = engine_of(layer).kernels, make_batch(layer, [3]).x.detach()
        far = near.new_empty(2**21 + 3, 1024)
        last = torch.arange(2**21, len(far), dtype=torch.int32, device=DEVICE)
        far[-3:] = near
        row_map = RowMap(last[:1].expand(len(far)), last[:, None].clone())
        assert torch.equal(kernels.combine(far, row_map), near)
        assert torch.equal(kernels.gather(near, row_map)[-3:], near)

        groups, probs = kernels.group(last.new_tensor([3]), 3), torch.ones(3, device=DEVICE)
        h = [
            kernels.fc1_forward(groups, x, probs, Prepared(*weights_of(layer).fc1))[0]
            for x in (near, Gathered(far, RowMap(last, None)))
        ]
        assert torch.equal(*h)


@pytest.mark.slow
def test_under_the_compiler(backend):
    torch.compiler.reset()
    layer = make_layer(backend, dtype=torch.bfloat16)
    routes = make_routes(layer, tokens=9)
    eager = routes.results(layer)
    layer.routed = torch.compile(layer.routed, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(routes.results(layer), eager, rtol=0, atol=0)
    assert layer.backend_name == backend
