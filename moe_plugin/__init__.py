"""Fused kernels for the experts of mixture-of-experts models.

Call `enable` to use them in a Megatron or transformers job. In your own model, use the module
`GroupedMLP` or the function `routed_experts`, and `make_graphed` for CUDA graphs.
`moe_plugin.megatron` and `moe_plugin.transformers` give finer control over those two libraries.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_plugin.layer.graphs import make_graphed
    from moe_plugin.layer.grouped_mlp import GroupedMLP
    from moe_plugin.layer.routed_experts import routed_experts
    from moe_plugin.switch import enable

__all__ = ["GroupedMLP", "enable", "make_graphed", "routed_experts"]
__version__ = "0.2.0"
_HOMES = {
    "GroupedMLP": "layer.grouped_mlp",
    "enable": "switch",
    "make_graphed": "layer.graphs",
    "megatron": "megatron",
    "routed_experts": "layer.routed_experts",
}


def __getattr__(name: str) -> Any:
    # Importing Megatron takes seconds, and the command must set OpenMP up before torch loads it.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    globals()[name] = found = getattr(home, name, home)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
