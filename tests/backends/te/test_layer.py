"""The layer's own tests again on `te`, and what only `te` could get wrong."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_plugin import make_graphed
from moe_plugin.backends.te import streams
from moe_plugin.backends.te.operations import _built
from tests.layer import test_delayed_wgrad, test_module
from tests.support.cases import (
    assert_matches,
    check_step,
    expected_parameter_grads,
    give_main_grads,
    make_batch,
    stacked,
)
from tests.support.te_layers import make_layer, reasons_against, skip_module_without_te

skip_module_without_te()
pytestmark = pytest.mark.usefixtures("backend")

COUNTS = [5, 0, 9, 3]
LAYOUTS = ["stacked", "per_expert"]
# These need float64 or the kernels of another backend, or run no layer.
_LEFT_OUT = ("gradcheck", "conversion", "another_stream", "import_is", "parameter_names", "meta_")
_BELOW = ("autocast", "micro_batches", "operand_modified")


def _on_te(module, **options):
    class Tests:
        @pytest.fixture(autouse=True)
        def on_te(self, monkeypatch):
            monkeypatch.setattr(module, "make_layer", lambda _, **more: make_layer("te", **more))

        @pytest.fixture(params=LAYOUTS)
        def layer(self, request):
            return make_layer("te", layout=request.param, **options)

        @pytest.fixture
        def batch(self, layer):
            return make_batch(layer, COUNTS)

    for name, test in vars(module).items():
        if name.startswith("test_") and not any(word in name for word in _LEFT_OUT + _BELOW):
            setattr(Tests, name, staticmethod(test))
    return Tests


TestModule = _on_te(test_module)
TestDelayedWgrad = _on_te(test_delayed_wgrad, delay_wgrad=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_autocast(layout, monkeypatch):
    monkeypatch.setattr(test_module, "make_layer", make_layer)
    test_module.test_autocast("te", layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_delayed_micro_batches_add_up_oldest_first(dtype, layout):
    layer = make_layer("te", layout=layout, dtype=dtype, delay_wgrad=True)
    give_main_grads(layer)
    counts = (COUNTS, [0, 0, 0, 0], [1, 20, 0, 2])
    batches = [make_batch(layer, each, surplus=2, seed=i) for i, each in enumerate(counts)]
    outputs = [batch.forward(layer) for batch in batches]
    torch.autograd.grad(batches[0].forward(layer), batches[0].x, batches[0].dy)  # wants no wgrad
    for index in (2, 1, 0):
        outputs[index].backward(batches[index].dy)
    assert len(layer._queue) == 3
    for index in (2, 1, 0):
        layer.backward_dw()
        so_far = stacked(layer, lambda parameter: test_delayed_wgrad.peek(parameter.main_grad))
        assert_matches(so_far, expected_parameter_grads(layer, *batches[index:]), dtype)


@pytest.mark.parametrize("changed", ["x", "dy"])
def test_an_operand_modified_while_waiting_is_an_error(changed):
    layer = make_layer("te", dtype=torch.bfloat16, delay_wgrad=True)
    test_delayed_wgrad.test_an_operand_modified_while_waiting_is_an_error(
        layer, make_batch(layer, COUNTS), changed
    )


def test_the_queue_knows_every_buffer_that_a_side_stream_would_read():
    layer = make_layer("te", hidden=32, ffn=24, dtype=torch.bfloat16, delay_wgrad=True)
    make_batch(layer, COUNTS).step(layer)
    [waiting] = layer._queue._waiting
    storages = [tensor.untyped_storage() for tensor in waiting._wgrad.operands()]
    sizes = list({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    x_and_dy, dh, a = (2 * sum(COUNTS) * width for width in (32, 48, 24))
    assert [sizes.count(size) for size in (x_and_dy, dh, a)] == [2, 1, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_te_borrows_the_parameters_once_and_lets_go_with_the_layer(layout):
    layer = make_layer("te", layout=layout, dtype=torch.bfloat16)
    keys, weight = list(layer.state_dict()), layer.linear_fc1.first_weight()
    check_step(layer, make_batch(layer, COUNTS))
    operations = weakref.ref(_built[weight][1])
    assert operations().linears[0].operation.weight0.data_ptr() == weight.data_ptr()
    torch.optim.SGD(layer.parameters(), lr=0.01).step()
    layer.zero_grad()
    check_step(layer, make_batch(layer, COUNTS))
    assert _built[weight][1] is operations()
    assert list(layer.state_dict()) == keys
    del layer, weight
    gc.collect()
    assert operations() is None


def test_a_layer_that_moves_leaves_no_memory_with_te():
    layer = make_layer("te")
    make_batch(layer, COUNTS).step(layer)
    memory = weakref.ref(layer.linear_fc1.weight.untyped_storage())
    layer.bfloat16().zero_grad()
    gc.collect()
    assert memory() is None
    check_step(layer, make_batch(layer, COUNTS))


def test_gemms_on_different_streams_take_turns_with_tes_workspace(monkeypatch):
    layer = make_layer("te", delay_wgrad=True)
    main, side = mock.Mock(), mock.Mock()
    monkeypatch.setattr(streams, "_last_use", {})
    monkeypatch.setattr(
        streams, "_stream_to_order", mock.Mock(side_effect=[main, main, side, main])
    )
    batch = make_batch(layer, COUNTS)
    batch.step(layer)
    layer.backward_dw()
    batch.forward(layer)
    side.wait_event.assert_called_once_with(main.record_event.return_value)
    main.wait_event.assert_called_once_with(side.record_event.return_value)


def test_checkpointing_frees_the_activations_that_te_saves():
    layer = make_layer("te", dtype=torch.bfloat16)
    batch, saved = make_batch(layer, COUNTS), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        batch.forward(layer)
    assert sum(COUNTS) * 48 in [tensor.numel() for tensor in saved]  # h
    y = checkpoint(layer, batch.x, batch.counts, batch.probs, use_reentrant=False)
    assert not y.grad_fn.outline.memo.step._saved


@pytest.mark.parametrize("activation", ["swiglu", "quick_geglu"])
def test_an_offset_with_no_clamp(activation):
    layer = make_layer("te", activation=activation, linear_offset=1.0)
    check_step(layer, make_batch(layer, COUNTS))


def test_make_graphed_is_refused_by_name():
    layer = make_layer("te")
    batch = make_batch(layer, COUNTS)
    with pytest.raises(ValueError, match=r"backend='te' cannot run .*make_graphed cannot capture"):
        make_graphed(layer, (batch.x, batch.counts, batch.probs))


def test_determinism_turned_on_after_the_choice_is_not_ignored():
    layer = make_layer("te", bias=True)
    make_batch(layer, COUNTS).forward(layer)
    torch.use_deterministic_algorithms(True)  # the fixture turns it off
    with pytest.raises(ValueError, match="deterministic mode is on"):
        make_batch(layer, COUNTS).forward(layer)


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_self_check_passes_and_draws_no_random_number(monkeypatch, mode, delay):
    monkeypatch.setenv("MOE_PLUGIN_SELF_CHECK", "1")
    options = {"dtype": torch.bfloat16, "delay_wgrad": delay}
    if not reasons_against("quick_geglu", linear_offset=1):
        options |= {"activation": "quick_geglu", "clamp": 1.0, "linear_offset": 1.0}
    with mode():
        checked, unchecked = (make_layer("te", **options) for _ in range(2))  # the second: cached
    assert torch.equal(checked.linear_fc1.weight, unchecked.linear_fc1.weight)
