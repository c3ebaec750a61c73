"""The engine of our own backends: a step as six grouped GEMMs, on any `Kernels`."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from moe_plugin.backends.engine import (
    Destinations,
    Dgrads,
    ProjectionDestinations,
    Request,
    Saved,
)
from moe_plugin.backends.fp8 import QuantisedTensor
from moe_plugin.backends.interface import (
    AnyKernels,
    Destination,
    ExpertTensors,
    Groups,
    Mover,
    Projection,
    WeightUse,
)
from moe_plugin.backends.interleaving import interleaved
from moe_plugin.backends.low_rank import LowRank
from moe_plugin.backends.preparation import for_kernels
from moe_plugin.backends.rows import Gathered, GroupedTensor, Rows, buffers_of, for_wgrad


class SixGemms:
    deterministic = traceable = True

    def __init__(self, name: str, kernels: AnyKernels) -> None:
        self.name, self.problem = name, kernels.problem
        self.kernels: AnyKernels | None = kernels
        self.mover: Mover = kernels
        self.counts_on_device = self.capturable = kernels.counts_on_device
        self._kernels = kernels

    def forward(
        self, request: Request, x: Tensor | Gathered, probs: Tensor, counts: Tensor
    ) -> tuple[Tensor, Saved]:
        kernels, needs_x = self._kernels, request.wanted.backward and request.wanted.reads_x
        groups = kernels.group(counts, x.shape[0])
        keeps_tokens = isinstance(x, Gathered) and x.outnumber_tokens
        if isinstance(x, Gathered) and self.problem.fp8:  # A quantised row is half a token's size.
            keeps_tokens = x.shape[0] >= 2 * len(x.tokens)
        rows = _prepared(kernels, groups, x, gradient=False, wgrad=needs_x and not keeps_tokens)
        low1, low2 = LowRank.of(kernels, groups, request.weights)
        term1 = low1 and low1.forward(rows)
        fc1 = self._weight(request, WeightUse.FC1_FORWARD)
        h, a = kernels.fc1_forward(groups, rows, probs, fc1, term1)
        del fc1  # A prepared weight may be a copy, and there is never more than one.
        term2 = low2 and low2.forward(a)
        fc2 = self._weight(request, WeightUse.FC2_FORWARD)
        y = kernels.fc2_forward(groups, a, probs, fc2, term2)
        kept = for_wgrad(x if keeps_tokens else rows, bias=False) if needs_x else None
        narrow_rows = [term.rows for term in (term1, term2) if term]
        return y, Saved(groups.counts, probs, h, kept, own=narrow_rows, memo=groups)

    def backward(
        self, request: Request, dy: Tensor | Gathered, saved: Saved, into: Destinations | None
    ) -> Dgrads:
        kernels, wanted, probs = self._kernels, request.wanted, saved.probs
        groups = cast(Groups | None, saved.memo)
        if groups is None or groups.counts is not saved.counts:
            groups = kernels.group(saved.counts, len(probs))
        assert saved.h is not None
        rows = _prepared(kernels, groups, dy, gradient=True, wgrad=wanted.fc2)
        low1, low2 = LowRank.of(kernels, groups, request.weights)
        term2 = low2 and low2.dgrad(rows)
        fc2 = self._weight(request, WeightUse.FC2_DGRAD)
        dh, a, dp = kernels.fc2_dgrad(groups, rows, saved.h, probs, fc2, term2)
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
        factors, dx = (*factors1, *factors2), None
        if wanted.dx:
            dx = kernels.fc1_dgrad(groups, dh, self._weight(request, WeightUse.FC1_DGRAD), term1)

        wgrad = _Wgrad(
            kernels,
            groups,
            probs.detach(),
            fc1=_Operands.of(dh, saved.x, bias) if wanted.fc1 and saved.x is not None else None,
            fc2=_Operands.of(rows, a, bias) if wanted.fc2 else None,
        )
        if into is None:
            return Dgrads(dx, dp, wgrad, factors)
        wgrad.run(into)
        return Dgrads(dx, dp, None, factors)

    def release(self, first_weight: Tensor) -> None:
        """The kernels hold no weight."""

    def _weight(
        self, request: Request, use: WeightUse
    ) -> Projection[ExpertTensors | QuantisedTensor]:
        weight, bias, _ = request.weights.fc1 if use.is_fc1 else request.weights.fc2
        if bias is not None:
            bias = for_kernels(bias, self.problem, use)
        if request.cache is None:
            return Projection(self._kernels.prepare_weight(weight, use), bias)
        return Projection(request.cache.prepared(self._kernels, weight, use), bias)


def _prepared(
    kernels: AnyKernels,
    groups: Groups,
    rows: Tensor | Gathered,
    gradient: bool,
    wgrad: bool,
    rowwise: bool = True,
) -> Rows:
    return kernels.prepare_rows(groups, _readable(kernels, rows), gradient, wgrad, rowwise)


def _readable(kernels: AnyKernels, rows: Rows | None) -> Tensor | Gathered:
    """Rows that are not quantised, as these kernels can read them."""
    assert isinstance(rows, Tensor | Gathered)
    return rows if isinstance(rows, Tensor) or kernels.fuses_gather else kernels.gather(*rows)


class _Operands(NamedTuple):
    grad_output: Rows
    inputs: Rows

    @classmethod
    def of(cls, grad_output: Rows, inputs: Rows, bias: bool) -> "_Operands":
        return cls(for_wgrad(grad_output, bias), for_wgrad(inputs, bias=False))


class _Wgrad(NamedTuple):
    kernels: AnyKernels
    groups: Groups
    probs: Tensor
    fc1: _Operands | None  # None if the projection is frozen
    fc2: _Operands | None

    def operands(self) -> list[Tensor]:
        plan = [field for field in vars(self.groups).values() if isinstance(field, Tensor)]
        rows = (*(self.fc2 or ()), *(self.fc1 or ()))
        return [self.probs, *(buffer for each in rows for buffer in buffers_of(each)), *plan]

    def run(self, into: Destinations) -> None:
        if self.fc2 and any(into.fc2):
            self._run(self.fc2, self.probs, into.fc2, interleave=None)
        if self.fc1 and any(into.fc1):
            dh, x = self.fc1
            if not isinstance(x, GroupedTensor):  # Forward kept it as it came, or kept the tokens.
                x = _prepared(self.kernels, self.groups, x, False, wgrad=True, rowwise=False)
            self._run(_Operands(dh, x), None, into.fc1, self.kernels.problem.interleave)

    def _run(
        self,
        operands: _Operands,
        bias_scale: Tensor | None,
        into: ProjectionDestinations,
        interleave: int | None,
    ) -> None:
        """Parameters in another order than the kernels' get their gradients through buffers."""
        storage = self.kernels.problem.storage
        needs_buffers = interleave is not None
        if storage and storage.transposed and into.weight:
            assert isinstance(into.weight.tensors, Tensor), "a stored weight is stacked"
            into = into._replace(weight=into.weight._replace(tensors=into.weight.tensors.mT))
            needs_buffers = not self.kernels.transposes_wgrad
            if interleave and not needs_buffers:  # dh's columns are the rows of the gradients.
                dh = interleaved(cast(Tensor, operands.grad_output), interleave, axis=1)
                operands = operands._replace(grad_output=dh)
        if not needs_buffers:
            self.kernels.wgrad(self.groups, *operands, bias_scale, *into)
            return
        buffers = [None if each is None else _buffer_for(each) for each in into]
        weight, bias = (None if each is None else Destination(each, False) for each in buffers)
        self.kernels.wgrad(self.groups, *operands, bias_scale, weight, bias)
        for destination, buffer in zip(into, buffers, strict=True):
            if destination is not None and buffer is not None:
                destination.receive(
                    interleaved(buffer, interleave, axis=1) if interleave else buffer
                )


def _buffer_for(destination: Destination) -> Tensor:
    """What will be added to the destination stays unrounded until then."""
    tensors, first = destination.tensors, destination.tensors[0]
    dtype = torch.promote_types(first.dtype, torch.float32) if destination.accumulate else None
    return first.new_empty((len(tensors), *first.shape), dtype=dtype)
