"""The conformance suite on `te`, wherever a Transformer Engine can run."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.backends import test_conformance as suite
from tests.backends import test_routing as routing
from tests.support.cases import check_step, make_batch
from tests.support.routes import check_routed, make_routes
from tests.support.te_layers import make_layer, reasons_against, skip_module_without_te

skip_module_without_te()

_LEFT_OUT = (
    "test_results_repeat_bit_for_bit",  # TE promises neither of these two
    "test_backward_keeps_only_input_preactivation_probs_and_counts",
    "test_a_step_plans_once",  # only our kernels have a plan
    "test_a_frozen_projection_costs_no_wgrad_and_only_fc1_keeps_x",
    "test_torch_backend_takes_any_size",
    "test_any_configuration",  # below, less what the gate refuses
)
_READ_THE_BIAS = ("test_second_bias", "test_nan_in_a_live_row")
globals().update(
    {n: test for n, test in vars(suite).items() if n.startswith("test_") and n not in _LEFT_OUT}
)


@pytest.fixture(autouse=True)
def within_the_gate(monkeypatch, request):
    monkeypatch.setattr(suite, "make_layer", make_layer)
    monkeypatch.setattr(routing, "make_layer", make_layer)
    if request.node.name.startswith(_READ_THE_BIAS) and (reasons := reasons_against(bias=True)):
        pytest.skip(reasons[0])
    if request.node.name.startswith("test_nan_in_a_live_row") and "clamp" in request.node.name:
        pytest.skip("TE does not promise that a NaN passes its clamp")


@settings(max_examples=15)
@given(
    counts=st.lists(st.just(0) | st.integers(0, 140), min_size=1, max_size=4),
    surplus=st.integers(0, 40),
    sizes=st.tuples(st.integers(1, 10), st.integers(1, 10)),
    options=st.fixed_dictionaries(
        {
            "activation": st.sampled_from(["swiglu", "quick_geglu", "squared_relu"]),
            "bias": st.booleans(),
            "dtype": st.sampled_from(suite.DTYPES),
            "layout": st.sampled_from(suite.LAYOUTS),
        }
    ),
)
def test_any_configuration(backend, counts, surplus, sizes, options):
    assume(not reasons_against(**options))
    layer = make_layer(backend, len(counts), *(8 * size for size in sizes), **options)
    check_step(layer, make_batch(layer, counts, surplus))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_routed(backend, dtype):
    layer = make_layer(backend, dtype=dtype, delay_wgrad=not reasons_against(delay_wgrad=True))
    check_routed(layer, make_routes(layer))
    routing.test_backward_keeps_no_copy_of_the_rows(backend)


def test_frozen_experts_do_not_keep_x():
    layer, saved = make_layer("te").requires_grad_(False), []
    batch = make_batch(layer, [9, 0, 20, 3])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        batch.step(layer)
    assert saved
    assert batch.x.shape not in [tensor.shape for tensor in saved]
