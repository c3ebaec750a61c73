"""Decides which of transformers' modules get LoRA's factors from peft, as the keyword `lora`."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

from moe_plugin.transformers.coverage import NAME

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def takes_factors(module: Any, name: str, _: Mapping[str, Any]) -> bool:
    return (
        name in _WEIGHTS
        and _calls_the_registry(module)
        and module.config._experts_implementation == NAME
    )


def _calls_the_registry(module: Any) -> bool:
    """Only the registry's own `forward` is known to pass a keyword on.

    A subclass, expert parallelism or a kernel from the Hub may have replaced it. The hook of a
    `device_map` passes keywords on too, to the method that it keeps as `_old_forward`.
    """
    forward = module._old_forward if hasattr(module, "_old_forward") else module.forward
    is_method = isinstance(forward, MethodType)
    return is_method and forward.__code__.co_qualname.startswith("use_experts_implementation.")
