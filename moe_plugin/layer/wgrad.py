"""Weight and bias gradients, and where each one goes."""

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import GroupedTensor, Rows, buffers_of
from moe_plugin.backends.interface import Destination, Groups, Kernels
from moe_plugin.layer.grouped_linear import ParameterGroup, ProjectionParameters


class Route(enum.Enum):
    """Where one parameter's gradient goes."""

    NOWHERE = enum.auto()
    AUTOGRAD = enum.auto()
    MAIN_GRAD = enum.auto()

    @classmethod
    def of(cls, parameter: Tensor) -> "Route":
        if not parameter.requires_grad:
            return cls.NOWHERE
        return cls.AUTOGRAD if getattr(parameter, "main_grad", None) is None else cls.MAIN_GRAD


class ProjectionWgrad(NamedTuple):
    """The operands of one projection's wgrad, and the parameters that it is for."""

    parameters: ProjectionParameters
    grad_output: Rows
    inputs: Rows
    bias_scale: Tensor | None


class PendingWgrad(Protocol):
    """What the queue needs of a `Wgrad`, or of the `te` backend's counterpart."""

    def parameters(self) -> tuple[Tensor, ...]: ...
    def operands(self) -> Sequence[Rows]: ...
    def current_stream(self) -> torch.cuda.Stream | None: ...
    def run(self, routes: list[Route]) -> list[Tensor | None]: ...


def stream_of(rows: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(rows.device) if rows.is_cuda else None


@dataclass
class Wgrad:
    """One micro-batch's two wgrads, ready to run now or later."""

    kernels: Kernels
    groups: Groups
    fc1: ProjectionWgrad
    fc2: ProjectionWgrad

    def parameters(self) -> tuple[Tensor, ...]:
        return self.fc1.parameters.flat() + self.fc2.parameters.flat()

    def operands(self) -> list[Rows]:
        """Every tensor that the GEMMs read."""
        fields = (*self.fc1, *self.fc2, *vars(self.groups).values())
        return [field for field in fields if isinstance(field, Tensor | GroupedTensor)]

    def current_stream(self) -> torch.cuda.Stream | None:
        return stream_of(buffers_of(self.fc1.inputs)[0])

    def run(self, routes: list[Route]) -> list[Tensor | None]:
        """Run both GEMMs. Routes and returned gradients are in the order of `parameters()`."""
        remaining = iter(routes)
        grads = []
        for parameters, grad_output, inputs, bias_scale in (self.fc1, self.fc2):
            weight, bias = Sink(parameters.weight, remaining), Sink(parameters.bias, remaining)
            if weight.destination or bias.destination:
                self.kernels.wgrad(
                    self.groups,
                    grad_output,
                    inputs,
                    bias_scale,
                    weight.destination,
                    bias.destination,
                )
            grads += weight.finish() + bias.finish()
        return grads


class Sink:
    """Receives one group's gradient: straight in `main_grad` if it can, else in a new buffer."""

    destination: Destination | None = None
    _buffers: tuple[Tensor, ...] = ()

    def __init__(self, group: ParameterGroup, remaining: Iterator[Route]) -> None:
        """It takes a route from `remaining` for each of its parameters."""
        self._parameters = parameters = group.parameters
        self._routes = routes = [*itertools.islice(remaining, len(parameters))]
        if routes.count(Route.NOWHERE) == len(parameters):
            return
        main_grads, modes = [], set()
        for parameter, route in zip(parameters, routes, strict=True):
            if route is Route.MAIN_GRAD:
                main_grads.append(_main_grad(parameter))
                modes.add((main_grads[-1].dtype, overwrites(parameter)))
        first = parameters[0]
        if len(main_grads) == len(parameters) and len(modes) == 1:
            self.destination = Destination(group.arrange(main_grads), not overwrites(first))
            return
        # What is added to a `main_grad` afterwards stays unrounded until then.
        dtype = torch.promote_types(first.dtype, torch.float32) if main_grads else first.dtype
        shape = first.shape if group.stacked else (len(parameters), *first.shape)
        buffer = torch.empty(shape, dtype=dtype, device=first.device)
        self._buffers = (buffer,) if group.stacked else buffer.unbind()
        self.destination = Destination(buffer, accumulate=False)

    def finish(self) -> list[Tensor | None]:
        """What autograd gets for each parameter."""
        if not self._buffers:
            return [None] * len(self._parameters)
        grads: list[Tensor | None] = []
        for parameter, route, buffer in zip(
            self._parameters, self._routes, self._buffers, strict=True
        ):
            if route is Route.MAIN_GRAD:
                main_grad = _main_grad(parameter)
                write = main_grad.copy_ if overwrites(parameter) else main_grad.add_
                write(buffer)
            grads.append(buffer if route is Route.AUTOGRAD else None)
        return grads


def _main_grad(parameter: Any) -> Tensor:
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


def overwrites(parameter: Tensor) -> bool:
    return getattr(parameter, "overwrite_main_grad", False)
