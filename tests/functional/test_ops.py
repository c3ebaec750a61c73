"""The layer and `routed_experts` under torch.compile and selective activation checkpointing."""

import functools
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import checkpoint

from moe_plugin import routed_experts
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.functional import ops
from moe_plugin.functional.plans import plan_for
from tests.support import exhaustive
from tests.support.cases import (
    assert_matches,
    expected,
    give_main_grads,
    grads,
    main_grads,
    make_batch,
    make_layer,
    results,
    stacked,
    weights_of,
)
from tests.support.routes import expected_routed, make_routes

pytestmark = pytest.mark.smoke


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Compiled:
    """A layer's two calls, compiled whole."""

    def __init__(self, layer, backend="aot_eager", **options):
        self.layer = layer
        compile_ = functools.partial(torch.compile, backend=backend, fullgraph=True, **options)
        self.forward, self.routed = compile_(layer), compile_(layer.routed)

    def __call__(self, *arguments):
        return self.forward(*arguments)

    def __getattr__(self, name):
        return getattr(self.layer, name)


@pytest.mark.parametrize(("layout", "routed"), [("stacked", True), ("per_expert", False)])
def test_opcheck(layout, routed):
    layer = make_layer("torch", layout=layout, bias=routed)
    inputs = make_routes(layer, [[0, 3], [1, 1]]) if routed else make_batch(layer, [3, 0, 2, 1])
    x, choices, probs, dy = vars(inputs).values()
    weights = weights_of(layer)
    batch = Batch(x, probs, Routing(choices) if routed else choices)
    plan, *_ = plan_for(layer._choice(), batch, weights)
    tensors = list(weights.flat())
    torch.library.opcheck(ops.experts, (plan, x, choices, probs, tensors))
    with torch.no_grad():
        _, h = ops.experts(plan, x, choices, probs, tensors)
    saved, tensors = [h, x.detach(), choices, probs.detach()], [t.detach() for t in tensors]
    needed = [True, True, routed, False, False]
    torch.library.opcheck(ops.experts_backward, (plan, needed, dy, saved, tensors))


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "per_expert", "clamp": 0.5, "linear_offset": 1.0},
        exhaustive({"activation": "post_clamp_swiglu", "clamp": 0.5}),
        exhaustive({"activation": "situ_glu", "softcaps": (0.5, 0.8)}),
        {"fp8": "blockwise", "dtype": torch.bfloat16, "glu_interleave_size": 8},
    ],
    ids=str,
)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compilation_serves_any_counts_and_rows_with_eagers_bits(options):
    layer = make_layer("torch", **options)
    compiled = Compiled(layer, dynamic=True)
    for counts in ([5, 0, 9, 3], [1, 30, 0, 7]):
        eager, traced = (
            each.zero_grad() or results(each, make_batch(layer, counts, surplus=2))
            for each in (layer, compiled)
        )
        torch.testing.assert_close(traced, eager, rtol=0, atol=0)
        routes = make_routes(layer, tokens=sum(counts))
        torch.testing.assert_close(routes.results(compiled), routes.results(layer), rtol=0, atol=0)


@pytest.mark.slow
def test_inductor():
    layer = make_layer("torch")
    routes = make_routes(layer)
    assert_matches(routes.results(Compiled(layer, "inductor")), expected_routed(layer, routes))


def test_autocast_and_frozen_experts_which_keep_no_x():
    layer = make_layer("torch").requires_grad_(False)
    batch = make_batch(layer, [5, 0, 9, 3])
    with torch.autocast(batch.x.device.type, torch.bfloat16):
        y = Compiled(layer)(batch.x, batch.counts.tolist(), batch.probs)
    assert batch.x.shape not in [each.shape for each in y.grad_fn.saved_tensors]
    y.backward(batch.dy.bfloat16())
    assert_matches({"x": batch.x.grad}, {"x": expected(layer, batch)["x"]}, torch.bfloat16)


@pytest.mark.parametrize("transform", ["jvp", "forward_ad", "grad", "vmap"])
def test_a_transform_that_the_layer_lacks_is_an_error_over_any_weights(transform):
    layer = make_layer("torch")
    routes, weights = make_routes(layer), stacked(layer)
    x = routes.tokens.detach()

    def run(tokens):
        return routed_experts(tokens, routes.indices, routes.weights.detach(), **weights).sum()

    def with_a_dual():
        with forward_ad.dual_level():
            run(forward_ad.make_dual(x, x))

    calls = {
        "jvp": lambda: torch.func.jvp(run, (x,), (x,)),
        "forward_ad": with_a_dual,
        "grad": lambda: torch.func.grad(run)(x),
        "vmap": lambda: torch.func.vmap(run)(x[None]),
    }
    with pytest.raises(RuntimeError, match=r"functorch|jvp|[Bb]atching"):
        calls[transform]()


def test_bad_input_is_still_named():
    layer = make_layer("torch")
    with pytest.raises(ValueError, match="indices holds 9"):
        make_routes(layer, [[9]]).forward(Compiled(layer))


@pytest.mark.parametrize("obstacle", ["delay_wgrad", "main_grad"])
def test_what_cannot_be_traced_breaks_the_graph_and_says_why(obstacle):
    layer = make_layer("torch", delay_wgrad=obstacle == "delay_wgrad")
    give_main_grads(layer)
    batch = make_batch(layer, [5, 0, 9, 3])
    with pytest.raises(torch._dynamo.exc.Unsupported, match=f"cannot be traced: .*{obstacle}"):
        batch.forward(Compiled(layer))
    batch.step(torch.compile(layer, backend="aot_eager"))
    layer.backward_dw()
    wanted = expected(layer, batch)
    assert_matches(main_grads(layer), {name: wanted[name] for name in stacked(layer)})


@pytest.mark.parametrize(("saved", "forwards"), [(True, 1), (False, 2)])
def test_selective_checkpointing_can_save_the_op(saved, forwards):
    layer = make_layer("torch")
    routes, chosen = make_routes(layer), [torch.ops.moe_plugin.experts.default] * saved
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, chosen)
    with mock.patch.object(SixGemms, "forward", autospec=True, side_effect=SixGemms.forward) as spy:
        arguments = routes.tokens, routes.indices, routes.weights
        y = checkpoint.checkpoint(
            layer.routed, *arguments, use_reentrant=False, context_fn=contexts
        )
        y.backward(routes.dy)
    assert spy.call_count == forwards
    wanted = expected_routed(layer, routes)
    assert_matches(grads(layer), {name: wanted[name] for name in stacked(layer)})


@pytest.mark.parametrize("compiled", [False, True])
def test_the_function_over_anyones_weights(compiled):
    options = {"activation": "quick_geglu", "clamp": 0.5, "linear_offset": 1.0}
    layer = make_layer("torch", **options)
    routes, parameters = make_routes(layer), stacked(layer, lambda parameter: parameter)
    run = routed_experts
    if compiled:
        run = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    layer.routed = lambda *routing: run(
        *routing, **{k: v * 1 for k, v in parameters.items()}, **options
    )
    assert_matches(routes.results(layer), expected_routed(layer, routes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w1": torch.ones(16, 8)}, r"w1 has shape \(16, 8\)"),
        ({"w1": torch.ones(2, 8, 16)}, r"has shape \(2, 8, 16\); it must be \(2, 16, 8\)"),
        ({"b1": torch.ones(2, 16)}, "One of b1 and b2 is None"),
        ({"backend": "fast"}, "backend='fast' is not supported"),
    ],
)
def test_the_function_names_bad_weights(change, message):
    arguments = {"w1": torch.ones(2, 16, 8), "w2": torch.ones(2, 8, 8)} | change
    with pytest.raises(ValueError, match=message):
        routed_experts(torch.ones(1, 8), torch.tensor([[0]]), torch.ones(1, 1), **arguments)
