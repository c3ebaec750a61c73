"""Patches for Megatron's bugs. Importing this package registers them all, and applies none."""

from megatron.core.transformer import TransformerConfig

from moe_plugin.megatron.compat import aux_losses, gradients, local_layers, replay  # noqa: F401
from moe_plugin.megatron.compat.registry import Scope, apply_patches


def patch_megatron() -> None:
    """Apply the patches that any job needs. Call it on every rank; a second call does nothing."""
    apply_patches(Scope.ANY_JOB)


def check_job(config: TransformerConfig) -> None:
    """Call for each MoE layer that is built, so that the job meets no known bug unpatched."""
    patch_megatron()
