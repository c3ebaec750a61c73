"""The parameters of one projection, in either layout."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_plugin.backends.interface import ExpertTensors, Factors, Projection

LAYOUTS = ("stacked", "per_expert")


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

        def parameter(shape: tuple[int, ...]) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=dtype, device=device))

        for weight_name, suffix in zip(self._weight_names, suffixes, strict=True):
            self.register_parameter(weight_name, parameter(weight_shape))
            self.register_parameter(f"bias{suffix}", parameter(weight_shape[:-1]) if bias else None)

    def forward(self, x: None = None, lora: Mapping[str, Factors] | None = None) -> Projection:
        """It takes no input, but peft's wrapper must be given one. `lora` is by weight name."""
        if not lora:
            return self.projection()
        weight, bias = self.projection().parameters()
        return Projection(weight, bias, lora["weight"] if self.stacked else self._stack(lora))

    def projection(self) -> Projection:
        biases = self._bias_names
        return Projection(
            self._gather(self._weight_names), self._gather(biases) if biases else None
        )

    def _gather(self, names: list[str]) -> ExpertTensors:
        # `getattr` is slow on a module. Only it finds a weight that is parametrized.
        held: dict[str, Any] = self._parameters
        tensors = [held[name] if name in held else getattr(self, name) for name in names]
        return tensors[0] if self.stacked else tuple(tensors)

    def _stack(self, lora: Mapping[str, Factors]) -> Factors:
        """Zeros fill in for an expert that has a lower rank, or no adapter."""
        rank, some = max(each.rank for each in lora.values()), next(iter(lora.values()))
        absent = Factors(some.a.detach()[:, :0], some.b.detach()[:, :, :0])
        experts = [lora.get(name, absent) for name in self._weight_names]
        return Factors(
            torch.cat([F.pad(each.a, (0, 0, 0, rank - each.rank)) for each in experts]),
            torch.cat([F.pad(each.b, (0, rank - each.rank)) for each in experts]),
        )

    def first_weight(self) -> Tensor:
        return getattr(self, self._weight_names[0])

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise each expert as `nn.Linear` does, with the same values in either layout."""
        bound = 1 / math.sqrt(self.in_features)
        for tensors in self.projection().parameters():
            for tensor in () if tensors is None else tensors:
                tensor.uniform_(-bound, bound)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Takes the other layout's keys too, if they are all there."""
        for kind in ("weight", "bias"):
            whole, each = prefix + kind, [f"{prefix}{kind}{e}" for e in range(self.num_experts)]
            if self.stacked and whole not in state and all(key in state for key in each):
                state[whole] = torch.stack([state.pop(key) for key in each])
            elif not self.stacked and len(state.get(whole, ())) == len(each):
                state.update(zip(each, state.pop(whole), strict=True))
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={bool(self._bias_names)}"
        )


def unwrapped(linear: Any) -> GroupedLinear:
    """Beneath any of Megatron-Bridge's wrappers, or of peft's."""
    if isinstance(linear, GroupedLinear):
        return linear
    return linear.to_wrap if hasattr(linear, "to_wrap") else linear.get_base_layer()
