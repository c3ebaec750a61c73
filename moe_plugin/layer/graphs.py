"""Runs a layer's passes as CUDA graphs.

Each replay copies its inputs in and its outputs out, so nothing of a micro-batch stays in a
graph, and any number of them can be in flight.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import Rows, buffers_of
from moe_plugin.errors import SettingError
from moe_plugin.layer.grouped_mlp import GroupedMLP
from moe_plugin.layer.passes import Grads, Passes, Saved
from moe_plugin.layer.wgrad import Route, Wgrad, overwrites

Layer = TypeVar("Layer", bound=GroupedMLP)


def make_graphed(layer: Layer, sample_args: Sequence[Any]) -> Layer:
    """Return a twin of `layer`, sharing its parameters, that replays CUDA graphs.

    There is a graph for forward, one for backward and, if `need_backward_dw()`, one for
    `backward_dw()`. They hold the addresses of the parameters and of any `main_grad`, so call
    this after wrapping the model in DDP.

    Args:
        layer: A `GroupedMLP` on a GPU.
        sample_args: `(x, tokens_per_expert, probs)`. Only shapes and dtypes matter: the graphs
            serve any counts, and any number of rows up to that of `x`.
    """
    if not isinstance(layer, GroupedMLP) or len(sample_args) != 3:
        raise TypeError("make_graphed takes a GroupedMLP and (x, tokens_per_expert, probs).")
    twin = copy.copy(layer)
    twin._needs = layer._needs._replace(graphed=True)  # which `te` refuses, so `auto` passes it by
    if twin.backend_name == "torch":
        raise SettingError(
            "The 'torch' backend reads the counts on the host, so it cannot be captured; "
            "use backend='cuda' or 'triton' on a GPU."
        )
    passes, x, _, probs = twin._prepare(*sample_args)
    assert isinstance(passes, Passes)
    if not len(x):
        raise ValueError("The sample x has 0 rows; give it as many as any call will have.")
    passes = replace(passes, for_backward=True)
    twin._replace_passes = _Graphs(passes, x, probs, layer.num_experts, layer._queue is not None)
    return twin


def _capture(function: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """Return what replays the function's launches, and the tensors that those write."""
    if device.type != "cuda":
        raise SettingError(f"make_graphed needs the layer on a GPU, not on {device}; move it.")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph):
        return graph.replay, function()


class _Graph:
    """A function of row tensors and counts that returns row tensors and other tensors."""

    @torch.no_grad()
    def __init__(self, function: Callable, counts: Tensor, *rows: Rows) -> None:
        # With zero counts, the run that compiles the kernels adds nothing to `main_grad`.
        self.counts, self.rows = torch.zeros_like(counts), [*map(_zeros_like, rows)]
        function(self.counts, *self.rows)
        self.replay, (self.row_outputs, self.other_outputs) = _capture(
            lambda: function(self.counts, *self.rows), counts.device
        )

    def __call__(self, num_rows: int, counts: Tensor, *rows: Rows) -> tuple[list[Any], Grads]:
        self.counts.copy_(counts if counts.is_cuda else counts.clone(), non_blocking=True)
        for static, given in zip(self.rows, rows, strict=True):
            for target, source in zip(buffers_of(static), buffers_of(given), strict=True):
                target[: len(source)] = source  # rows left from a longer call are surplus to this
        self.replay()
        passed_through = dict(zip(map(id, self.rows), rows, strict=True))
        return (
            [
                passed_through[id(out)] if id(out) in passed_through else _copy(out, num_rows)
                for out in self.row_outputs
            ],
            [None if output is None else output.clone() for output in self.other_outputs],
        )


def _zeros_like(rows: Rows) -> Rows:
    return torch.zeros_like(rows) if isinstance(rows, Tensor) else rows.map(torch.zeros_like)


def _copy(rows: Rows, num_rows: int) -> Rows:
    """Only the device knows how many blocks the rows fill, so quantised ones are copied whole."""
    return rows[:num_rows].clone() if isinstance(rows, Tensor) else rows.map(torch.clone)


class _Graphs:
    def __init__(self, eager: Passes, x: Tensor, probs: Tensor, experts: int, delay: bool) -> None:
        self.routes = [Route.of(parameter) for parameter in eager.parameters()]
        self.fingerprint = _fingerprint(eager, x, probs)
        self.capacity = len(x)
        x, probs = x.contiguous(), probs.contiguous()
        counts = torch.zeros(experts, dtype=torch.int64, device=x.device)

        def forward(counts: Tensor, x: Tensor, probs: Tensor) -> Any:
            y, flat = eager.forward(x, probs, counts)
            saved = Saved.of(flat)
            return (y, saved.x, saved.h), (saved.counts,)

        def backward(counts: Tensor, dy: Tensor, x: Rows, h: Tensor, probs: Tensor) -> Any:
            dx, dp, wgrad = eager.dgrad(dy, Saved(x, h, probs, counts).flat(), needs_dx=True)
            if delay:
                return (dx, dp, wgrad.fc2.grad_output, wgrad.fc1.grad_output, wgrad.fc2.inputs), ()
            return (dx, dp), wgrad.run(self.routes)

        def wgrad(counts: Tensor, x: Rows, probs: Tensor, *rest: Rows) -> Any:
            groups = eager.kernels.group(counts, self.capacity)
            return (), eager.wgrad(groups, x, probs, *rest).run(self.routes)

        self.forward = _Graph(forward, counts, x, probs)
        y, kept_x, h = self.forward.row_outputs
        self.backward = _Graph(backward, counts, y, kept_x, h, probs)
        if delay and any(route is not Route.NOWHERE for route in self.routes):
            self.wgrad = _Graph(wgrad, counts, kept_x, probs, *self.backward.row_outputs[2:])

    def __call__(self, eager: Passes, x: Tensor, probs: Tensor) -> Passes:
        if len(x) > self.capacity:
            raise ValueError(
                f"x has {len(x)} rows, but the graphs hold {self.capacity}; "
                "call make_graphed with a longer sample."
            )
        if _fingerprint(eager, x, probs) != self.fingerprint:
            raise RuntimeError(
                "The parameters, their main_grad or the inputs' dtypes have changed or moved since "
                "make_graphed; call it again, after DDP and any .to()."
            )
        return _ReplayedPasses(eager.kernels, eager.fc1, eager.fc2, self)

    def check_routes(self, routes: list[Route]) -> None:
        if routes != self.routes:
            raise RuntimeError(
                "A graphed layer computes all the gradients that it was captured with; use the "
                "original layer for torch.autograd.grad or backward(inputs=...)."
            )


def _fingerprint(passes: Passes, x: Tensor, probs: Tensor) -> list[Any]:
    """Everything that a graph has baked in."""
    facts: list[Any] = [x.dtype, probs.dtype]
    for parameter in passes.parameters():
        main_grad = getattr(parameter, "main_grad", None)
        grad_address = None if main_grad is None else main_grad.data_ptr()
        facts += [
            parameter.data_ptr(),
            parameter.requires_grad,
            grad_address,
            overwrites(parameter),
        ]
    return facts


@dataclass(frozen=True)
class _Counts:
    counts: Tensor


@dataclass
class _ReplayedWgrad(Wgrad):
    graphs: _Graphs

    def run(self, routes: list[Route]) -> Grads:
        self.graphs.check_routes(routes)
        (_, dh, x, _), (_, dy, a, probs) = self.fc1, self.fc2
        assert probs is not None
        return self.graphs.wgrad(len(probs), self.groups.counts, x, probs, dy, dh, a)[1]


@dataclass
class _ReplayedPasses(Passes):
    graphs: _Graphs

    def forward(self, x: Tensor, probs: Tensor, counts: Tensor) -> tuple[Tensor, list[Tensor]]:
        (y, kept_x, h), (clamped,) = self.graphs.forward(len(x), counts, x, probs)
        assert clamped is not None
        return y, Saved(kept_x, h, probs, clamped).flat()

    def dgrad(
        self, dy: Tensor, saved: Sequence[Tensor], needs_dx: bool
    ) -> tuple[Tensor | None, Tensor, Wgrad]:
        x, h, probs, counts = Saved.of(saved)
        (dx, dp, *rest), _ = self.graphs.backward(len(dy), counts, dy, x, h, probs)
        wgrad = self.wgrad(_Counts(counts), x, probs, *rest)
        return dx, dp, _ReplayedWgrad(**vars(wgrad), graphs=self.graphs)

    def backward(
        self, dy: Tensor, saved: Sequence[Tensor], needs_dx: bool, routes: list[Route]
    ) -> tuple[Tensor | None, Tensor, Grads]:
        self.graphs.check_routes(routes)
        x, h, probs, counts = Saved.of(saved)
        (dx, dp), grads = self.graphs.backward(len(dy), counts, dy, x, h, probs)
        return dx, dp, grads
