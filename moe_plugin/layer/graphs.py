"""An engine that replays another's launches as CUDA graphs.

Each replay copies its inputs in and its outputs out, so nothing of a micro-batch stays in a
graph, and any number of them can be in flight.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moe_plugin.backends.engine import Destinations, Wanted, require_capturable
from moe_plugin.backends.fp8 import Rows, buffers_of
from moe_plugin.backends.interface import Weights
from moe_plugin.backends.six_gemms import SixGemms, Wgrad, kept_x
from moe_plugin.backends.weight_cache import Pinned, WeightCache
from moe_plugin.errors import SettingError
from moe_plugin.functional import wanted_for
from moe_plugin.functional.gradients import Gradients, Route, place_of_gradient
from moe_plugin.functional.inputs import check_weights, checked_routes, checked_rows
from moe_plugin.layer.grouped_mlp import GroupedMLP

Layer = TypeVar("Layer", bound=GroupedMLP)


def make_graphed(layer: Layer, sample_args: Sequence[Any]) -> Layer:
    """Return a twin of `layer`, sharing its parameters, that replays CUDA graphs.

    There is a graph for forward, one for backward and, if `need_backward_dw()`, one for
    `backward_dw()`. They hold the addresses of the parameters and of any `main_grad`, so call
    this after wrapping the model in DDP.

    Args:
        layer: A `GroupedMLP` on a GPU.
        sample_args: `(x, tokens_per_expert, probs)`, or the arguments of `routed`. Only shapes and
            dtypes matter: the graphs serve both calls, for any number of rows up to the sample's.
    """
    if not isinstance(layer, GroupedMLP) or len(sample_args) != 3:
        raise TypeError("make_graphed takes a GroupedMLP and (x, tokens_per_expert, probs).")
    twin = copy.copy(layer)
    twin._needs, twin._graphs = layer._needs._replace(graphed=True), None
    weights = twin._weights()
    engine = twin._engine_for(weights.flat()[0])
    require_capturable(engine)
    assert isinstance(engine, SixGemms), "no other passes the gate for make_graphed"
    check_weights(engine.problem, weights)
    if getattr(sample_args[2], "ndim", 1) == 2:
        tokens, _, probs = checked_routes(engine.problem, *sample_args)
        x, probs = tokens.new_empty(probs.numel(), tokens.shape[1]), probs.view(-1)
    else:
        x, probs = checked_rows(engine.problem, sample_args[0], sample_args[2])
    if not len(x):
        raise ValueError("The sample x has 0 rows; give it as many as any call will have.")
    if engine.problem.fp8:
        twin._weight_cache = WeightCache()
        engine = Pinned(engine, twin._weight_cache)
    twin._graphs = _Graphs(engine, x, probs, weights, layer.need_backward_dw())
    return twin


def _capture(function: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """Return what replays the function's launches, and the tensors that those write."""
    if device.type != "cuda":
        raise SettingError(f"make_graphed needs the layer on a GPU, not on {device}; move it.")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph):
        return graph.replay, function()


class _Graph:
    """A function of counts and of row tensors, some of which may be None, that returns more."""

    @torch.no_grad()
    def __init__(self, function: Callable, counts: Tensor, *rows: Rows | None) -> None:
        # With zero counts, the run that compiles the kernels adds nothing to `main_grad`.
        self.counts = torch.zeros_like(counts)
        self.rows = [_each_buffer(torch.zeros_like, each) for each in rows]
        function(self.counts, *self.rows)
        self.replay, self.outputs = _capture(
            lambda: function(self.counts, *self.rows), counts.device
        )

    def __call__(self, num_rows: int, counts: Tensor, *rows: Rows | None) -> list[Any]:
        self.counts.copy_(counts if counts.is_cuda else counts.clone(), non_blocking=True)
        for static, given in zip(self.rows, rows, strict=True):
            for target, source in zip(buffers_of(static), buffers_of(given), strict=True):
                target[: len(source)] = source  # rows left from a longer call are surplus to this
        self.replay()
        passed_through = dict(zip(map(_address, self.rows), rows, strict=True))
        return [
            passed_through[key]
            if (key := _address(out)) in passed_through
            else _copy(out, num_rows)
            for out in self.outputs
        ]


def _each_buffer(function: Callable[[Tensor], Tensor], rows: Rows | None) -> Rows | None:
    return function(rows) if isinstance(rows, Tensor) else rows and rows.map(function)


def _address(rows: Rows | None) -> tuple[int, ...]:
    return tuple(buffer.data_ptr() for buffer in buffers_of(rows))


def _copy(rows: Rows | None, num_rows: int) -> Rows | None:
    """Only the device knows how many blocks the rows fill, so quantised ones are copied whole."""
    return _each_buffer(torch.clone, rows[:num_rows] if isinstance(rows, Tensor) else rows)


class _ReplayedWgrad(NamedTuple):
    graphs: "_Graphs"
    counts: Tensor
    rows: Sequence[Any]  # probs, and the rest as `Wgrad` has them

    def operands(self) -> list[Tensor]:
        return [self.counts, *(buffer for each in self.rows for buffer in buffers_of(each))]

    def run(self, into: Destinations) -> None:
        self.graphs.replay_into(into, self.graphs.wgrad, self.counts, *self.rows)


class _Graphs:
    counts_on_device = deterministic = True
    capturable = takes_gathered = False

    def __init__(
        self, eager: SixGemms, x: Tensor, probs: Tensor, weights: Weights, delay: bool
    ) -> None:
        self.name, self.problem, self.release = eager.name, eager.problem, eager.release
        self.mover = eager.mover
        self._refill: Callable = getattr(eager, "refill", lambda *_: None)
        self._weights = weights
        for stage in ("forward", "dgrad"):
            self._refill(stage, *weights)
        self._fingerprint, self._capacity = _fingerprint(weights, x, probs), len(x)
        wanted = wanted_for(weights, dx=True)._replace(backward=True)
        self._gradients = Gradients(weights, [*map(Route.of, weights.flat())])
        into, self._delay = self._gradients.destinations, delay

        def forward(counts: Tensor, x: Tensor, probs: Tensor) -> Any:
            y, (self._clamped, _, h, *kept), self._memo = eager.forward(
                x, probs, counts, weights, wanted
            )
            return y, h, kept_x(kept) if kept else None

        def backward(counts: Tensor, probs: Tensor, dy: Tensor, h: Tensor, x: Rows | None) -> Any:
            saved = counts, probs, h, *buffers_of(x)
            dx, dp, wgrad = eager.backward(self._memo, dy, saved, None if delay else into)
            return dx, dp, *(wgrad[3:] if wgrad else ())

        def wgrad(counts: Tensor, *rows: Any) -> Any:
            Wgrad(eager, eager.kernels.group(counts, len(x)), *rows).run(into)
            return ()

        counts = torch.zeros(eager.problem.num_experts, dtype=torch.int64, device=x.device)
        self._forward = _Graph(forward, counts, x, probs)
        self._backward = _Graph(backward, counts, probs, *self._forward.outputs)
        if delay:
            self.wgrad = _Graph(wgrad, counts, probs, *self._backward.outputs[2:])

    def forward(
        self, x: Tensor, probs: Tensor, counts: Tensor, weights: Weights, wanted: Wanted
    ) -> tuple[Tensor, Sequence[Tensor], None]:
        if len(x) > self._capacity:
            raise ValueError(
                f"x has {len(x)} rows, but the graphs hold {self._capacity}; "
                "call make_graphed with a longer sample."
            )
        if _fingerprint(weights, x, probs) != self._fingerprint:
            raise RuntimeError(
                "The parameters, their main_grad or the inputs' dtypes have changed or moved since "
                "make_graphed; call it again, after DDP and any .to()."
            )
        self._refill("forward", *weights)
        y, h, kept = self._forward(len(x), counts, x, probs)
        return y, (self._clamped.clone(), probs, h, *buffers_of(kept)), None

    def backward(
        self, memo: None, dy: Tensor, saved: Sequence[Tensor], into: Destinations | None
    ) -> tuple[Tensor, Tensor, _ReplayedWgrad | None]:
        self._refill("dgrad", *self._weights)
        counts, probs, h, *kept = saved
        rows = probs.detach(), dy, h, kept_x(kept) if kept else None
        if into is not None and not self._delay:
            dx, dp = self.replay_into(into, self._backward, counts, *rows)
            return dx, dp, None
        dx, dp, *operands = self._backward(len(dy), counts, *rows)
        wgrad = _ReplayedWgrad(self, counts, (rows[0], *operands))
        if into is not None:
            wgrad.run(into)
        return dx, dp, wgrad if into is None else None

    def replay_into(self, into: Destinations, graph: _Graph, counts: Tensor, *rows: Any) -> Any:
        """A graph adds to `main_grad` itself. What it leaves in its own buffers is copied out."""
        pairs: list[Any] = [*zip(self._gradients.sinks, (*into[0], *into[1]), strict=True)]
        for sink, given in pairs:
            if _kind(given, sink.buffers) != _kind(sink.destination, sink.buffers):
                raise RuntimeError(
                    "A graphed layer computes all the gradients that it was captured with; use the "
                    "original layer for torch.autograd.grad or backward(inputs=...)."
                )
        outputs = graph(len(rows[0]), counts, *rows)
        for sink, given in pairs:
            if sink.buffers:
                given.tensors.copy_(sink.destination.tensors)
        return outputs


def _kind(destination: Any, is_buffer: object) -> object:
    """Buffers stand in for one another, and a `main_grad` only for itself."""
    if destination is None:
        return None
    return destination.tensors.dtype if is_buffer else destination.tensors[0].data_ptr()


def _fingerprint(weights: Weights, x: Tensor, probs: Tensor) -> list[Any]:
    """Everything that a graph has baked in."""
    return [x.dtype, probs.dtype, *((p.data_ptr(), place_of_gradient(p)) for p in weights.flat())]
