"""Takes parameter gradients from TE to their destinations."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.gpu.limits import wgrad_of_no_rows
from moe_plugin.backends.interface import Destination, whole_tensors
from moe_plugin.backends.te.operations import is_addressable


@contextlib.contextmanager
def accumulators(destination: Destination, dtype: torch.dtype) -> Iterator[list[Tensor]]:
    """A tensor for each expert, to which a GEMM of `dtype` operands adds its wgrad.

    TE is never asked to overwrite: it has been known to skip an expert with no rows.
    """
    wholes = whole_tensors(destination.tensors)
    if all(is_addressable(t) and t.dtype in (torch.float32, dtype) for t in wholes):
        if not destination.accumulate:
            torch._foreach_zero_(list(wholes))
        yield list(destination.tensors)
    else:
        first = destination.tensors[0]
        staged = first.new_zeros((len(destination.tensors), *first.shape), dtype=torch.float32)
        yield list(staged)
        destination.receive(staged)


class DelayedGemm(NamedTuple):
    """An entry of TE's wgrad queue. The operands are lists of tensors, or TE's grouped tensors."""

    run: Callable[[Any, Any, list[Tensor]], Any]
    inputs: Any
    grad_output: Any
    dtype: torch.dtype

    @classmethod
    def taken_from(cls, operation: Any, dtype: torch.dtype) -> "DelayedGemm":
        """The layer keeps the one queue, so that a pass that wants no wgrad leaves none behind."""
        (inputs, grad_output, _), run = operation.wgrad_store.context.get_nowait()
        return cls(run, inputs, grad_output, dtype)

    def operands(self) -> list[Tensor]:
        return [*_buffers(self.inputs), *_buffers(self.grad_output)]


def _buffers(operand: Any) -> list[Tensor]:
    """Of a tensor, of one of TE's grouped or quantised ones, or of a list of them."""
    if isinstance(operand, list | tuple):
        return [buffer for member in operand for buffer in _buffers(member)]
    if type(operand) is Tensor:
        return [operand]
    return [part for part in vars(operand).values() if isinstance(part, Tensor)]


class Remainder(NamedTuple):
    """What backward has left of one projection's gradients. With no rows, both are None."""

    gemm: DelayedGemm | None = None
    bias_grad: Tensor | None = None

    def operands(self) -> list[Tensor]:
        operands = self.gemm.operands() if self.gemm else []
        return operands if self.bias_grad is None else [*operands, self.bias_grad]

    def send(self, weight: Destination | None, bias: Destination | None) -> None:
        if weight is not None and self.gemm is not None:
            with accumulators(weight, self.gemm.dtype) as tensors:
                self.gemm.run(self.gemm.inputs, self.gemm.grad_output, tensors)
        else:
            wgrad_of_no_rows(weight)
        if bias is not None and self.bias_grad is not None:
            bias.receive(self.bias_grad)
        else:
            wgrad_of_no_rows(bias)
