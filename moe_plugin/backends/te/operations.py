"""Builds TE's three operations around parameters that it borrows.

TE gets a `Parameter` of its own for each expert, over the same memory. Those never reach an
optimizer, a checkpoint or the caller's autograd graph.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from moe_plugin.backends.activation import QUICK_GELU_SLOPE, Activation
from moe_plugin.backends.gpu.slots import ALIGNMENT
from moe_plugin.backends.interface import ExpertTensors, Projection
from moe_plugin.backends.te.gate import operation_for


def is_addressable(tensor: Tensor) -> bool:
    """Whether TE's kernels can use the tensor where it lies."""
    return tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0


class Linear:
    """One `ops.GroupedLinear`."""

    def __init__(self, ops: Any, projection: Projection, trained: bool, **options: Any) -> None:
        self.trained = trained
        self.weights = _borrowed(projection.weight, trained)
        self.biases = _borrowed(projection.bias, trained)
        self.operation = ops.GroupedLinear(
            len(self.weights),
            *reversed(self.weights[0].shape),
            bias=bool(self.biases),
            device="meta",
            dtype=self.weights[0].dtype,
            accumulate_into_main_grad=True,
            # Older releases lack these arguments, so each is passed only if it is needed.
            **{name: value for name, value in options.items() if value},
        )
        for kind, parameters in (("weight", self.weights), ("bias", self.biases)):
            for expert, parameter in enumerate(parameters):
                self.operation.register_parameter(f"{kind}{expert}", parameter)
        # TE wants a `main_grad` already in forward, before anyone knows where the gradient goes.
        self._nowhere = [self.weights[0].new_empty(0)] * len(self.weights)
        self.add_wgrads_to(None)

    def follow(self, projection: Projection) -> None:
        """To wherever the parameters lie now."""
        for borrowed, tensors in zip(
            (self.weights, self.biases), projection.parameters(), strict=True
        ):
            for parameter, tensor in zip(borrowed, _each_usable(tensors), strict=True):
                parameter.data = tensor

    def add_wgrads_to(self, tensors: list[Tensor] | None) -> None:
        for weight, tensor in zip(self.weights, tensors or self._nowhere, strict=True):
            weight.main_grad = tensor  # type: ignore[attr-defined]


class Build(NamedTuple):
    """All that decides how the operations are built, besides the parameters."""

    activation: Activation
    interleave: int | None
    delay_wgrad: bool
    split_alignment: int | None  # which TE fuses by, from 2.21


class Operations:
    def __init__(
        self, ops: Any, build: Build, projections: Sequence[Projection], trained: Sequence[bool]
    ) -> None:
        shared = {
            "delay_wgrad_compute": build.delay_wgrad,
            "split_alignment": build.split_alignment,
        }
        fc1 = Linear(ops, projections[0], trained[0], **shared)
        scale_bias = projections[1].bias is not None
        fc2 = Linear(ops, projections[1], trained[1], **shared, scale_bias=scale_bias)
        self.linears = (fc1, fc2)
        self._fuser = ops.Sequential(fc1.operation, _scaled(ops, build), fc2.operation)
        self._places = _places_of(projections)

    def follow(self, projections: Sequence[Projection]) -> None:
        """DDP moves the parameters once, and FSDP even between forward and backward."""
        if (places := _places_of(projections)) != self._places:
            self._places = places
            for linear, projection in zip(self.linears, projections, strict=True):
                linear.follow(projection)

    def are_fused_under(self, ops: Any, recipe: Any) -> bool:
        """By TE's own rules, which depend on its release, the GPU, cuDNN and the environment."""
        operations = list(self._fuser)
        for kind in ("forward_backward", "forward"):
            for fuse in getattr(ops.fuser.OperationFuser, f"{kind}_fusion_functions", ()):
                operations = fuse(operations, recipe=recipe)
        return len(operations) == 1

    def __call__(self, x: Tensor, counts: Tensor, probs: Tensor) -> Tensor:
        bias_scale = (probs,) if self.linears[1].biases else ()
        # Not a call of the module: global hooks, such as a FLOP counter's, break its inner graph.
        return self._fuser.forward(x, counts, probs, counts, *bias_scale)


# By a layer's first weight, so that they go when it goes.
_built = WeakIdKeyDictionary()


def operations_for(
    ops: Any, build: Build, projections: Sequence[Projection], trained: Sequence[bool]
) -> Operations:
    tensors = projections[0].flat() + projections[1].flat()
    if not all(map(is_addressable, tensors)):  # TE gets copies, which the next step would outdate
        return Operations(ops, build, projections, trained)
    key = (len(tensors), tensors[0].dtype, build, trained, torch.is_inference_mode_enabled())
    known, operations = _built.get(tensors[0], (None, None))
    if known != key:
        operations = Operations(ops, build, projections, trained)
        _built[tensors[0]] = key, operations
    operations.follow(projections)
    return operations


def take_back(first_weight: Tensor) -> None:
    """Drop a layer's operations, which would keep its old memory allocated after it has moved."""
    _built.pop(first_weight, None)


def _places_of(projections: Sequence[Projection]) -> list[int]:
    return [tensor.data_ptr() for projection in projections for tensor in projection.flat()]


def _borrowed(tensors: ExpertTensors | None, trained: bool) -> list[nn.Parameter]:
    return [nn.Parameter(tensor, requires_grad=trained) for tensor in _each_usable(tensors)]


def _each_usable(tensors: ExpertTensors | None) -> Iterable[Tensor]:
    def usable(tensor: Tensor) -> Tensor:
        if is_addressable(tensor):
            return tensor.data
        return tensor.data.clone(memory_format=torch.contiguous_format)

    return usable(tensors).unbind() if isinstance(tensors, Tensor) else map(usable, tensors or ())


def _scaled(ops: Any, build: Build) -> nn.Module:
    activation, name = build.activation, operation_for(build.activation)
    assert name is not None, "the gate refuses the others"
    options: dict[str, Any] = {"glu_interleave_size": build.interleave} if build.interleave else {}
    if name == "ScaledClampedQGeGLU":
        options["limit"] = activation.clamp or math.inf
        options["alpha"] = QUICK_GELU_SLOPE if activation.function == "quick_gelu" else 1.0
        if activation.linear_offset != 1:  # at which it is fixed before 2.17
            options["glu_linear_offset"] = activation.linear_offset
    if name == "ScaledSiTUGLU":
        options |= {"beta1": activation.gate_softcap, "beta2": activation.up_softcap}
    return getattr(ops, name)(**options)
