"""The sort by expert: the plain form against its definition, and the kernels against that form."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_plugin.backends import step
from moe_plugin.backends.engine import Request
from moe_plugin.backends.gpu import sorting
from moe_plugin.backends.rows import Routing
from moe_plugin.backends.torch.mover import TorchMover
from tests.emulator.device import Schedule
from tests.emulator.gpu import emulated_gpu
from tests.support import exhaustive
from tests.support.cases import (
    DEVICE,
    engine_of,
    make_layer,
    poisoned_allocations,
    variant_selected,
    weights_of,
)
from tests.support.routes import as_map, make_routes

KERNELS = ["triton", "cuda_sm90"]
without_a_gpu = pytest.mark.skipif(
    DEVICE.type == "cuda", reason="a failed assertion would ruin this process's CUDA context"
)


@contextlib.contextmanager
def mover_of(variant):
    with variant_selected(variant) as backend, poisoned_allocations():
        yield engine_of(make_layer(backend)).mover


def a_list(tokens, experts, top_k, dtype=torch.float32):
    """With experts named twice and slots dropped, whose probabilities are NaN."""
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(experts, (tokens, top_k), generator=generator)
    indices[torch.rand(indices.shape, generator=generator) < 0.2] = -1
    indices[0, 0] = experts - 1
    probs = torch.rand(indices.shape, generator=generator).masked_fill(indices < 0, torch.nan)
    return Routing(indices.to(DEVICE)), probs.to(DEVICE, dtype)


def a_map(tokens, experts, top_k, dtype=torch.float32):
    """Tokens have up to K marks with a probability, and up to K + 2 with zero, of either sign."""
    generator = torch.Generator().manual_seed(0)
    places = torch.rand(tokens, experts, generator=generator).argsort()
    weighty, zeros = (torch.randint(top_k + n, (tokens, 1), generator=generator) for n in (1, 3))
    probs = (torch.rand(places.shape, generator=generator) + 1).to(dtype)
    probs[::3] *= torch.finfo(dtype).tiny
    probs[places >= weighty] *= 0
    probs[::2] *= -1
    is_marked = places < weighty + zeros
    probs[~is_marked] = torch.nan
    return Routing(is_marked.to(DEVICE), top_k=top_k), probs.to(DEVICE)


def there_and_back(mover, routing, probs, experts):
    result = mover.sort(routing, probs, experts)
    values = torch.arange(1, routing.num_rows + 1, device=DEVICE)
    values = values.to(torch.float32 if probs is None else probs.dtype)
    return result, mover.unsort(values, result.row_map, result.indices, experts)


def assert_same_bits(mover, *case):
    actual, wanted = (tree_leaves(there_and_back(each, *case)) for each in (mover, TorchMover()))
    for pair in zip(actual, wanted, strict=True):
        torch.testing.assert_close(*pair, rtol=0, atol=0)


@pytest.mark.parametrize("make", [a_list, a_map])
def test_the_plain_form_follows_the_definition(make):
    tokens, experts, top_k = 40, 7, 3
    routing, probs = make(tokens, experts, top_k)
    ((source, slots), counts, by_row, made), back = there_and_back(
        TorchMover(), routing, probs, experts
    )
    lists, probs = routing.indices.tolist(), probs.tolist()
    if make is a_map:
        marks = [[e for e in range(experts) if row[e]] for row in lists]
        assert max(map(len, marks)) > top_k > min(map(len, marks))
        ranked = [sorted(es, key=lambda e: probs[t][e] == 0) for t, es in enumerate(marks)]
        lists = [(es + [-1] * top_k)[:top_k] for es in ranked]
        assert made.tolist() == lists

    rows = sorted((e % (experts + 1), t, k) for t, es in enumerate(lists) for k, e in enumerate(es))
    assert source.tolist() == [t for _, t, _ in rows]
    assert counts.tolist() == [sum(es.count(e) for es in lists) for e in range(experts)]
    wanted_back = torch.zeros_like(back)
    for row, (e, t, k) in enumerate(rows):
        column = e if make is a_map else k
        assert (slots[t, k], by_row[row]) == ((row, probs[t][column]) if e < experts else (-1, 0))
        if e < experts:
            wanted_back[t, column] = row + 1
    assert torch.equal(back, wanted_back)


@pytest.mark.parametrize("experts", [2**15 - 3, 2**15 - 2, 2**16])
def test_the_plain_form_on_each_side_of_a_key_types_limit(experts):
    indices = torch.tensor([[experts - 1, -1], [-1, 0], [-1, experts - 1], [-1, -1]], device=DEVICE)
    (_, slots), counts, _, _ = TorchMover().sort(Routing(indices), None, experts)
    assert counts.tolist() == [1, *[0] * (experts - 2), 2]
    assert slots.tolist() == [[1, -1], [-1, 0], [-1, 2], [-1, -1]]


@pytest.mark.parametrize("variant", KERNELS)
@pytest.mark.parametrize(
    ("make", "tokens", "experts", "top_k", "dtype"),
    [
        (a_list, 1, 1, 1, torch.float32),
        (a_list, 70, 5, 17, torch.float32),  # several rounds in a chunk
        (a_list, 66, 2500, 2, torch.float32),  # more experts than counters or threads
        (a_map, 70, 45, 3, torch.float32),
        (a_map, 9, 2, 3, torch.float32),
        exhaustive(a_list, 64 * 17 + 1, 128, 1, torch.float16),  # more chunks than one load takes
        exhaustive(a_list, 64 * 128 + 1, 8, 2, torch.float32),  # longer chunks
        exhaustive(a_map, 65, 4096, 10, torch.float32),
        exhaustive(a_map, 130, 128, 8, torch.bfloat16),
        exhaustive(a_map, 70, 40, 40, torch.float64),
        pytest.param(a_list, 32768, 128, 8, torch.float32, marks=pytest.mark.gpu),
        pytest.param(a_map, 32768, 128, 8, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(a_map, 20001, 4096, 10, torch.float32, marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_give_the_plain_forms_bits(variant, make, tokens, experts, top_k, dtype):
    with mover_of(variant) as mover:
        assert isinstance(mover, sorting.Sorter)
        assert_same_bits(mover, *make(tokens, experts, top_k, dtype), experts)


@pytest.mark.parametrize("variant", KERNELS)
def test_with_a_bound_on_the_rows_or_with_no_probabilities(variant):
    (indices, *_), probs = a_list(9, 4, 3)
    live = int((indices >= 0).sum())
    marks = torch.eye(4, dtype=torch.bool, device=DEVICE)[indices].any(1)
    with mover_of(variant) as mover:
        for most_rows, rows in ((live, live + 1), (2**40, 27)):
            assert Routing(indices, most_rows).num_rows == rows
            assert_same_bits(mover, Routing(indices, most_rows), probs, 4)
        assert_same_bits(mover, Routing(torch.full_like(indices, -1), 0), probs, 4)
        assert_same_bits(mover, Routing(marks, int(marks.sum()), top_k=3), None, 4)
        assert_same_bits(mover, Routing(marks[:0], top_k=3), None, 4)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="this is about the emulator")
@pytest.mark.parametrize("schedule", [Schedule.FORWARD, Schedule.BACKWARD])
def test_whichever_warp_runs_first(schedule):
    """The emulator looks for races only in shared memory, and these kernels also use global."""
    with emulated_gpu("sm_90", schedule), poisoned_allocations():
        assert_same_bits(engine_of(make_layer("cuda")).mover, *a_map(70, 45, 9), 45)


@without_a_gpu
@pytest.mark.parametrize("variant", ["torch", *KERNELS])
def test_routing_that_the_host_has_not_checked_fails_an_assertion(variant):
    """The emulator runs on after an assertion, and would report an access out of bounds first."""
    strays = [torch.tensor([[2, index], [-1, 0]]) for index in (3, -2, 2**16 + 1, 2**40)]
    cases = [
        (Routing(each), "indices must be -1 or one of this layer's experts") for each in strays
    ]
    cases += [(Routing(torch.ones(4, 2).long(), most), "most_rows must cover") for most in (2, 7)]
    cases += [(Routing(torch.ones(2, 3).bool(), top_k=2), "at most top_k experts")]
    with mover_of(variant) as mover:
        for routing, message in cases:
            with pytest.raises(Exception, match=message):
                mover.sort(routing, torch.ones(routing.indices.shape), 3)


class AtenCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = collections.Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names[operation.__name__] += 1
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("variant", KERNELS)
@pytest.mark.parametrize("by_map", [False, True], ids=["list", "map"])
def test_routing_adds_three_launches_and_the_moves_to_a_step_and_only_allocates(variant, by_map):
    def calls_in_a_step(*batch):
        launched.clear()
        with torch.no_grad(), AtenCalls() as aten:
            y, saved = step.forward(engine, request, step.Batch(*batch))
            step.backward(engine, request, y, saved, None)
        return collections.Counter(launched), aten.names

    with variant_selected(variant) as backend:
        layer, launched = make_layer(backend), []
        engine, request = engine_of(layer), Request(weights_of(layer))
        routes = make_routes(layer, [[0, 3], [1, -1]])
        routing, probs = (
            as_map(layer, routes) if by_map else (Routing(routes.indices), routes.weights)
        )
        plain = routes.tokens, routes.dy[:, 0].float(), routes.indices.new_tensor([1, 0, 0, 1])
        starter = engine.kernels.driver if backend == "cuda" else engine.kernels.dispatch
        with mock.patch.object(starter, "launch", lambda kernel, *_: launched.append(kernel.name)):
            calls_in_a_step(*plain)  # which makes the tables of the weights
            launches, aten = calls_in_a_step(*plain)
            routed_launches, routed_aten = calls_in_a_step(routes.tokens, probs, routing)
    added = routed_launches - launches
    del added["gather"], added["combine"]
    assert added == {"count_slots": 1, "place_slots": 1, "unsort": 1}
    assert (routed_aten - aten).keys() - {"detach.default"} == {"new_empty.default"}
