"""Tables and counts under a capture, and tables of weights that keep moving."""

import gc

import pytest
import torch
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_plugin.backends.gpu import capture, slots
from moe_plugin.backends.gpu.limits import device_counts
from tests.support.cases import (
    assert_matches,
    expected,
    grads,
    make_batch,
    make_layer,
    variant_selected,
)
from tests.support.graphs import Graph, emulated_graphs
from tests.support.routes import expected_routed, make_routes

ELSEWHERE = torch.device("cpu", 0)  # unequal to the device of the counts, as a GPU is


@pytest.mark.parametrize("values", [[7], [4, 4, 4], [3, 0, 9, 2]], ids=str)
def test_host_counts_are_written_by_the_graph_itself(values):
    counts = torch.tensor(values)
    with emulated_graphs(), (graph := Graph()).capture():
        on_device = device_counts(counts, 99, ELSEWHERE)
    counts.fill_(-1)
    on_device.fill_(-1)
    graph.replay()
    assert on_device.tolist() == values


def test_old_tables_are_dropped_unless_a_graph_holds_them(monkeypatch):
    monkeypatch.setattr(slots, "_known", {})
    monkeypatch.setattr(slots, "_MOST_KNOWN", 3)
    rows = torch.empty(9, 8)

    def table(gap):
        return slots.locate((rows[0], rows[gap]), matrices=True).distances

    known = table(1)
    with emulated_graphs(), Graph().capture():
        assert table(1) is known
        made_in_replays = table(2)
    assert table(2) is not made_in_replays
    assert [table(gap).tolist() for gap in range(1, 9)] == [[0, 32 * gap] for gap in range(1, 9)]
    assert len(slots._known) == 3
    assert any(tables[0] is known for tables in slots._held_by_graphs.values())


class Pool(TorchDispatchMode):
    """Like the pool of Inductor's graphs, it gets the allocations of this thread alone."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        def storages_in(tree):
            tensors = filter(torch.is_tensor, tree_leaves(tree))
            return {StorageWeakRef(t.untyped_storage()) for t in tensors if not t.is_meta}

        result = operation(*args, **kwargs or {})
        is_upload = operation is torch.ops.aten.lift_fresh.default  # it is given its own result
        self.storages += storages_in(result) - (set() if is_upload else storages_in((args, kwargs)))
        return result

    def survivors(self):
        gc.collect()
        return [storage for storage in self.storages if not storage.expired()]


@pytest.mark.parametrize("capturing", [False, True], ids=["warm-up", "capture"])
@pytest.mark.parametrize(
    ("variant", "options"),
    [("cuda_sm90", {"layout": "per_expert"}), ("triton", {"fp8": "blockwise"})],
    ids=["cuda", "triton-fp8"],
)
def test_a_first_step_leaves_nothing_in_a_graphs_pool(variant, options, capturing, monkeypatch):
    """Inductor checks this after a warm-up and after a capture, in `check_memory_pool`."""
    monkeypatch.setattr(slots, "_known", {})
    with variant_selected(variant) as name:
        layer = make_layer(name, **options)
        batch = make_batch(layer, [3, 0, 2, 1])
        monkeypatch.setattr(capture, "is_capturing", lambda _: capturing)
        with torch.autograd.set_multithreading_enabled(False), Pool() as pool:
            batch.step(layer)
    assert len(pool.survivors()) >= 4  # the gradients
    layer.zero_grad()
    batch.x.grad = batch.probs.grad = None
    assert pool.survivors() == []
    assert bool(slots._known) != capturing


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "layout", "routed"),
    [("cuda", "stacked", True), ("cuda", "per_expert", False), ("triton", "per_expert", True)],
)
def test_inductors_graphs_replay_other_routing(name, layout, routed, monkeypatch):
    monkeypatch.setattr(slots, "_known", {})  # as in a process whose first step is compiled
    torch.compiler.reset()
    counters.clear()
    layer = make_layer(name, layout=layout, dtype=torch.bfloat16)
    compiled = torch.compile(
        layer.routed if routed else layer, mode="reduce-overhead", fullgraph=True
    )
    for step in range(5):  # a warm-up, a capture, and replays
        if routed:
            batch = make_routes(layer, (torch.arange(40).view(20, 2) + step) % 3)
        else:
            batch = make_batch(layer, [9 + step, 0, 20 - step, 3], seed=step)
        x, choices, probs, dy = vars(batch).values()
        layer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        y = compiled(x, choices, probs)
        y.backward(dy)
        wanted = (expected_routed if routed else expected)(layer, batch)
        actual = {"y": y.detach(), "x": x.grad, "probs": probs.grad, **grads(layer)}
        assert_matches(actual, wanted, torch.bfloat16)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert counters["inductor"]["cudagraph_recorded_non_static_inputs"] > 0
