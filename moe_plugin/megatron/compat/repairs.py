"""These names have moved."""

from moe_plugin.megatron.compat import Scope, apply_patches
from moe_plugin.megatron.compat.optimizer_state import (  # noqa: F401
    idle_torch_adam_counted,
    loadable_torch_adam,
    member_optimizers,
)


def repair_torch_norm(*_: object) -> None:
    apply_patches(Scope.CRASHES)


repair_stock_experts = repair_torch_norm
