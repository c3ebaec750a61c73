"""How a module of transformers' experts holds packed weights.

The module keeps its class, its flags and its weights' names. Each weight then holds the
checkpoint's codes, as `[E, out, ...]`, and has its scales in a parameter beside it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self, SupportsIndex

import torch
from torch import Tensor, nn

from moe_plugin.backends.storage import E2M1, Layout, Packed, Storage, StoredWeight
from moe_plugin.backends.torch.decoding import decoded_expert
from moe_plugin.errors import SettingError


class Packing(NamedTuple):
    """The attribute `packing` of experts whose weights are packed."""

    storage: Storage
    scales_suffix: str  # which makes a weight's name into that of its scales
    dtype: torch.dtype  # that the weights would have been loaded in


class PackedParameter(nn.Parameter):
    """Codes or scales, which a cast of the model leaves alone and nobody can unfreeze."""

    was_frozen: bool  # on purpose, as by peft, so that it should stay so when it is expanded

    def __new__(cls, data: Tensor, requires_grad: bool = False, was_frozen: bool = False) -> Self:
        parameter = Tensor._make_subclass(cls, data.detach(), requires_grad)
        parameter.was_frozen = was_frozen
        return parameter

    def __deepcopy__(self, memo: dict) -> Self:
        return type(self)(self.data.clone(), False, self.was_frozen)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """`nn.Parameter` would unpickle as itself."""
        return type(self), (self.data, False, self.was_frozen)

    def is_floating_point(self) -> bool:
        """`nn.Module` asks this before it converts a parameter to another dtype."""
        return False

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            refuse("be trained", "Train LoRA adapters on them, with peft's target_parameters, or")
        self.was_frozen = True

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self


def refuse(action: str, remedy: str = "First") -> NoReturn:
    raise SettingError(
        f"The experts' weights are packed, as the checkpoint stores them, so they cannot {action}. "
        f"{remedy} expand them, with model.dequantize() or with dequantize=True in the "
        "quantization_config of from_pretrained."
    )


def packing_of(module: nn.Module) -> Packing | None:
    packing = getattr(module, "packing", None)  # Anyone's module may have that attribute.
    return packing if isinstance(packing, Packing) else None


def packed_experts(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if packing_of(module)}


def check_state(experts: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Before `load_state_dict`, which would cast expanded weights and take them for codes."""
    if packing_of(experts) is None:  # They have been expanded since.
        return
    for name in weight_names(experts):
        given = state.get(prefix + name)
        if given is not None and given.dtype != getattr(experts, name).dtype:
            refuse(f"be loaded from {prefix}{name}, which is {given.dtype}")


def weight_names(experts: Any) -> tuple[str, str]:
    """fc1's and fc2's."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def weight_of(experts: Any, name: str) -> Tensor | Packed:
    weight: Tensor = getattr(experts, name)
    if (packing := packing_of(experts)) is None:
        return weight
    return Packed(weight, getattr(experts, name + packing.scales_suffix))


def matrices_shape(experts: Any, name: str) -> tuple[int, int, int]:
    """A weight's `[E, out, in]`, however it is stored. A rank may hold only a share of it."""
    num_experts, first, second, *others = getattr(experts, name).shape
    if (packing := packing_of(experts)) is None:
        out, in_ = (second, first) if experts.is_transposed else (first, second)
        return num_experts, out, in_
    row_bytes = second * others[0] if others else second
    return num_experts, first, 2 * row_bytes if packing.storage.codes == E2M1 else row_bytes


def expanded_shape(experts: Any, name: str) -> tuple[int, int, int]:
    """The shape that the weight has in a model that is not quantised."""
    num_experts, out, in_ = matrices_shape(experts, name)
    return (num_experts, in_, out) if experts.is_transposed else (num_experts, out, in_)


def layout_of(experts: Any, name: str, storage: Storage) -> Layout:
    """With the rows left in the module's order."""
    _, out, in_ = matrices_shape(experts, name)
    return storage.layout(out, in_, halves=2 if name == "gate_up_proj" else 1)


def expand(experts: Any, dtype: torch.dtype) -> None:
    """Replace the packed weights with ordinary ones."""
    if not isinstance(experts.down_proj, PackedParameter) or experts.down_proj.is_meta:
        raise SettingError(
            "Experts that are sharded or offloaded cannot be expanded in place. Load the model "
            "again, with dequantize=True in the quantization_config of from_pretrained."
        )
    for name in weight_names(experts):
        scales_name = name + experts.packing.scales_suffix
        data, scales = getattr(experts, name), getattr(experts, scales_name)
        layout = layout_of(experts, name, experts.packing.storage)
        stored = StoredWeight(data.flatten(2), scales, layout)
        weight = data.new_empty(expanded_shape(experts, name), dtype=dtype)
        for expert, matrix in enumerate(weight.mT if experts.is_transposed else weight):
            matrix.copy_(decoded_expert(stored, expert, dtype))
        setattr(experts, name, nn.Parameter(weight, requires_grad=not data.was_frozen))
        delattr(experts, scales_name)
    del experts.packing
