"""Patches for Megatron's bugs. Importing this package registers them all, and applies none."""

from types import ModuleType

from megatron.core.transformer import TransformerConfig

from moe_plugin.megatron.compat import (  # noqa: F401
    aux_losses,
    expert_order,
    fsdp_gradients,
    gradients,
    local_layers,
    optimizer_state,
    replay,
    wrappers,
)
from moe_plugin.megatron.compat.registry import APPLIED, Scope, apply_patches


def patch_megatron() -> None:
    """Apply the patches that any job needs. Call it on every rank; a second call does nothing."""
    apply_patches(Scope.ANY_JOB, Scope.REDUCTIONS)


def guard_reductions(_megatron: ModuleType) -> None:
    """The import hook by which a bare `GroupedMLP` with `delay_wgrad` gets the patch it needs."""
    apply_patches(Scope.REDUCTIONS)


def check_job(config: TransformerConfig) -> None:
    """Call for each MoE layer that is built. It patches, and reports the bugs that it leaves."""
    patch_megatron()
    if not any(patch.scope is Scope.TRAINER for patch in APPLIED):
        aux_losses.report_factors(config)
