"""These names have moved."""

from moe_plugin.megatron.compat.optimizer_state import loss_scalers  # noqa: F401
from moe_plugin.training.fixes import changes  # noqa: F401


def repair_chunked_losses(config: object) -> None:
    """The trainer's patches correct the losses now."""
