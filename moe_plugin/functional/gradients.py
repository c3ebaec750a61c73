"""Takes the wgrads' results to autograd, or to the buffers that the weights' owner names."""

import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from moe_plugin.backends.engine import Destinations, Dgrads
from moe_plugin.backends.gpu.capture import is_capturing
from moe_plugin.backends.interface import (
    Destination,
    ProjectionDestinations,
    Weights,
    whole_tensors,
)

# Runs one call's dgrads, and its wgrads too if it is given their destinations.
Backward = Callable[[Destinations | None], Dgrads]
Nodes = Sequence[Node | None]
Delivered = tuple[Dgrads, list[Tensor | None]]  # with what autograd gets for each graph input


class Demand(enum.Enum):
    """What the backward pass that is running wants for a tensor."""

    NOTHING = enum.auto()
    ACCUMULATION = enum.auto()
    VALUE = enum.auto()  # `torch.autograd.grad` is to return the gradient.

    @staticmethod
    def at(node: Node | None) -> "Demand":
        """Ask autograd's engine about the tensor's node.

        `needs_input_grad` is fixed at forward, so it cannot tell that `torch.autograd.grad` or
        `backward(inputs=...)` must leave an owner's buffer alone.
        """
        try:
            is_run = node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # This is how it answers for a leaf whose gradient is returned.
            return Demand.VALUE
        return Demand.ACCUMULATION if is_run else Demand.NOTHING

    @staticmethod
    def of(weight: Tensor, node: Node | None) -> "Demand":
        """As with any module, a weight that was frozen after forward gets nothing."""
        return Demand.at(node) if weight.requires_grad else Demand.NOTHING


class GradientPolicy(Protocol):
    """How the owner of the weights takes their gradients."""

    def graph_inputs(self, weights: Weights) -> Sequence[Tensor]:
        """The tensors that stand for the weights in autograd's graph."""

    def backward(self, run: Backward, weights: Weights, nodes: Nodes) -> Delivered:
        """`nodes` are those of the graph inputs."""


class Gradients:
    """One pass's parameter gradients. An engine fills `destinations`, and `finish` follows."""

    def __init__(
        self, weights: Weights, wanted: Sequence[bool], buffers: Sequence[Destination | None]
    ) -> None:
        """Both lists follow `weights.flat()`. A gradient with no buffer gets a new tensor."""
        self._wanted, self._buffers = wanted, buffers
        self._staged: dict[int, Tensor] = {}
        (w1, b1, _), (w2, b2, _) = weights
        found, start = [], 0
        for tensors in (w1, b1, w2, b2):
            end = start + len(whole_tensors(tensors))
            found.append(self._destination(tensors, start, end) if any(wanted[start:end]) else None)
            start = end
        fc1, fc2 = ProjectionDestinations(*found[:2]), ProjectionDestinations(*found[2:])
        self.destinations = Destinations(fc1, fc2)

    def finish(self) -> list[Tensor | None]:
        """Return the gradients that had no buffer. Call it on the wgrads' stream."""
        gradients: list[Tensor | None] = [None] * len(self._wanted)
        for index, staged in self._staged.items():
            if buffer := self._buffers[index]:
                buffer.receive(staged)
            elif self._wanted[index]:
                gradients[index] = staged
        return gradients

    def _destination(self, tensors: Any, start: int, end: int) -> Destination | None:
        """For all experts' weights or biases: the owner's buffers if one GEMM can fill them all."""
        buffers: Any = self._buffers[start:end]
        is_stacked = not isinstance(tensors, tuple)
        if all(buffers):
            if is_stacked:
                return buffers[0]
            owned, modes = zip(*buffers, strict=True)
            if len({*modes}) == len({each.dtype for each in owned}) == 1:
                return Destination(owned, modes[0])
        # What is added to an owner's buffer afterwards stays unrounded until then.
        first = tensors if is_stacked else tensors[0]
        dtype = torch.promote_types(first.dtype, torch.float32) if any(buffers) else first.dtype
        shape = first.shape if is_stacked else (len(tensors), *first.shape)
        staged = torch.empty(shape, dtype=dtype, device=first.device)
        self._staged.update(enumerate((staged,) if is_stacked else staged.unbind(), start))
        return Destination(staged, accumulate=False)


# Autograd locks `.grad` while it adds to it. Nothing but this lock does so for an owner's buffers.
BUFFER_LOCK = threading.RLock()
_last_streams = WeakIdKeyDictionary()  # by a layer's first weight


def follow_last_writer(first_weight: Tensor) -> torch.cuda.Stream | None:
    """Call this under `BUFFER_LOCK`, before writing a layer's buffers. Returns the stream."""
    if (stream := stream_of(first_weight)) is not None and not is_capturing(first_weight.device):
        if (last := _last_streams.get(first_weight, stream)) != stream:
            stream.wait_stream(last)
        _last_streams[first_weight] = stream
    return stream


def stream_of(tensor: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
