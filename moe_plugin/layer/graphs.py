"""An engine that replays another's launches as CUDA graphs.

Each replay copies its inputs in and its outputs out, so nothing of a micro-batch stays in a
graph, and any number of them can be in flight.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moe_plugin.backends.engine import (
    Destinations,
    Dgrads,
    Engine,
    Request,
    Saved,
    require_capturable,
    sorted_copy,
)
from moe_plugin.backends.fp8 import QuantisedTensor
from moe_plugin.backends.interface import (
    AnyKernels,
    Destination,
    ExpertTensors,
    Weights,
    WeightUse,
    stacked,
    whole_tensors,
)
from moe_plugin.backends.rows import Gathered
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.weight_cache import WeightCache
from moe_plugin.errors import SettingError
from moe_plugin.functional import wanted_for
from moe_plugin.functional.gradients import BUFFER_LOCK, Gradients
from moe_plugin.functional.inputs import check_weights, checked_batch
from moe_plugin.layer.grouped_mlp import GroupedMLP
from moe_plugin.layer.main_grad import MAIN_GRAD, check_main_grad

Layer = TypeVar("Layer", bound=GroupedMLP)
T = TypeVar("T")


def make_graphed(layer: Layer, sample_args: Sequence[Any]) -> Layer:
    """Capture `layer` in CUDA graphs, and return a layer that replays them.

    The result shares the original's parameters. Forward, backward and `backward_dw()` each get a
    graph. The graphs hold the addresses of the parameters and of any `main_grad`, so call this
    after wrapping the model in DDP.

    Args:
        layer: A `GroupedMLP` on a GPU, which must be able to use the "cuda" or "triton" backend.
        sample_args: Example arguments for `forward` or `routed`. Only their shapes and dtypes
            matter. The result supports both calls, with any number of rows up to the sample's.
    """
    if not isinstance(layer, GroupedMLP) or len(sample_args) != 3:
        raise TypeError("make_graphed takes a GroupedMLP and (x, tokens_per_expert, probs).")
    twin = copy.copy(layer)
    twin._needs, twin._weight_cache = layer._needs._replace(graphed=True), layer._weight_cache
    weights = twin._weights()
    _refuse_factors(weights)
    engine = twin._choice().engine_for(weights.first)
    require_capturable(engine)
    check_weights(engine.problem, weights)
    x, indices, probs = sample_args
    counts = torch.zeros(layer.num_experts, dtype=torch.int64, device=engine.problem.device)
    assignment = Routing(indices) if getattr(probs, "ndim", 1) == 2 else counts
    x, probs, _ = checked_batch(engine.problem, Batch(x, probs, assignment))
    if not probs.numel():
        raise ValueError("The sample x has 0 rows; give it as many as any call will have.")
    sample = x.new_empty(probs.numel(), x.shape[1]), probs.view(-1), counts
    twin._graphs = _Graphs(engine, weights, sample, layer._weight_cache, layer.need_backward_dw())
    return twin


def _refuse_factors(weights: Weights) -> None:
    if any(weights.ranks):
        raise SettingError(
            "make_graphed cannot replay a layer that has LoRA adapters; merge them first, or use "
            "torch.compile with mode='reduce-overhead'."
        )


def _capture(function: Callable[[], T], device: torch.device) -> tuple[Callable[[], None], T]:
    """Return what replays the function's launches, and the tensors that those write."""
    if device.type != "cuda":
        raise SettingError(f"make_graphed needs the layer on a GPU, not on {device}; move it.")
    graph = torch.cuda.CUDAGraph()
    # PyTorch's default stream for captures belongs to the GPU that first captured anything.
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        return graph.replay, function()


class _Graph:
    """A function of its own input tensors, which returns further tensors."""

    def __init__(self, function: Callable[..., list[Tensor] | None], inputs: list[Tensor]) -> None:
        """The inputs' counts are zero, so the run that compiles adds nothing to `main_grad`."""
        self._inputs = inputs
        function(*inputs)
        self._replay, outputs = _capture(lambda: function(*inputs), inputs[0].device)
        self.outputs = outputs or []

    def __call__(self, inputs: Sequence[Tensor], rows: int | None) -> list[Tensor]:
        """Only the device knows how many blocks quantised rows fill, so they are copied whole."""
        passed_through = {}
        for static, given in zip(self._inputs, inputs, strict=True):
            # Rows that are left from a longer call are padding to this one.
            static[: len(given)].copy_(given, non_blocking=True)
            passed_through[static.data_ptr()] = given
        self._replay()
        return [
            passed_through[each.data_ptr()]
            if each.data_ptr() in passed_through
            else (each[:rows] if each.dim() == 2 else each).clone()
            for each in self.outputs
        ]


def _zeros_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(each) for each in tensors]


class _PinnedWeights:
    """FP8 weights in the buffers that the graphs read. Call `refill` before each replay."""

    def __init__(self, weights: Weights, cache: WeightCache) -> None:
        self._weights, self._cache = weights, cache
        self._kept: dict[WeightUse, tuple[object, AnyKernels, QuantisedTensor]] = {}

    def prepared(
        self, kernels: AnyKernels, weight: ExpertTensors, use: WeightUse
    ) -> QuantisedTensor:
        if use not in self._kept:
            self._kept[use] = None, kernels, kernels.prepare_weight(weight, use)
        return self._kept[use][2]

    def refill(self, for_dgrads: bool) -> None:
        for use, (old_stamp, kernels, buffer) in self._kept.items():
            if use.is_dgrad == for_dgrads:
                weight = (self._weights.fc1 if use.is_fc1 else self._weights.fc2).weight
                if (stamp := self._cache.stamp(kernels, weight)) is None or stamp != old_stamp:
                    self._kept[use] = stamp, kernels, kernels.prepare_weight(weight, use, buffer)


class _ReplayedWgrad(NamedTuple):
    graphs: "_Graphs"
    tensors: list[Tensor]

    def operands(self) -> list[Tensor]:
        return self.tensors

    def run(self, into: Destinations) -> None:
        self.graphs.replay_into(into, self.graphs.wgrad, self.tensors, None)


class _Graphs(Engine):
    counts_on_device = deterministic = True
    capturable = traceable = False
    kernels = None

    @torch.no_grad()
    def __init__(
        self,
        eager: Engine,
        weights: Weights,
        sample: Sequence[Tensor],
        cache: WeightCache,
        delay: bool,
    ) -> None:
        self.name, self.problem, self.mover = eager.name, eager.problem, eager.mover
        x, probs, _ = sample
        self._fingerprint, self._capacity = _fingerprint(weights, x, probs), len(x)
        self._pinned, self._delay = _PinnedWeights(weights, cache), delay
        wanted = wanted_for(weights, dx=True)._replace(backward=True)
        request = Request(weights, wanted, self._pinned if eager.problem.fp8 else None)
        buffers, trained = _buffers(weights), [each.requires_grad for each in weights.flat()]
        self._main_grads = {_address(buffer) for buffer in buffers if buffer}
        into = self._into = Gradients(weights, trained, buffers, check_main_grad).destinations

        def forward(x: Tensor, probs: Tensor, counts: Tensor) -> list[Tensor]:
            y, saved = eager.forward(request, x, probs, counts)
            self._outline = saved._replace(memo=None).outline()
            return [y, *saved.tensors()]

        def dgrads(dy: Tensor, *saved: Tensor) -> Dgrads:
            return eager.backward(request, dy, self._outline.filled(saved), None if delay else into)

        def backward(*inputs: Tensor) -> list[Tensor]:
            dx, dp, wgrad, _ = dgrads(*inputs)
            assert dx is not None
            return [dx, dp, *(wgrad.operands() if wgrad else ())]

        self._forward = _Graph(forward, _zeros_like(sample))
        self._backward = _Graph(backward, _zeros_like(self._forward.outputs))
        # A further pass, which is not captured, leaves the buffers that the third graph reads.
        if delay and (wgrad := dgrads(*_zeros_like(self._forward.outputs)).wgrad):
            self.wgrad = _Graph(lambda *_: wgrad.run(into), wgrad.operands())

    def forward(
        self, request: Request, x: Tensor | Gathered, probs: Tensor, counts: Tensor
    ) -> tuple[Tensor, Saved]:
        _refuse_factors(request.weights)
        rows = sorted_copy(self.mover, x)
        if len(rows) > self._capacity:
            raise ValueError(
                f"x has {len(rows)} rows, but the graphs hold {self._capacity}; "
                "call make_graphed with a longer sample."
            )
        if _fingerprint(request.weights, rows, probs) != self._fingerprint:
            raise RuntimeError(
                "The parameters, their main_grad or the inputs' dtypes have changed or moved since "
                "make_graphed; call it again, after DDP and any .to()."
            )
        counts = counts if counts.is_cuda else counts.clone()  # The caller may reuse pinned memory.
        with BUFFER_LOCK:
            self._pinned.refill(for_dgrads=False)
            y, *tensors = self._forward((rows, probs, counts), len(rows))
        saved = self._outline.filled(tensors)
        keeps_tokens = saved.x is rows and isinstance(x, Gathered) and x.outnumber_tokens
        return y, saved._replace(x=x) if keeps_tokens else saved

    def backward(
        self, request: Request, dy: Tensor | Gathered, saved: Saved, into: Destinations | None
    ) -> Dgrads:
        if isinstance(saved.x, Gathered):
            saved = saved._replace(x=self.mover.gather(*saved.x))
        saved = saved._replace(row_map=None, indices=None)
        tensors = (sorted_copy(self.mover, dy), *saved.tensors())
        inputs, rows = [each.detach() for each in tensors], len(saved.probs)
        with BUFFER_LOCK:
            self._pinned.refill(for_dgrads=True)
            if into is not None and not self._delay:
                dx, dp = self.replay_into(into, self._backward, inputs, rows)
                return Dgrads(dx, dp[:rows], None)
            dx, dp, *operands = self._backward(inputs, rows)
        wgrad = _ReplayedWgrad(self, operands)
        if into is not None and into != Destinations():
            wgrad.run(into)
        return Dgrads(dx, dp[:rows], wgrad if into is None else None)

    def replay_into(
        self, into: Destinations, graph: _Graph, inputs: list[Tensor], rows: int | None
    ) -> list[Tensor]:
        """A graph adds to `main_grad` itself. What it leaves in its own buffers is copied out."""
        copies = []
        for captured, given in zip(sum(self._into, ()), sum(into, ()), strict=True):
            if captured and given and _address(captured) not in self._main_grads:
                copies.append((captured, given))
            elif (captured and _address(captured)) != (given and _address(given)):
                raise RuntimeError(
                    "A graphed layer computes all the gradients that it was captured with; use the "
                    "original layer for torch.autograd.grad or backward(inputs=...)."
                )
        with BUFFER_LOCK:
            outputs = graph(inputs, rows)
            for captured, given in copies:
                given.receive(stacked(captured.tensors))
        return outputs


def _buffers(weights: Weights) -> list[Destination | None]:
    return [MAIN_GRAD.buffer_of(each) if each.requires_grad else None for each in weights.flat()]


def _address(destination: Destination) -> tuple[int, bool]:
    return whole_tensors(destination.tensors)[0].data_ptr(), destination.accumulate


def _fingerprint(weights: Weights, x: Tensor, probs: Tensor) -> list[object]:
    """Identifies all that the graphs depend on, so that a stale capture is detected."""
    parameters = [(each.data_ptr(), each.requires_grad) for each in weights.flat()]
    buffers = [each and _address(each) for each in _buffers(weights)]
    return [x.dtype, probs.dtype, parameters, buffers]
