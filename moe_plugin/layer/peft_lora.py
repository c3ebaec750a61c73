"""Makes peft's `target_parameters` hand its LoRA factors to the experts instead of merging them.

peft wraps a module in one `ParamWrapper` for each adapted parameter, and each wrapper replaces its
parameter with W + B·A for the length of a call. For our experts, the patched wrapper leaves the
parameter alone, and adds its factors to the call's keyword argument `lora`, a dictionary by the
parameter's name. Nothing is stored between calls, so threads, recomputation and the compiler need
no care. The adapters stay in peft's modules, which save, load and merge them as usual.
"""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from wrapt import register_post_import_hook

from moe_plugin.backends.gpu.limits import MAX_RANK
from moe_plugin.backends.interface import Factors, Projection
from moe_plugin.layer.grouped_linear import GroupedLinear

# Whether a module that is called with these keywords takes factors for its parameter of this name.
TakesFactors = Callable[[nn.Module, str, Mapping[str, Any]], bool]


@functools.cache
def patch_peft(takes_factors: TakesFactors) -> None:
    """Patch peft now, or when the program imports it.

    For any other module, and any adapter that we do not compute, peft's own `forward` still runs.
    """
    register_post_import_hook(functools.partial(_patch, takes_factors), "peft.tuners.lora.layer")


def _patch(takes_factors: TakesFactors, layer: ModuleType) -> None:
    wrapper_class: Any = getattr(layer, "ParamWrapper", None)
    if not hasattr(wrapper_class, "get_delta_factors"):
        return  # Earlier releases lay the factors out in other ways.
    merge_and_call = wrapper_class.forward

    @functools.wraps(merge_and_call)
    def forward(wrapper: Any, x: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        name = wrapper.parameter_name
        if (
            takes_factors(wrapper.get_base_layer(), name, kwargs)
            and "adapter_names" not in kwargs
            and _has_usual_update(type(wrapper), wrapper_class)
            and (factors := _active_factors(wrapper)) is not None
        ):
            kwargs["lora"] = {**kwargs.get("lora", {}), name: factors}
            return wrapper.base_layer(x, *args, **kwargs)
        return merge_and_call(wrapper, x, *args, **kwargs)

    wrapper_class.forward = forward


def _has_usual_update(subclass: Any, wrapper_class: Any) -> bool:
    return (
        subclass.get_delta_factors is wrapper_class.get_delta_factors
        and subclass.get_delta_weight is wrapper_class.get_delta_weight
    )


def _active_factors(wrapper: Any) -> Factors | None:
    """The active adapters as one, whose rank is the sum of theirs. None leaves the call to peft.

    `get_delta_factors` would not do: it reads the weight, which may be costly or quantised, and
    rounds the factors to its dtype.
    """
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if wrapper.disable_adapters or wrapper.merged or not names:
        return None
    if any(name in wrapper.lora_variant for name in names):
        return None
    experts = wrapper.num_experts
    if sum(wrapper.lora_A[name].weight.shape[0] for name in names) > MAX_RANK * experts:
        return None
    # A is [E * rank, in] and B is [out, rank * E], even if the weight is stored transposed.
    a = [wrapper.lora_A[n].weight.unflatten(0, (experts, -1)) * wrapper.scaling[n] for n in names]
    b = [wrapper.lora_B[n].weight.unflatten(1, (-1, experts)).permute(2, 0, 1) for n in names]
    return Factors(a[0], b[0]) if len(names) == 1 else Factors(torch.cat(a, 1), torch.cat(b, 2))


def projection_with_factors(wrapper: nn.Module) -> Projection:
    """Call a `GroupedLinear` that peft has wrapped, and ask for factors in place of a merge."""
    _patch_for_grouped_linear()
    return wrapper(None, lora={})


@torch.compiler.assume_constant_result  # So it runs while tracing, and leaves nothing in the graph.
def _patch_for_grouped_linear() -> bool:
    patch_peft(_linear_takes_factors)
    return True


def _linear_takes_factors(module: nn.Module, name: str, keywords: Mapping[str, Any]) -> bool:
    return isinstance(module, GroupedLinear) and "lora" in keywords and name.startswith("weight")
