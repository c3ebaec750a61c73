"""Where each parameter's gradient goes: first a destination, then word to whoever waits for it."""

import enum
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moe_plugin.backends.interface import Destination, ExpertTensors, Weights, whole_tensors


class Route(enum.Enum):
    NOWHERE = enum.auto()
    AUTOGRAD = enum.auto()
    MAIN_GRAD = enum.auto()
    ANNOUNCED = enum.auto()  # the same, and autograd is given zeros: see `_announce`
    CALLER = enum.auto()  # through autograd, as what `torch.autograd.grad` returns

    @classmethod
    def of(cls, parameter: Tensor) -> "Route":
        if not parameter.requires_grad:
            return cls.NOWHERE
        if is_under_megatron_fsdp(parameter):
            return cls.ANNOUNCED
        return cls.AUTOGRAD if getattr(parameter, "main_grad", None) is None else cls.MAIN_GRAD

    @classmethod
    def in_this_pass(cls, parameter: Tensor, node: Any) -> "Route":
        """During backward, given the parameter's node in the graph.

        `needs_input_grad` is fixed at forward, so it cannot tell that `torch.autograd.grad` or
        `backward(inputs=...)` must leave `main_grad` alone. Autograd's engine can.
        """
        try:
            wanted = node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # how it answers for a leaf that `torch.autograd.grad` is to return
            return cls.CALLER
        return cls.of(parameter) if wanted else cls.NOWHERE

    def for_replay(self, parameter: Tensor) -> "Route":
        """In a graph of Megatron's around one layer, whose replays fire the parameters' hooks.

        It is captured by `torch.autograd.grad`, and keeps only parameters that get a gradient.
        """
        wanted = self is not Route.NOWHERE and is_under_megatron_ddp(parameter)
        return Route.ANNOUNCED if wanted else self


TO_MAIN_GRAD = (Route.MAIN_GRAD, Route.ANNOUNCED)


class Gradients:
    """One pass's parameter gradients. An engine fills `destinations`, and `finish` follows."""

    def __init__(self, weights: Weights, routes: list[Route]) -> None:
        """The routes are in the order of `weights.flat()`."""
        remaining = iter(routes)
        self.sinks = [Sink(tensors, remaining) for projection in weights for tensors in projection]
        w1, b1, w2, b2 = (sink.destination for sink in self.sinks)
        self.destinations = (w1, b1), (w2, b2)

    def finish(self) -> list[Tensor | None]:
        """What autograd gets for each parameter. Call it on the wgrads' stream."""
        return [grad for sink in self.sinks for grad in sink.finish()]


class Sink:
    """For all experts' weights or biases: their `main_grad` if it can be, else a new buffer."""

    destination: Destination | None = None
    buffers: tuple[Tensor, ...] = ()

    def __init__(self, tensors: ExpertTensors | None, remaining: Iterator[Route]) -> None:
        self._parameters = parameters = whole_tensors(tensors)
        self._routes = routes = [*itertools.islice(remaining, len(parameters))]
        if routes.count(Route.NOWHERE) == len(parameters):
            return
        main_grads, modes = [], set()
        for parameter, route in zip(parameters, routes, strict=True):
            if route in TO_MAIN_GRAD:
                main_grads.append(_main_grad(parameter))
                modes.add((main_grads[-1].dtype, _overwrites(parameter)))
        first, stacked = parameters[0], isinstance(tensors, Tensor)
        if len(main_grads) == len(parameters) and len(modes) == 1:
            targets = main_grads[0] if stacked else tuple(main_grads)
            self.destination = Destination(targets, not _overwrites(first))
            return
        # What is added to a `main_grad` afterwards stays unrounded until then.
        dtype = torch.promote_types(first.dtype, torch.float32) if main_grads else first.dtype
        shape = first.shape if stacked else (len(parameters), *first.shape)
        buffer = torch.empty(shape, dtype=dtype, device=first.device)
        self.buffers = (buffer,) if stacked else buffer.unbind()
        self.destination = Destination(buffer, accumulate=False)

    def finish(self) -> Iterator[Tensor | None]:
        pairs = zip(self._parameters, self._routes, strict=True)
        for (parameter, route), buffer in itertools.zip_longest(pairs, self.buffers):
            if route in TO_MAIN_GRAD and buffer is not None:
                main_grad = _main_grad(parameter)
                (main_grad.copy_ if _overwrites(parameter) else main_grad.add_)(buffer)
            if route is Route.ANNOUNCED:
                yield _announce(parameter)
                continue
            if route is Route.MAIN_GRAD and is_under_megatron_ddp(parameter):
                _report_to_megatron_ddp(parameter)
            yield buffer if route in (Route.AUTOGRAD, Route.CALLER) else None


def place_of_gradient(parameter: Tensor) -> tuple[Any, ...]:
    """All that decides it, for whoever has baked it in."""
    main_grad = getattr(parameter, "main_grad", None)
    address = None if main_grad is None else main_grad.data_ptr()
    return parameter.requires_grad, address, _overwrites(parameter)


def _main_grad(parameter: Any) -> Tensor:
    if is_under_megatron_fsdp(parameter):  # which lends a bucket for one backward pass
        parameter.main_grad = parameter.get_main_grad()
    grad = parameter.main_grad
    if (
        grad.shape != parameter.shape
        or grad.device != parameter.device
        or grad.dtype not in (torch.float32, parameter.dtype)
    ):
        raise ValueError(
            f"main_grad is {grad.dtype} {tuple(grad.shape)} on {grad.device}; make it "
            f"torch.float32 or {parameter.dtype}, with its parameter's shape "
            f"{tuple(parameter.shape)}, on {parameter.device}."
        )
    return grad


def _overwrites(parameter: Any) -> bool:
    if not is_under_megatron_fsdp(parameter):
        return getattr(parameter, "overwrite_main_grad", False)
    # A lent bucket holds nothing until the layer's first call. Before 0.20, `overwrite_main_grad`
    # is set even where the bucket holds the earlier micro-batches.
    is_lent = parameter._gbuf.is_data_distributed
    return is_lent and not getattr(parameter, "grad_added_to_main_grad", False)


# Megatron's DDP has a hook that runs once autograd has delivered a parameter's gradient. It asserts
# that `.grad` exists, adds it to `main_grad` unless `grad_added_to_main_grad` is set, and drops it.

_hooks_before_ddp = WeakIdKeyDictionary()


def is_under_megatron_ddp(parameter: Tensor) -> bool:
    """Or under its FSDP, which follows the same protocol."""
    return hasattr(parameter, "grad_added_to_main_grad") or is_under_megatron_fsdp(parameter)


def _report_to_megatron_ddp(parameter: Tensor) -> None:
    if (hook := _hooks_before_ddp.get(parameter)) is None:
        hook = _hooks_before_ddp[parameter] = _HookBeforeDdp(parameter)
        parameter.register_hook(hook)
    hook.wgrad_stream = stream_of(parameter)


class _HookBeforeDdp:
    wgrad_stream: torch.cuda.Stream | None = None

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)

    def __call__(self, grad: Tensor | None) -> None:
        parameter: Any = self._parameter()
        # Hooks run on the stream on which DDP was built. Autograd orders that stream after ours
        # only when a tensor passes between them, so the reduction could overtake the wgrad.
        stream = self.wgrad_stream
        if stream is not None and stream != (now := torch.cuda.current_stream(parameter.device)):
            now.wait_stream(stream)
        # The layer hands autograd nothing. A real gradient comes from another use of the
        # parameter, such as a regulariser, and DDP must still add that one.
        parameter.grad_added_to_main_grad = grad is None
        if grad is None and parameter.grad is None:
            parameter.grad = _zeros((), parameter.dtype, parameter.device).expand(parameter.shape)


# Megatron-FSDP's hook, and a replayed graph, act only on a gradient that autograd really carries.

_announced = WeakIdKeyDictionary()


def is_under_megatron_fsdp(parameter: Tensor) -> bool:
    return hasattr(parameter, "get_main_grad")


def _announce(parameter: Any) -> Tensor:
    """Say that the gradient is in `main_grad`, and return zeros for autograd to carry."""
    if parameter not in _announced:
        parameter.register_hook(functools.partial(_add_other_uses, weakref.ref(parameter)))
        _announced[parameter] = True
    parameter.grad_added_to_main_grad = True
    return _zeros_like(parameter)


def _add_other_uses(reference: "weakref.ref[Any]", grad: Tensor | None) -> Tensor | None:
    """Megatron would drop what a regulariser, say, has added to the zeros."""
    parameter: Any = reference()
    zeros = _zeros_like(parameter)
    announced = getattr(parameter, "grad_added_to_main_grad", False)
    if grad is None or not announced or grad.data_ptr() == zeros.data_ptr():
        return None
    _main_grad(parameter).add_(grad)
    return zeros


def _zeros_like(parameter: Tensor) -> Tensor:
    """A new alias each time, which autograd adopts without a copy."""
    return _zeros(parameter.shape, parameter.dtype, parameter.device).detach()


def stream_of(tensor: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


@functools.cache
def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)
