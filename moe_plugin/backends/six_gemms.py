"""The engine of our own backends: a step as six grouped GEMMs, on any `Kernels`."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from moe_plugin.backends.engine import Destinations, Dgrads, Engine, Request, Saved
from moe_plugin.backends.interface import (
    AnyKernels,
    Destination,
    Groups,
    LowRankTerm,
    Prepared,
    ProjectionDestinations,
    Weights,
    WeightUse,
    WgradOperands,
)
from moe_plugin.backends.interleaving import interleaved
from moe_plugin.backends.low_rank import LowRank, NarrowKernels
from moe_plugin.backends.preparation import for_kernels
from moe_plugin.backends.rows import (
    Gathered,
    GroupedTensor,
    PlainRows,
    Rows,
    buffers_of,
    detached,
    for_wgrad,
)


class SixGemms(Engine):
    deterministic = traceable = True

    def __init__(self, name: str, kernels: AnyKernels) -> None:
        self.name, self.problem = name, kernels.problem
        self.kernels = self.mover = self._kernels = kernels
        self.counts_on_device = self.capturable = kernels.counts_on_device

    def forward(
        self, request: Request, x: PlainRows, probs: Tensor, counts: Tensor
    ) -> tuple[Tensor, Saved]:
        kernels, needs_x = self._kernels, request.wanted.backward and request.wanted.reads_x
        groups = kernels.group(counts, x.shape[0])
        keeps_tokens = isinstance(x, Gathered) and x.outnumber_tokens
        if isinstance(x, Gathered) and self.problem.fp8:  # A quantised row is half a token's size.
            keeps_tokens = x.shape[0] >= 2 * len(x.tokens)
        for_fc1_wgrad = needs_x and not keeps_tokens
        rows = kernels.prepare_rows(groups, _readable(kernels, x), False, for_fc1_wgrad, True)
        low1, low2 = self._low_ranks(groups, request.weights)
        term1 = low1 and low1.forward(rows)
        fc1 = self._prepared(request, WeightUse.FC1_FORWARD, term1)
        h, a = kernels.fc1_forward(groups, rows, probs, fc1)
        del fc1  # A prepared weight may be a copy, and there is never more than one.
        term2 = low2 and low2.forward(a)
        fc2 = self._prepared(request, WeightUse.FC2_FORWARD, term2)
        y = kernels.fc2_forward(groups, a, probs, fc2)
        kept = for_wgrad(x if keeps_tokens else rows, bias=False) if needs_x else None
        narrow_rows = [term.rows for term in (term1, term2) if term]
        return y, Saved(groups.counts, probs, h, kept, own=narrow_rows, memo=groups)

    def backward(
        self, request: Request, dy: PlainRows, saved: Saved, into: Destinations | None
    ) -> Dgrads:
        kernels, wanted, probs = self._kernels, request.wanted, saved.probs
        groups: Any = saved.memo
        if groups is None or groups.counts is not saved.counts:
            groups = kernels.group(saved.counts, len(probs))
        assert saved.h is not None
        rows = kernels.prepare_rows(groups, _readable(kernels, dy), True, wanted.fc2, True)
        low1, low2 = self._low_ranks(groups, request.weights)
        term2 = low2 and low2.dgrad(rows)
        fc2 = self._prepared(request, WeightUse.FC2_DGRAD, term2)
        dh, a, dp = kernels.fc2_dgrad(groups, rows, saved.h, probs, fc2)
        bias = fc2.bias is not None  # A layer has both biases or neither.
        del fc2
        term1 = low1.dgrad(dh) if low1 and (wanted.dx or wanted.fc1_factors) else None
        t1, t2 = (saved.own[0], saved.own[-1]) if saved.own else (None, None)
        factors1: tuple[Tensor | None, ...] = (None, None) if low1 else ()
        factors2: tuple[Tensor | None, ...] = (None, None) if low2 else ()
        if low1 and term1 and wanted.fc1_factors:
            factors1 = low1.gradients(_readable(kernels, saved.x), t1, dh, term1.rows)
        if low2 and term2 and wanted.fc2_factors:
            factors2 = low2.gradients(a, t2, rows, term2.rows)
        dx = wgrad1 = wgrad2 = None
        if wanted.dx:
            dx = kernels.fc1_dgrad(groups, dh, self._prepared(request, WeightUse.FC1_DGRAD, term1))
        if wanted.fc1 and saved.x is not None:
            wgrad1 = WgradOperands("fc1_wgrad", dh, saved.x)
        if wanted.fc2:
            wgrad2 = WgradOperands("fc2_wgrad", rows, a, probs)
        if into is None:
            wgrad = _Wgrad(kernels, groups, _lightened(wgrad1, bias), _lightened(wgrad2, bias))
            return Dgrads(dx, dp, wgrad, factors1 + factors2)
        _Wgrad(kernels, groups, wgrad1, wgrad2).run(into)
        return Dgrads(dx, dp, None, factors1 + factors2)

    def _low_ranks(self, groups: Groups, weights: Weights) -> tuple[LowRank | None, LowRank | None]:
        kernels = cast(NarrowKernels, self._kernels)
        fc1, fc2 = weights.fc1.factors, weights.fc2.factors
        return (
            fc1 and LowRank(kernels, groups, fc1, self.problem.interleave),
            fc2 and LowRank(kernels, groups, fc2, None),
        )

    def _prepared(
        self, request: Request, use: WeightUse, term: LowRankTerm | None
    ) -> Prepared[Any]:
        weight, bias, _ = request.weights.fc1 if use.is_fc1 else request.weights.fc2
        if bias is not None:
            bias = None if use is WeightUse.FC1_DGRAD else for_kernels(bias, self.problem, use)
        if request.cache is None:
            return Prepared(self._kernels.prepare_weight(weight, use), bias, term)
        return Prepared(request.cache.prepared(self._kernels, weight, use), bias, term)


def _readable(kernels: AnyKernels, rows: Rows | None) -> PlainRows:
    """Rows that are not quantised, as these kernels can read them."""
    assert isinstance(rows, PlainRows)
    return kernels.gather(*rows) if type(rows) is Gathered and not kernels.fuses_gather else rows


def _lightened(operands: WgradOperands | None, bias: bool) -> WgradOperands | None:
    if operands is None:
        return None
    gemm, grad_output, inputs, scale = operands
    scale = None if scale is None else scale.detach()
    left, right = for_wgrad(grad_output, bias), for_wgrad(inputs, False)
    return WgradOperands(gemm, detached(left), detached(right), scale)


class _Wgrad(NamedTuple):
    kernels: AnyKernels
    groups: Groups
    fc1: WgradOperands | None  # None if the projection is frozen
    fc2: WgradOperands | None

    def operands(self) -> list[Tensor]:
        buffers = []
        for gemm in (self.fc2, self.fc1):
            for rows in gemm[1:] if gemm else ():
                buffers += buffers_of(rows)
        return buffers + [field for field in vars(self.groups).values() if type(field) is Tensor]

    def run(self, into: Destinations) -> None:
        kernels, groups, fc1, fc2 = self
        if fc2 and any(into.fc2):
            self._run(fc2, into.fc2, interleave=None)
        if fc1 and any(into.fc1):
            x = fc1.inputs  # Forward kept it as it came, kept the tokens, or has quantised it.
            if type(x) is Gathered or (kernels.problem.fp8 and type(x) is not GroupedTensor):
                x = kernels.prepare_rows(groups, _readable(kernels, x), False, True, False)
                fc1 = fc1._replace(inputs=x)
            self._run(fc1, into.fc1, kernels.problem.interleave)

    def _run(
        self, operands: WgradOperands, into: ProjectionDestinations, interleave: int | None
    ) -> None:
        """Parameters in another order than the kernels' get their gradients through buffers."""
        storage = self.kernels.problem.storage
        needs_buffers = interleave is not None
        if storage and storage.transposed and into.weight:
            assert isinstance(into.weight.tensors, Tensor), "a stored weight is stacked"
            into = into._replace(weight=into.weight._replace(tensors=into.weight.tensors.mT))
            needs_buffers = not self.kernels.transposes_wgrad
            if interleave and not needs_buffers:  # dh's columns are the rows of the gradients.
                dh = interleaved(operands.grad_output, interleave, axis=1)
                operands = operands._replace(grad_output=dh)
        if not needs_buffers:
            self.kernels.wgrad(self.groups, operands, into)
            return
        buffers = [None if each is None else _buffer_for(each) for each in into]
        staged = (None if each is None else Destination(each, False) for each in buffers)
        self.kernels.wgrad(self.groups, operands, ProjectionDestinations(*staged))
        for destination, sums in zip(into, buffers, strict=True):
            if destination is not None and sums is not None:
                destination.receive(interleaved(sums, interleave, axis=1) if interleave else sums)


def _buffer_for(destination: Destination) -> Tensor:
    """What will be added to the destination stays unrounded until then."""
    tensors, first = destination.tensors, destination.tensors[0]
    dtype = torch.promote_types(first.dtype, torch.float32) if destination.accumulate else None
    return first.new_empty((len(tensors), *first.shape), dtype=dtype)
