"""The parameters of one projection, in either layout."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_plugin.backends.interface import ExpertTensors, Projection

LAYOUTS = ("stacked", "per_expert")


class ParameterGroup(NamedTuple):
    """All experts' weights, or all their biases: one stacked parameter, or one for each."""

    parameters: tuple[Tensor, ...]
    stacked: bool

    def arrange(self, tensors: list[Tensor] | tuple[Tensor, ...]) -> ExpertTensors:
        """Tensors that stand one for one with the parameters, as a backend takes them."""
        return tensors[0] if self.stacked else tuple(tensors)

    def as_operand(self, dtype: torch.dtype) -> ExpertTensors:
        """The parameters themselves or, under autocast, a copy in the dtype of the rows."""
        first = self.parameters[0]
        if first.dtype == dtype:
            return first if self.stacked else self.parameters
        return (first if self.stacked else torch.stack(self.parameters)).to(dtype)


_NO_BIAS = ParameterGroup((), stacked=False)


class ProjectionParameters(NamedTuple):
    weight: ParameterGroup
    bias: ParameterGroup  # empty if there is none

    def flat(self) -> tuple[Tensor, ...]:
        return self.weight.parameters + self.bias.parameters

    def as_operands(self, dtype: torch.dtype) -> Projection:
        weight, bias = self
        return Projection(
            weight.as_operand(dtype), bias.as_operand(dtype) if bias.parameters else None
        )


class GroupedLinear(nn.Module):
    """Holds `weight` and `bias`, or `weight0`, `bias0`, `weight1`, ... as `TEGroupedMLP` does.

    The arithmetic is fused elsewhere, so `forward` only hands the parameters over. It is still
    called at every step: Megatron waits for its parameter gathers in forward pre-hooks.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool,
        layout: str,
        dtype: torch.dtype | None,
        device: torch.device | str | int | None,
    ) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.in_features = in_features
        self.out_features = out_features
        self.stacked = layout == "stacked"

        suffixes = [""] if self.stacked else [str(expert) for expert in range(num_experts)]
        self._weight_names = [f"weight{suffix}" for suffix in suffixes]
        self._bias_names = [f"bias{suffix}" for suffix in suffixes] if bias else []
        weight_shape = ((num_experts,) if self.stacked else ()) + (out_features, in_features)
        self._weight_shape = weight_shape

        def parameter(shape: tuple[int, ...]) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=dtype, device=device))

        for weight_name, suffix in zip(self._weight_names, suffixes, strict=True):
            self.register_parameter(weight_name, parameter(weight_shape))
            self.register_parameter(f"bias{suffix}", parameter(weight_shape[:-1]) if bias else None)

    def forward(self) -> ProjectionParameters:
        return self.parameter_groups()

    def parameter_groups(self) -> ProjectionParameters:
        weights = self._group(self._weight_names, self._weight_shape)
        if not self._bias_names:
            return ProjectionParameters(weights, _NO_BIAS)
        return ProjectionParameters(weights, self._group(self._bias_names, self._weight_shape[:-1]))

    def _group(self, names: list[str], shape: tuple[int, ...]) -> ParameterGroup:
        tensors = []
        for name in names:
            tensor = getattr(self, name)  # so that parametrizations and `functional_call` count
            if tensor.shape != shape:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}.")
            tensors.append(tensor)
        return ParameterGroup(tuple(tensors), self.stacked)

    def first_weight(self) -> Tensor:
        return getattr(self, self._weight_names[0])

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise each expert as `nn.Linear` does, with the same values in either layout."""
        bound = 1 / math.sqrt(self.in_features)
        for group in self.parameter_groups():
            for tensor in group.arrange(group.parameters) if group.parameters else ():
                tensor.uniform_(-bound, bound)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={bool(self._bias_names)}"
        )
