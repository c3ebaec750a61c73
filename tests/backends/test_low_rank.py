"""LoRA's factors on every backend, against the float64 loop over the merged weights."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_plugin import make_graphed, routed_experts
from moe_plugin.errors import SettingError
from tests.support import exhaustive
from tests.support.cases import (
    DEVICE,
    give_main_grads,
    grads,
    main_grads,
    make_batch,
    make_layer,
    stacked,
)
from tests.support.low_rank import adapt, check, make_factors, merged_results, through_function
from tests.support.routes import gathering, make_routes


@pytest.mark.parametrize("fused", [False, True], ids=["copied", "fused"])
@pytest.mark.parametrize(
    ("ranks", "shared"),
    [
        ((16, 5), ()),
        ((0, 72), ("B2",)),
        exhaustive((1, 0), ("A1",)),
        exhaustive((256, 129), ("A1", "B1", "A2", "B2")),
    ],
    ids=str,
)
def test_routed_step_over_frozen_weights(backend, fused, ranks, shared):
    with gathering(fused):
        layer = make_layer(backend, hidden=40).requires_grad_(False)
        factors, routes = make_factors(layer, ranks, shared), make_routes(layer)
        routes.indices[routes.indices == 2] = 3
        actual = check(layer, factors, routes, through_function(layer, factors, routes, backend))
    for name in factors.keys() - shared:
        assert not actual[name][2].any(), "an empty expert's gradient is zero"


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"layout": "per_expert", "delay_wgrad": True, "glu_interleave_size": 8}, [131, 0, 1, 9]),
        exhaustive({"bias": False, "dtype": torch.bfloat16}, [3, 0, 1, 9]),
        exhaustive({"activation": "gelu", "hidden": 264, "ffn": 136}, [0, 0, 7, 0]),
    ],
    ids=str,
)
def test_sorted_rows_with_trained_weights(backend, options, counts):
    layer = make_layer(backend, **options)
    factors, batch = make_factors(layer, (3, 20)), make_batch(layer, counts, surplus=3)
    adapt(layer, factors)
    give_main_grads(layer)
    check(layer, factors, batch, lambda: batch.forward(layer), main_grads)
    assert (layer._engine.last.name, layer._engine.last.problem.ranks) == (backend, (3, 20))


def test_no_rows(backend):
    layer = make_layer(backend).requires_grad_(False)
    factors, batch = make_factors(layer, (2, 2)), make_batch(layer, [0] * 4)
    adapt(layer, factors)
    batch.step(layer)
    assert not any(factor.grad.any() for factor in factors.values())


def recomputed(forward):
    return lambda: checkpoint(forward, use_reentrant=False)


def compiled(forward):
    torch.compiler.reset()
    return torch.compile(forward, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    ("wrap", "ranks", "frozen"),
    [
        (recomputed, (4, 2), ["x"]),
        (recomputed, (4, 2), ["A1", "B1", "A2"]),
        (compiled, (4, 2), ["A2", "B2"]),
        (compiled, (0, 2), ["w1", "b1"]),
        exhaustive(compiled, (3, 0), ["x", "w1", "b1"]),
    ],
)
def test_recomputed_and_compiled_with_some_frozen(wrap, ranks, frozen):
    layer = make_layer("torch")
    factors, routes = make_factors(layer, ranks, shared=["A2"]), make_routes(layer)
    leaves = {"x": routes.tokens, **factors, **stacked(layer, lambda parameter: parameter)}
    for name in frozen:
        leaves[name].requires_grad_(False)

    def trained(layer):
        return {name: grad for name, grad in grads(layer).items() if name not in frozen}

    check(layer, factors, routes, wrap(through_function(layer, factors, routes)), trained)


def test_checkpointing_frees_temporary_factors():
    layer = make_layer("torch").requires_grad_(False)
    factors, routes, made = make_factors(layer, (4, 0)), make_routes(layer), []

    def forward():
        made.append(weakref.ref((scaled := 2 * factors["B1"]).untyped_storage()))
        return through_function(layer, factors | {"B1": scaled}, routes)()

    y = recomputed(forward)()
    assert y.requires_grad
    assert made[0]() is None


def test_a_small_update_survives_bfloat16_weights():
    """Merged in bfloat16, an update of a thousandth of the weights' spread is mostly lost."""
    layer = make_layer("torch", hidden=256, ffn=128, bias=False, dtype=torch.bfloat16)
    factors, routes = make_factors(layer, (0, 8)), make_routes(layer, torch.zeros(4096, 1).long())
    factors["B2"].data *= 1e-3
    inputs = routes.tokens, routes.weights, routes.dy
    with torch.no_grad():
        moved = [through_function(layer, each, routes)().double() for each in (factors, {})]
    exact = [merged_results(layer, each, *inputs, indices=routes.indices) for each in (factors, {})]
    actual, wanted = moved[0] - moved[1], exact[0]["y"] - exact[1]["y"]
    # The outputs' own rounding is noise, which this projection averages away.
    assert (actual * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.02)


def test_nothing_as_large_as_a_weight_is_made(monkeypatch):
    monkeypatch.setattr("moe_plugin.layer.routed_experts.prefers_op", lambda weights: False)
    layer = make_layer("torch", hidden=64, ffn=64).requires_grad_(False)
    factors, routes = make_factors(layer, (2, 2)), make_routes(layer, tokens=4)
    existing, sizes = {p.untyped_storage().data_ptr() for p in layer.parameters()}, []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            if torch.is_tensor(out) and not out.is_meta:
                sizes.append(out.numel() * (out.untyped_storage().data_ptr() not in existing))
            return out

    with Sizes():
        through_function(layer, factors, routes)().backward(routes.dy)
    assert 0 < max(sizes) < 64 * 64


def test_flops_include_the_factors():
    layer = make_layer("torch", hidden=32, ffn=24).requires_grad_(False)
    routes, totals = make_routes(layer, tokens=5, top_k=2), []
    for factors in (make_factors(layer, (4, 0)), {}):
        with FlopCounterMode(display=False) as counter:
            through_function(layer, factors, routes)().backward(routes.dy)
        totals.append(counter.get_total_flops())
    assert totals[0] - totals[1] == 3 * 2 * 10 * 4 * (32 + 48)


A, B = torch.zeros(4, 2, 32, device=DEVICE), torch.zeros(4, 48, 2, device=DEVICE)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ((A, B), r"pass \(\(A1, B1\), \(A2, B2\)\)"),
        (((B, A), None), r"A has shape \(4, 48, 2\)"),
        ((None, (A, B)), r"pass \(4, 2, 24\), or \(2, 24\)"),
        (((A, B[..., :1]), None), r"B has shape \(4, 48, 1\)"),
        (((A[:3], B), None), r"A has shape \(3, 2, 32\)"),
        (((A[:, :0], B[..., :0]), None), "a rank of at least 1"),
        (((A, None), None), "a factor of NoneType"),
        (((A.long(), B), None), "A is torch.int64"),
        (((A, B.to("meta")), None), "B is on meta"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_wrong_factors_are_refused(lora, message):
    layer = make_layer("torch")
    routes, weights = make_routes(layer), stacked(layer, lambda parameter: parameter)
    with pytest.raises((TypeError, ValueError), match=message):
        routed_experts(routes.tokens, routes.indices, routes.weights, **weights, lora=lora)


def test_fp8_and_graphs_refuse_factors():
    layer = make_layer("torch", fp8="blockwise")
    adapt(layer, make_factors(layer, (2, 0)))
    batch = make_batch(layer, [1, 1, 1, 1])
    with pytest.raises(SettingError, match="LoRA on the experts cannot run with fp8='blockwise'"):
        batch.forward(layer)
    with pytest.raises(SettingError, match="cannot replay a layer that has LoRA"):
        make_graphed(layer, (batch.x, batch.counts, batch.probs))
