"""Takes the wgrads' results to autograd, or to the buffers that the weights' owner names."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from moe_plugin.backends.engine import Destinations, Dgrads
from moe_plugin.backends.gpu.capture import is_capturing
from moe_plugin.backends.interface import (
    Destination,
    ExpertTensors,
    ProjectionDestinations,
    Weights,
    whole_tensors,
)

# Runs one call's dgrads, and its wgrads too if it is given their destinations.
Backward = Callable[[Destinations | None], Dgrads]
Nodes = Sequence[Node | None]
Delivered = tuple[Dgrads, list[Tensor | None]]  # with what autograd gets for each graph input


class Demand(NamedTuple):
    """What the backward pass that is running wants for some tensors."""

    wanted: list[bool]
    is_returned: bool  # `torch.autograd.grad` is to return the gradients, and accumulate none.

    @staticmethod
    def at(nodes: Nodes) -> "Demand":
        """Ask autograd's engine about the tensors' nodes.

        `needs_input_grad` is fixed at forward, so it cannot tell that `torch.autograd.grad` or
        `backward(inputs=...)` must leave an owner's buffer alone.
        """
        wanted, is_returned, will_run = [], False, torch._C._will_engine_execute_node
        for node in nodes:
            try:
                wanted.append(node is not None and will_run(node))
            except RuntimeError:  # This is how it answers for a leaf whose gradient is returned.
                wanted.append(True)
                is_returned = True
        return Demand(wanted, is_returned)

    @staticmethod
    def of(weights: Sequence[Tensor], nodes: Nodes) -> "Demand":
        """As with any module, a weight that was frozen after forward gets nothing."""
        return Demand.at([nodes[i] if w.requires_grad else None for i, w in enumerate(weights)])


class Unchanged:
    """Tells later whether any of these tensors has been modified in place."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._versions = tensors, [each._version for each in tensors]

    def holds(self) -> bool:
        return [each._version for each in self._tensors] == self._versions


class GradientPolicy(Protocol):
    """How the owner of the weights takes their gradients."""

    def graph_inputs(self, weights: Weights) -> Sequence[Tensor]:
        """The tensors that stand for the weights in autograd's graph."""

    def backward(self, run: Backward, weights: Weights, nodes: Nodes) -> Delivered:
        """`nodes` are those of the graph inputs."""


class Gradients:
    """One pass's parameter gradients. An engine fills `destinations`, and `finish` follows."""

    def __init__(
        self,
        weights: Weights,
        wanted: Sequence[bool],
        buffers: Sequence[Destination | None],
        check: Callable[[Tensor, Tensor], None],
    ) -> None:
        """Both lists follow `weights.flat()`. A gradient with no buffer gets a new tensor.

        `check` refuses a buffer that does not fit a parameter. It sees one buffer of each kind.
        """
        self._wanted, self._buffers, self._check = wanted, buffers, check
        self._staged: dict[int, Tensor] = {}
        self._next = 0  # the index of the first parameter that has no destination yet
        (w1, b1, _), (w2, b2, _) = weights
        fc1 = ProjectionDestinations(self._destination(w1), self._destination(b1))
        fc2 = ProjectionDestinations(self._destination(w2), self._destination(b2))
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

    def _destination(self, tensors: ExpertTensors | None) -> Destination | None:
        """For all experts' weights or biases: the owner's buffers if one GEMM can fill them all."""
        if tensors is None:
            return None
        first, count = (tensors[0], len(tensors)) if isinstance(tensors, tuple) else (tensors, 1)
        start, is_stacked = self._next, first is tensors
        end = self._next = start + count
        if is_stacked and (buffer := self._buffers[start]):
            self._check(whole_tensors(buffer.tensors)[0], first)
            return buffer
        if not any(self._wanted[start:end]):
            return None
        buffers: Any = [each for each in self._buffers[start:end] if each]
        kinds = {(each.shape, each.dtype, each.device, adds): each for each, adds in buffers}
        for each in kinds.values():
            self._check(each, first)
        if len(buffers) == count and len(kinds) == 1:
            return Destination(tuple([each for each, _ in buffers]), buffers[0].accumulate)
        # What is added to an owner's buffer afterwards stays unrounded until then.
        dtype = torch.promote_types(first.dtype, torch.float32) if buffers else first.dtype
        shape = first.shape if is_stacked else (count, *first.shape)
        staged = torch.empty(*shape, dtype=dtype, device=first.device)
        # Unlike `unbind`, this makes no views, so each part can become a `.grad` as it is.
        parts = (staged,) if is_stacked else staged.flatten(0, 1).unsafe_split(first.shape[0])
        self._staged.update(enumerate(parts, start))
        return Destination(staged, accumulate=False)


# Autograd locks `.grad` while it adds to it. Nothing but this lock does so for an owner's buffers.
BUFFER_LOCK = threading.RLock()
# By the `id` of a layer's first weight: `swap_tensors` refuses a tensor that has a weak reference.
_last_streams: dict[int, torch.cuda.Stream] = {}


def follow_last_writer(first_weight: Tensor) -> torch.cuda.Stream | None:
    """Call this under `BUFFER_LOCK`, before writing a layer's buffers. Returns the stream."""
    if (stream := stream_of(first_weight)) is not None and not is_capturing(first_weight.device):
        if (last := _last_streams.get(id(first_weight), stream)) != stream:
            stream.wait_stream(last)
        _last_streams[id(first_weight)] = stream
    return stream


def stream_of(tensor: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.get_device()) if tensor.is_cuda else None
