"""Builds TE's three operations around parameters that it borrows.

TE gets a `Parameter` of its own for each expert, over the same memory. Those never reach an
optimizer, a checkpoint or the caller's autograd graph.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from moe_plugin.backends.gpu.slots import ALIGNMENT
from moe_plugin.backends.interface import QUICK_GELU_SLOPE, Activation, ExpertTensors, Projection
from moe_plugin.backends.te.gate import operation_for


def is_addressable(tensor: Tensor) -> bool:
    """Whether TE's kernels can use the tensor where it lies."""
    return tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0


class Linear:
    """One `ops.GroupedLinear`."""

    def __init__(
        self, ops: Any, projection: Projection, trained: bool, delay: bool, scale_bias: bool
    ) -> None:
        self.trained = trained
        self.weights = _borrowed(projection.weight, trained)
        self.biases = _borrowed(projection.bias, trained)
        # Older releases lack these arguments, so each is passed only if it is needed.
        asked = {"delay_wgrad_compute": delay, "scale_bias": scale_bias and bool(self.biases)}
        self.operation = ops.GroupedLinear(
            len(self.weights),
            *reversed(self.weights[0].shape),
            bias=bool(self.biases),
            device="meta",
            dtype=self.weights[0].dtype,
            accumulate_into_main_grad=True,
            **{name: True for name, wanted in asked.items() if wanted},
        )
        for kind, parameters in (("weight", self.weights), ("bias", self.biases)):
            for expert, parameter in enumerate(parameters):
                self.operation.register_parameter(f"{kind}{expert}", parameter)
        # TE wants a `main_grad` already in forward, before anyone knows where the gradient goes.
        self._nowhere = [self.weights[0].new_empty(0)] * len(self.weights)
        self.add_wgrads_to(None)

    def add_wgrads_to(self, tensors: list[Tensor] | None) -> None:
        for weight, tensor in zip(self.weights, tensors or self._nowhere, strict=True):
            weight.main_grad = tensor  # type: ignore[attr-defined]


class Operations:
    def __init__(
        self,
        ops: Any,
        activation: Activation,
        projections: tuple[Projection, Projection],
        trained: tuple[bool, bool],
        delay: bool,
    ) -> None:
        fc1 = Linear(ops, projections[0], trained[0], delay, scale_bias=False)
        fc2 = Linear(ops, projections[1], trained[1], delay, scale_bias=True)
        self.linears = (fc1, fc2)
        self._fuser = ops.Sequential(fc1.operation, _scaled(ops, activation), fc2.operation)

    def __call__(self, x: Tensor, counts: Tensor, probs: Tensor) -> Tensor:
        bias_scale = (probs,) if self.linears[1].biases else ()
        # Not a call of the module: global hooks, such as a FLOP counter's, break its inner graph.
        return self._fuser.forward(x, counts, probs, counts, *bias_scale)


# By a layer's first weight, so that they go when it goes.
_built = WeakIdKeyDictionary()


def operations_for(
    ops: Any,
    activation: Activation,
    projections: tuple[Projection, Projection],
    trained: tuple[bool, bool],
    delay: bool,
) -> Operations:
    """Built at the first call, and again whenever a parameter has moved, as DDP moves them."""
    tensors = projections[0].flat() + projections[1].flat()
    if not all(map(is_addressable, tensors)):  # TE gets copies, which the next step would outdate
        return Operations(ops, activation, projections, trained, delay)
    places = [(tensor.data_ptr(), tensor.dtype) for tensor in tensors]
    key = (places, activation, trained, delay, torch.is_inference_mode_enabled())
    known, operations = _built.get(tensors[0], (None, None))
    if known != key:
        operations = Operations(ops, activation, projections, trained, delay)
        _built[tensors[0]] = key, operations
    return operations


def take_back(first_weight: Tensor) -> None:
    """Drop a layer's operations, which would keep its old memory allocated after it has moved."""
    _built.pop(first_weight, None)


def _borrowed(tensors: ExpertTensors | None, trained: bool) -> list[nn.Parameter]:
    def usable(tensor: Tensor) -> Tensor:
        if is_addressable(tensor):
            return tensor.data
        return tensor.data.clone(memory_format=torch.contiguous_format)

    each = usable(tensors).unbind() if isinstance(tensors, Tensor) else map(usable, tensors or ())
    return [nn.Parameter(tensor, requires_grad=trained) for tensor in each]


def _scaled(ops: Any, activation: Activation) -> nn.Module:
    name = operation_for(activation)
    assert name is not None, "the gate refuses the others"
    if name != "ScaledClampedQGeGLU":
        return getattr(ops, name)()
    offset = activation.linear_offset  # fixed at 1 before 2.17
    return ops.ScaledClampedQGeGLU(
        limit=activation.clamp or math.inf,
        alpha=QUICK_GELU_SLOPE if activation.function == "quick_gelu" else 1.0,
        **({} if offset == 1 else {"glu_linear_offset": offset}),
    )
