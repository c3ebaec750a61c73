"""Runs a GPU's GEMM over stored weights, a slab of experts at a time.

The GEMM is launched once for each slab, with a plan that has row tiles only for that slab's
experts. Every launch writes its own rows of the same outputs, and a tile's arithmetic does not
depend on the plan, so the result is that of one launch over all the decoded weights.

The buffer is an ordinary temporary, which PyTorch's allocator hands out for the current stream. So
no two streams ever share it, and it can be captured in a CUDA graph.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from moe_plugin.backends.interface import ExpertTensors, G, Groups, Problem
from moe_plugin.backends.storage import StoredWeight

G_co = TypeVar("G_co", bound=Groups, covariant=True)

# A slab of this size keeps a GPU busy for far longer than its launches take.
BUFFER_BYTES = 2**30

# Given the counts, it writes those of the experts that have rows to a buffer, in their order.
Decoder = Callable[[StoredWeight, Tensor, range, Tensor], None]


class SlabKernels(Protocol[G_co]):
    problem: Problem
    buffer_bytes: int  # One expert gets a buffer of its size, however large that is.

    def group(self, counts: Tensor, num_rows: int, slab: range | None = None) -> G_co:
        """With row tiles only for the experts of the `slab`."""

    @property
    def decode(self) -> Decoder: ...


def slabs(
    kernels: SlabKernels[G], groups: G, num_rows: int, weight: ExpertTensors | StoredWeight
) -> Iterable[tuple[G, ExpertTensors]]:
    """The plan and the weights for each launch of a GEMM. An ordinary weight takes one launch."""
    if not num_rows:
        return ()
    if not isinstance(weight, StoredWeight):
        return ((groups, weight),)
    return _decoded_slabs(kernels, groups, num_rows, weight)


def experts_in_slab(num_experts: int, expert_bytes: int, buffer_bytes: int) -> int:
    """As few slabs as will fit, and of even sizes."""
    num_slabs = -(-num_experts // max(buffer_bytes // expert_bytes, 1))
    return -(-num_experts // num_slabs)


def _decoded_slabs(
    kernels: SlabKernels[G], groups: G, num_rows: int, weight: StoredWeight
) -> Iterator[tuple[G, ExpertTensors]]:
    problem, (rows, columns) = kernels.problem, weight.layout.shape
    num_experts, expert_bytes = problem.num_experts, rows * columns * problem.dtype.itemsize
    size = experts_in_slab(num_experts, expert_bytes, kernels.buffer_bytes)
    buffer = torch.empty(size, rows, columns, dtype=problem.dtype, device=problem.device)
    if size == num_experts:
        kernels.decode(weight, groups.counts, range(num_experts), buffer)
        yield groups, buffer
        return
    # Expert e lies at e % size, so one table of addresses serves every slab.
    places = buffer.unbind()
    in_turn = tuple(places[expert % size] for expert in range(num_experts))
    for first in range(0, num_experts, size):
        experts = range(first, min(first + size, num_experts))
        kernels.decode(weight, groups.counts, experts, buffer)
        yield kernels.group(groups.counts, num_rows, experts), in_turn
