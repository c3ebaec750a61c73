"""Puts the fused experts into Megatron-Core models. Importing this package patches nothing."""

from typing import Any

from moe_plugin.megatron.spec import default_hybrid_spec, gpt_spec, with_fused_experts

__all__ = ["gpt_spec", "with_fused_experts"]


def __getattr__(name: str) -> Any:
    """`hybrid_spec` is made when it is first named, because making it turns the plugin on."""
    if name != "hybrid_spec":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = spec = default_hybrid_spec()  # Megatron's `--spec` reads the module's dict.
    return spec
