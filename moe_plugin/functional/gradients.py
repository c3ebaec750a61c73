"""Takes the wgrads' results to autograd, or to the buffers that the weights' owner names."""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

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


class GradientPolicy:
    """How the owner of the weights takes their gradients. This one leaves them all to autograd."""

    def obstacle_to_tracing(self, weights: Weights) -> str:
        """Why the call cannot be a custom op, which only returns gradients. Empty if it can."""
        return ""

    def graph_inputs(self, weights: Weights) -> Sequence[Tensor]:
        """The tensors that stand for the weights in autograd's graph."""
        return weights.flat()

    def backward(
        self, run: Backward, weights: Weights, nodes: Sequence[Node | None]
    ) -> tuple[Dgrads, list[Tensor | None]]:
        """Return the dgrads and what autograd gets for each graph input, given their nodes."""
        demands = map(Demand.of, weights.flat(), nodes)
        gradients = Gradients(weights, [demand is not Demand.NOTHING for demand in demands])
        return run(gradients.destinations), gradients.finish()


class Gradients:
    """One pass's parameter gradients. An engine fills `destinations`, and `finish` follows."""

    def __init__(
        self,
        weights: Weights,
        wanted: Sequence[bool],
        buffers: Sequence[Destination | None] | None = None,
    ) -> None:
        """Both lists follow `weights.flat()`. A gradient with no buffer gets a new tensor."""
        buffers, start = buffers or [None] * len(wanted), 0
        self._sinks: list[_Sink] = []
        for tensors in (*weights.fc1.parameters(), *weights.fc2.parameters()):
            end = start + len(whole_tensors(tensors))
            self._sinks.append(_Sink(tensors, wanted[start:end], buffers[start:end]))
            start = end
        w1, b1, w2, b2 = (sink.destination for sink in self._sinks)
        self.destinations = Destinations(
            ProjectionDestinations(w1, b1), ProjectionDestinations(w2, b2)
        )

    def finish(self) -> list[Tensor | None]:
        """Return the gradients that had no buffer. Call it on the wgrads' stream."""
        return [gradient for sink in self._sinks for gradient in sink.finish()]


class _Sink:
    """For all experts' weights or biases: the owner's buffers if one GEMM can fill them all."""

    destination: Destination | None = None
    _staged: tuple[Tensor, ...] = ()

    def __init__(
        self,
        tensors: ExpertTensors | None,
        wanted: Sequence[bool],
        buffers: Sequence[Destination | None],
    ) -> None:
        self._wanted, self._buffers = wanted, buffers
        if not any(wanted):
            return
        parameters, is_stacked = whole_tensors(tensors), isinstance(tensors, Tensor)
        if is_stacked and buffers[0]:
            self.destination = buffers[0]
            return
        owned = [whole_tensors(buffer.tensors)[0] for buffer in buffers if buffer]
        modes = {buffer.accumulate for buffer in buffers if buffer}
        if len(owned) == len(parameters) and len(modes) == len({t.dtype for t in owned}) == 1:
            self.destination = Destination(tuple(owned), modes.pop())
            return
        # What is added to an owner's buffer afterwards stays unrounded until then.
        first = parameters[0]
        dtype = torch.promote_types(first.dtype, torch.float32) if owned else first.dtype
        shape = first.shape if is_stacked else (len(parameters), *first.shape)
        staged = torch.empty(shape, dtype=dtype, device=first.device)
        self._staged = (staged,) if is_stacked else staged.unbind()
        self.destination = Destination(staged, accumulate=False)

    def finish(self) -> list[Tensor | None]:
        if not self._staged:
            return [None] * len(self._wanted)
        gradients: list[Tensor | None] = []
        for staged, wanted, buffer in zip(self._staged, self._wanted, self._buffers, strict=True):
            if buffer:
                buffer.receive(staged)
            gradients.append(staged if wanted and not buffer else None)
        return gradients


# Autograd locks `.grad` while it adds to it. Nothing but this lock does so for an owner's buffers.
BUFFER_LOCK = threading.RLock()
_last_streams = WeakIdKeyDictionary()  # by a layer's first weight


@contextlib.contextmanager
def writing_buffers(weights: Weights) -> Iterator[torch.cuda.Stream | None]:
    """Keep out other threads, and follow the last writer's stream. Yields the current stream."""
    first = weights.first
    with BUFFER_LOCK:
        stream = stream_of(first)
        if stream is not None and not is_capturing(first.device):
            if (last := _last_streams.get(first, stream)) != stream:
                stream.wait_stream(last)
            _last_streams[first] = stream
        yield stream


def stream_of(tensor: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
