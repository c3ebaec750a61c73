"""`make_graphed`: with real graphs on a GPU, otherwise by recording launches and replaying them."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

from moe_plugin import make_graphed
from moe_plugin.layer import graphs
from tests.support import exhaustive
from tests.support.cases import (
    DEVICE,
    assert_matches,
    dtype_of,
    engine_of,
    expected,
    expected_parameter_grads,
    give_main_grads,
    grads,
    main_grads,
    make_batch,
    make_layer,
    step_on,
    variant_selected,
)
from tests.support.graphs import emulated_graphs, record_launches
from tests.support.routes import check_routed, expected_routed, make_routes

CAPTURE = graphs._capture


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    """Every capture made."""
    made, capture = [], graphs._capture if DEVICE.type == "cuda" else record_launches
    monkeypatch.setattr(graphs, "_capture", lambda *a: made.append(a) or capture(*a))
    return made


@pytest.fixture(params=["triton", "cuda_sm90", exhaustive("cuda_sm80")])
def backend(request):
    with variant_selected(request.param) as name:
        yield name


def graph(layer, rows=256):
    sample = make_batch(layer, [rows // 4] * 4)
    return make_graphed(layer, (sample.x, sample.counts, sample.probs))


@pytest.mark.parametrize("delay", [False, True], ids=["undelayed", "delayed"])
@pytest.mark.parametrize(("read", "layout"), [(grads, "per_expert"), (main_grads, "stacked")])
def test_micro_batches_in_flight_on_other_counts(backend, captures, read, layout, delay):
    layer = make_layer(backend, layout=layout, delay_wgrad=delay)
    if read is main_grads:
        give_main_grads(layer)
    graphed = graph(layer)
    assert len(captures) == (3 if delay else 2)
    assert graphed.need_backward_dw() == delay

    batches = [
        make_batch(layer, [0, 200, 1, 55], seed=1),
        make_batch(layer, [10, 0, 0, 0], surplus=246, seed=2),
        make_batch(layer, [3, 4, 5, 0], seed=3),
        make_batch(layer, [0, 0, 0, 0]),
    ]
    batches[2].counts = batches[2].counts.cpu()
    outputs = [batch.forward(graphed) for batch in batches]
    for batch, y in reversed(list(zip(batches, outputs, strict=True))):
        y.backward(batch.dy)
        actual, wanted = (
            {"y": y, "x": batch.x.grad, "probs": batch.probs.grad},
            expected(layer, batch),
        )
        assert_matches(actual, {name: wanted[name] for name in actual}, y.dtype)
    for _ in batches:
        graphed.backward_dw()
    assert_matches(read(layer), expected_parameter_grads(layer, *batches), dtype_of(layer))
    assert len(captures) == (3 if delay else 2)


def test_graphs_see_new_weights_and_capture_leaves_main_grad_alone(backend):
    layer = make_layer(backend)
    give_main_grads(layer, fill=5)
    graphed, batch = graph(layer, rows=16), make_batch(layer, [1, 2, 3, 4])
    assert all((grad == 5).all() for grad in main_grads(layer).values())
    layer.reset_parameters()
    assert torch.equal(batch.forward(graphed), batch.forward(layer))
    assert graphed.state_dict().keys() == layer.state_dict().keys()


@pytest.mark.parametrize(("frozen", "delay"), [("fc1", True), ("fc2", False)])
def test_a_frozen_projection(backend, frozen, delay):
    layer = make_layer(backend, delay_wgrad=delay)
    getattr(layer, f"linear_{frozen}").requires_grad_(False)
    graphed, batch = graph(layer, rows=16), make_batch(layer, [1, 2, 3, 4])
    batch.step(graphed)
    graphed.backward_dw()
    actual = {name: grad for name, grad in grads(layer).items() if grad is not None}
    wanted = {n: v for n, v in expected_parameter_grads(layer, batch).items() if n[1] != frozen[2]}
    assert_matches(actual, wanted, dtype_of(layer))


def test_frozen_layer_has_no_wgrad_graph(backend, captures):
    graph(make_layer(backend, delay_wgrad=True).requires_grad_(False), rows=16)
    assert len(captures) == 2


def test_graphs_refuse_what_they_did_not_capture(backend):
    layer = make_layer(backend)
    give_main_grads(layer)
    graphed, batch = graph(layer, rows=16), make_batch(layer, [1, 2, 3, 4])
    with pytest.raises(ValueError, match="x has 17 rows, but the graphs hold 16"):
        make_batch(layer, [17, 0, 0, 0]).forward(graphed)
    with pytest.raises(RuntimeError, match="use the original layer"):
        torch.autograd.grad(batch.forward(graphed), batch.x, batch.dy)
    kept = main_grads(layer)
    give_main_grads(layer)
    with pytest.raises(RuntimeError, match="changed or moved since make_graphed"):
        batch.forward(graphed)
    assert not any(grad.any() for grad in kept.values())


def test_a_capture_has_a_stream_on_the_layers_own_gpu():
    second_gpu, idle = torch.device("cuda", 1), mock.DEFAULT
    with mock.patch.multiple(
        torch.cuda, CUDAGraph=idle, Stream=idle, device=idle, graph=idle
    ) as cuda:
        CAPTURE(list, second_gpu)
    cuda["Stream"].assert_called_once_with(second_gpu)
    assert cuda["graph"].call_args.kwargs == {"stream": cuda["Stream"].return_value}


def test_torch_backend_is_refused():
    with pytest.raises(ValueError, match="reads the counts on the host"):
        graph(make_layer("torch"))


def test_triton_reads_no_device_data_on_the_host():
    """Tensors on the meta device have none to read, so any attempt raises."""
    from moe_plugin.backends.triton.launch import TritonKernels
    from moe_plugin.backends.triton.tiles import tiles_for

    dispatch = mock.Mock()
    layer = make_layer("triton", dtype=torch.bfloat16)
    empty = functools.partial(torch.empty, device="meta")
    problem = engine_of(layer).problem._replace(device=torch.device("meta"))
    for arch in ("sm_80", "sm_90"):
        kernels = TritonKernels(problem, tiles_for(arch, problem), 1, dispatch)
        x, counts = empty(99, 32, dtype=torch.bfloat16), empty(4, dtype=torch.int64)
        step_on(kernels, layer.to("meta"), x, counts, empty(99))
    assert dispatch.launch.call_count == 2 * 8


def test_routed_replays_for_any_indices_and_fewer_tokens(backend):
    layer = make_layer(backend, delay_wgrad=True)
    sample = make_routes(layer, tokens=20)
    graphed = make_graphed(layer, (sample.tokens, sample.indices, sample.weights))
    check_routed(graphed, make_routes(layer, tokens=13, seed=1))


def test_a_whole_routed_step_inside_someone_elses_graph(backend):
    """As in Megatron's graph of an iteration: the sort, the delayed wgrad and all."""
    layer = make_layer(backend, delay_wgrad=True, layout="per_expert")
    static, other = (make_routes(layer, tokens=9, seed=seed) for seed in range(2))
    give_main_grads(layer)
    with contextlib.nullcontext() if DEVICE.type == "cuda" else emulated_graphs():
        static.results(layer, main_grads)  # which compiles
        with torch.cuda.graph(whole := torch.cuda.CUDAGraph()):
            actual = static.results(layer, lambda _: {})
        for name, tensor in vars(static).items():
            tensor.detach().copy_(getattr(other, name).detach())
        torch._foreach_zero_([parameter.main_grad for parameter in layer.parameters()])
        whole.replay()
    assert_matches(actual | main_grads(layer), expected_routed(layer, other), dtype_of(layer))
