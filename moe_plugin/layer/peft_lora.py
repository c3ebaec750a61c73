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
from moe_plugin.notices import say_once

# Whether a module that is called with these keywords takes factors for its parameter of this name.
TakesFactors = Callable[[nn.Module, str, Mapping[str, Any]], bool]


@functools.cache
def patch_peft(takes_factors: TakesFactors) -> None:
    """Patch peft now, or when the program imports it.

    For any other module, and any adapter that we do not compute, peft's own `forward` still runs.
    """
    register_post_import_hook(functools.partial(_patch, takes_factors), "peft.tuners.lora.layer")


def _patch(takes_factors: TakesFactors, layer: ModuleType) -> None:
    if (wrapper_class := getattr(layer, "ParamWrapper", None)) is None:
        return  # This release has no `target_parameters`.
    pefts_forward = wrapper_class.forward

    @functools.wraps(pefts_forward)
    def forward(wrapper: Any, x: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        name = wrapper.parameter_name
        is_ours = takes_factors(wrapper.get_base_layer(), name, kwargs)
        if is_ours and "adapter_names" not in kwargs and (adapters := _adapters_to_add(wrapper)):
            if obstacle := _obstacle(wrapper, adapters, wrapper_class):
                _report_merging(obstacle)
            else:
                kwargs["lora"] = {**kwargs.get("lora", {}), name: _factors(wrapper, adapters)}
                return wrapper.base_layer(x, *args, **kwargs)
        return pefts_forward(wrapper, x, *args, **kwargs)

    wrapper_class.forward = forward


def _adapters_to_add(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _obstacle(wrapper: Any, adapters: list[str], wrapper_class: Any) -> str:
    """Why the kernels cannot compute these adapters, if they cannot."""
    if not hasattr(wrapper_class, "get_delta_factors"):  # Their layout has changed over time.
        return "this release of peft is too old; upgrade it to 0.21 or later"
    kind = type(wrapper)
    if (
        kind.get_delta_factors is not wrapper_class.get_delta_factors
        or kind.get_delta_weight is not wrapper_class.get_delta_weight
        or any(name in wrapper.lora_variant for name in adapters)
    ):
        return "the kernels compute only plain LoRA"
    rank = sum(wrapper.lora_A[name].weight.shape[0] for name in adapters) // wrapper.num_experts
    if rank > MAX_RANK:
        return f"the active ranks add up to {rank}, and the kernels take at most {MAX_RANK}"
    return ""


@torch.compiler.disable
def _report_merging(reason: str) -> None:
    say_once(f"peft merges LoRA into the experts' weights at every call, which is slow: {reason}.")


def _factors(wrapper: Any, adapters: list[str]) -> Factors:
    """The adapters as one, whose rank is the sum of theirs.

    `get_delta_factors` would not do: it reads the weight, which may be costly or quantised, and
    rounds the factors to its dtype.
    """
    experts, scales = wrapper.num_experts, wrapper.scaling
    # A is [E * rank, in] and B is [out, rank * E], even if the weight is stored transposed.
    a = [wrapper.lora_A[n].weight.unflatten(0, (experts, -1)) * scales[n] for n in adapters]
    b = [wrapper.lora_B[n].weight.unflatten(1, (-1, experts)).permute(2, 0, 1) for n in adapters]
    return Factors(a[0], b[0]) if len(adapters) == 1 else Factors(torch.cat(a, 1), torch.cat(b, 2))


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
