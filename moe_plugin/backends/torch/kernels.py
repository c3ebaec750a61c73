"""The `torch` backend: one matmul per expert, on any device and at any size.

It slices rows on the host, so counts that live on a GPU cost one synchronisation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from moe_plugin.backends.engine import check_counts
from moe_plugin.backends.interface import (
    ExpertTensors,
    Prepared,
    Problem,
    ProjectionDestinations,
    WgradOperands,
)
from moe_plugin.backends.preparation import Unquantised
from moe_plugin.backends.storage import StoredWeight
from moe_plugin.backends.torch import onednn
from moe_plugin.backends.torch.activations import activate, activate_with_grad
from moe_plugin.backends.torch.decoding import decoded_expert
from moe_plugin.backends.torch.mover import TorchMover
from moe_plugin.backends.torch.pages import on_huge_pages

_BLOCK_ELEMENTS = 2**16  # for each thread: a block and its temporaries stay in the cache


@dataclass(frozen=True)
class HostGroups:
    counts: Tensor
    sizes: list[int]
    num_rows: int

    @property
    def num_live(self) -> int:
        return sum(self.sizes)

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Each expert's rows, as views. Padding rows are left out."""
        return rows[: self.num_live].split(self.sizes)


class TorchKernels(Unquantised, TorchMover):
    counts_on_device = False
    transposes_wgrad = True
    tiles = None
    rank_multiple = 1

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.activation = problem.activation
        self.dtype = problem.dtype
        self.sum_dtype = torch.promote_types(problem.dtype, torch.float32)

    def resized(self, problem: Problem, num_sms: int) -> Self:
        return type(self)(problem)

    def group(self, counts: Tensor, num_rows: int) -> HostGroups:
        counts = counts.to("cpu", torch.int64, copy=True)
        check_counts(sizes := counts.tolist(), num_rows)
        return HostGroups(counts, sizes, num_rows)

    def fc1_forward(
        self, groups: HostGroups, x: Tensor, probs: Tensor, fc1: Prepared
    ) -> tuple[Tensor, Tensor]:
        h = self.preactivation(groups, x, fc1)
        return h.to(self.dtype), self.weighted_activation(h, probs)

    def preactivation(self, groups: HostGroups, x: Tensor, fc1: Prepared) -> Tensor:
        """h, not yet rounded."""
        h = self._grouped_matmul(groups, x, fc1, transpose=True)
        if fc1.bias is not None:
            for h_e, bias in zip(groups.split(h), fc1.bias, strict=True):
                h_e.add_(bias)
        return h

    def weighted_activation(self, h: Tensor, probs: Tensor) -> Tensor:
        a = on_huge_pages(h.new_empty(len(h), self.problem.ffn_hidden_size, dtype=self.dtype))
        for a_i, h_i, p_i in _blocks(a, h, self._column(probs)):
            torch.mul(activate(h_i, self.activation), p_i, out=a_i)
        return a

    def fc2_forward(self, groups: HostGroups, a: Tensor, probs: Tensor, fc2: Prepared) -> Tensor:
        y = self._grouped_matmul(groups, a, fc2, transpose=True)
        if fc2.bias is not None:
            p = groups.split(self._column(probs))
            for y_e, p_e, bias in zip(groups.split(y), p, fc2.bias, strict=True):
                y_e.addcmul_(p_e, bias)
        return y.to(self.dtype)

    def fc2_dgrad(
        self, groups: HostGroups, dy: Tensor, h: Tensor, probs: Tensor, fc2: Prepared
    ) -> tuple[Tensor, Tensor, Tensor]:
        g = self._grouped_matmul(groups, dy, fc2, transpose=False)
        dh, dp = on_huge_pages(torch.empty_like(h)), g.new_empty(len(g))
        a = g if g.dtype == self.dtype else h.new_empty(g.shape)  # each block of g is used up first
        for g_i, h_i, p_i, dh_i, a_i, dp_i in _blocks(g, h, self._column(probs), dh, a, dp):
            activated = activate_with_grad(h_i.to(g.dtype), g_i * p_i, self.activation, dh_i)
            torch.sum(g_i.mul_(activated), dim=1, out=dp_i)
            torch.mul(activated, p_i, out=a_i)
        if fc2.bias is not None:
            self.add_bias_term(groups, dp, dy, fc2.bias)
        dp[groups.num_live :] = 0
        return dh, a, dp.to(probs.dtype)

    def add_bias_term(self, groups: HostGroups, dp: Tensor, dy: Tensor, b2: ExpertTensors) -> None:
        for dp_e, dy_e, bias in zip(groups.split(dp), groups.split(dy), b2, strict=True):
            dp_e.addmv_(dy_e.to(self.sum_dtype), bias.to(self.sum_dtype))

    def fc1_dgrad(self, groups: HostGroups, dh: Tensor, fc1: Prepared) -> Tensor:
        return self._grouped_matmul(groups, dh, fc1, transpose=False).to(self.dtype)

    def wgrad(
        self, groups: HostGroups, operands: WgradOperands, into: ProjectionDestinations
    ) -> None:
        (_, grad_output, inputs, bias_scale), (weight, bias) = operands, into
        grads = groups.split(grad_output)
        if weight is not None:
            outs, lefts, rights = weight.tensors, grads, groups.split(inputs)
            if isinstance(outs, Tensor) and outs.stride(2) > 1 and outs.mT.is_contiguous():
                outs, lefts, rights = outs.mT, rights, lefts
            if isinstance(outs, Tensor) and not weight.accumulate:
                on_huge_pages(outs)
            suits_onednn = inputs.dtype == torch.float32 and onednn.suits(outs)
            for out, left, right in zip(outs, lefts, rights, strict=True):
                if suits_onednn and left.shape[0] >= onednn.LEAST_ROWS:
                    onednn.sum_over_rows(left, right, out, weight.accumulate)
                else:
                    self._matmul(left.T, right, out, weight.accumulate)
        if bias is not None:
            scale = grad_output.new_ones(groups.num_rows) if bias_scale is None else bias_scale
            scales = groups.split(self._column(scale))
            for out, grad, scale_e in zip(bias.tensors, grads, scales, strict=True):
                self._matmul(scale_e.T, grad.to(self.sum_dtype), out[None], bias.accumulate)

    def narrow(self, groups: HostGroups, rows: Tensor, factor: Tensor) -> Tensor:
        return self._grouped_matmul(groups, rows, Prepared(factor), transpose=True).to(self.dtype)

    def _column(self, values: Tensor) -> Tensor:
        return values.to(self.sum_dtype)[:, None]

    def _grouped_matmul(
        self, groups: HostGroups, rows: Tensor, right: Prepared[Any], transpose: bool
    ) -> Tensor:
        """Each expert's rows times its weight, not yet rounded, with zeros in padding rows."""
        weights, _, term = right
        shape = weights.layout.shape if isinstance(weights, StoredWeight) else weights[0].shape
        width = shape[0 if transpose else 1]
        out = on_huge_pages(rows.new_empty((groups.num_rows, width), dtype=self.sum_dtype))
        out[groups.num_live :] = 0
        inputs, outputs = groups.split(rows), groups.split(out)
        if isinstance(weights, StoredWeight):
            for expert in (expert for expert, size in enumerate(groups.sizes) if size):
                weight = decoded_expert(weights, expert, self.dtype)
                self._multiply([inputs[expert]], (weight,), [outputs[expert]], transpose)
                del weight  # before the next is decoded
        else:
            self._multiply(inputs, weights, outputs, transpose)
        if term is not None:
            factors = term.factor.mT if transpose else term.factor
            for rows_e, factor, out_e in zip(
                groups.split(term.rows), factors, outputs, strict=True
            ):
                self._matmul(rows_e, factor, out_e, accumulate=True)
        return out

    def _multiply(
        self, rows: Sequence[Tensor], weights: ExpertTensors, out: Sequence[Tensor], transpose: bool
    ) -> None:
        suits_onednn = onednn.suits(weights)
        if not transpose:
            weights = weights.mT if isinstance(weights, Tensor) else tuple(w.T for w in weights)
        for rows_e, weight, out_e in zip(rows, weights, out, strict=True):
            if suits_onednn and rows_e.shape[0] >= onednn.LEAST_ROWS:
                onednn.linear(rows_e, weight, out_e)
            else:
                self._matmul(rows_e, weight.T, out_e, accumulate=False)

    def _matmul(self, left: Tensor, right: Tensor, out: Tensor, accumulate: bool) -> None:
        """`out (+)= left @ right`, rounded only on the way into `out`.

        Autocast and FLOP counters both ignore products in place. The layer reports its own FLOPs.
        """
        if left.dtype == out.dtype == self.sum_dtype:
            out.addmm_(left, right, beta=int(accumulate))
            return
        product = out.new_empty(out.shape, dtype=self.sum_dtype)
        if left.is_cuda and left.dtype != self.sum_dtype and left.numel():
            with _disable_current_modes():  # Only this form uses tensor cores.
                torch.mm(left, right, out_dtype=self.sum_dtype, out=product)
        else:
            product.addmm_(left.to(self.sum_dtype), right.to(self.sum_dtype), beta=0)
        out.copy_(product.add_(out) if accumulate else product)


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each, a block at a time on a CPU, where fresh memory costs page faults."""
    if not tensors[0].is_cpu:
        return iter([tensors])
    rows = max(_BLOCK_ELEMENTS * torch.get_num_threads() // tensors[0].shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)
