"""Lets peft put adapters on packed weights, and stops it from adding anything to them.

peft reads an adapter's sizes and dtype from the parameter, so it is shown one with the shape and
dtype of the expanded weight. The adapters are then those of the dequantised model.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook, wrap_function_wrapper

from moe_plugin.backends.gpu.limits import MAX_RANK
from moe_plugin.transformers.packed import expanded_shape, packing_of, refuse, weight_names

_MERGING = "have adapters merged into them"


@functools.cache
def guard_packed_weights() -> None:
    """Patch peft now, or when the program imports it."""
    register_post_import_hook(_patch, "peft.tuners.lora.layer")


def _patch(layer: ModuleType) -> None:
    if hasattr(layer, "ParamWrapper"):
        wrap_function_wrapper(layer, "ParamWrapper.get_param", _get_param)
        wrap_function_wrapper(layer, "ParamWrapper._activate_lora", _activate_lora)
        wrap_function_wrapper(layer, "ParamWrapper.merge", _merge)
        wrap_function_wrapper("peft.tuners.tuners_utils", "BaseTuner._check_merge_allowed", _check)


def _is_packed(wrapper: Any) -> bool:
    experts = wrapper.get_base_layer()
    return packing_of(experts) is not None and wrapper.parameter_name in weight_names(experts)


def _get_param(get_param: Callable, wrapper: Any, args: tuple, kwargs: dict) -> Any:
    parameter = get_param(*args, **kwargs)
    if not _is_packed(wrapper):
        return parameter
    experts = wrapper.get_base_layer()
    element = torch.zeros((), dtype=experts.packing.dtype, device=parameter.device)
    return element.expand(expanded_shape(experts, wrapper.parameter_name))


def _activate_lora(activate: Callable, wrapper: Any, args: tuple, kwargs: dict) -> Any:
    """peft comes here to merge for one call, if our kernels do not take its adapters."""
    if _is_packed(wrapper) and any(name in wrapper.lora_A for name in wrapper.active_adapters):
        refuse(
            "take adapters that peft merges for each call. It does so if their ranks add up to "
            f"more than {MAX_RANK}, if it is older than 0.21, or if another library has replaced "
            "the experts' forward",
            remedy="Avoid that, or",
        )
    return activate(*args, **kwargs)


def _merge(merge: Callable, wrapper: Any, args: tuple, kwargs: dict) -> Any:
    if _is_packed(wrapper):
        refuse(_MERGING)
    return merge(*args, **kwargs)


def _check(check: Callable, tuner: Any, args: tuple, kwargs: dict) -> Any:
    """Before a whole model's merge begins, so that the error leaves every adapter where it was."""
    if any(hasattr(each, "parameter_name") and _is_packed(each) for each in tuner.modules()):
        refuse(_MERGING)
    return check(*args, **kwargs)
