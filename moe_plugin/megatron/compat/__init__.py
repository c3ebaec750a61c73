"""Patches for Megatron's bugs. Importing this package applies none of them."""

from megatron.core.transformer import TransformerConfig

from moe_plugin.megatron.compat.reshardable_state import repair_reshardable_state


def patch_megatron() -> None:
    """Apply the patches that any job needs. Call it on every rank; a second call does nothing."""
    repair_reshardable_state()


def check_job(config: TransformerConfig) -> None:
    """Call for each MoE layer that is built, so that the job meets no known bug unpatched."""
    patch_megatron()
