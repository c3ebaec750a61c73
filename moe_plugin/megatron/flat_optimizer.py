"""Guards against optimizer state that would load scrambled, with no error from Megatron.

The distributed optimizer's default format is a flat buffer in the order of the parameters, and
its keys do not say whose order. `per_expert` has `TEGroupedMLP`'s. `SequentialMLP` and `stacked`
each have another, often with the same total size. This module guards what the fused experts load,
and `compat/expert_order.py` keeps other experts from loading what they save.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from moe_plugin.errors import SettingError
from moe_plugin.megatron.support import job_flags

_FLAT_FORMATS = ("dp_reshardable", "dp_zero_gather_scatter")
# Our mark in a checkpoint's `_extra_state`. Megatron's own experts ignore any empty tensor there.
_MARK_SHAPE = (0, 1)


class FlatOptimizerGuard:
    def __init__(self, stacked: bool, same_buffers: bool) -> None:
        """`same_buffers` says that the replaced experts' parameters lie as `per_expert`'s do."""
        self._stacked, self._same_buffers = stacked, same_buffers
        self._format: str | None = None
        self._is_trained = True
        flags = job_flags()
        if (
            flags
            and flags.use_distributed_optimizer
            and not flags.dist_ckpt_optim_fully_reshardable
        ):
            self._check_saving("dp_reshardable")

    @property
    def reorders(self) -> bool:
        """Whether the job's buffers would be laid out differently without the plugin."""
        return self._is_trained and (self._stacked or not self._same_buffers)

    def mark(self) -> torch.Tensor | None:
        """What to save as `_extra_state`."""
        return None if self._stacked else torch.empty(_MARK_SHAPE, dtype=torch.uint8, device="cpu")

    def note_format(self, metadata: dict[str, Any], parameters: Iterable[torch.Tensor]) -> None:
        """Call for each sharded state dict: Megatron asks for one before every save and load."""
        # Experts that were frozen before DDP wrapped them, as under LoRA, are in no buffer.
        self._is_trained = any(p.requires_grad or hasattr(p, "main_grad") for p in parameters)
        optimizer_format = metadata.get("distrib_optim_sharding_type") if self._is_trained else None
        self._format = optimizer_format if optimizer_format in _FLAT_FORMATS else None
        if self._format and job_flags() is None:  # otherwise, start-up has checked the saves
            self._check_saving(self._format)

    def check_loading(self, extra_states: Iterable[Any]) -> None:
        flags = job_flags()
        if self._format is None or (flags and (flags.no_load_optim or flags.finetune)):
            return
        marked = all(getattr(state, "shape", None) == _MARK_SHAPE for state in extra_states)
        if self._stacked or not (marked or self._same_buffers):
            raise SettingError(
                f"The checkpoint's optimizer state is in the {self._format} format, which follows "
                "another order of parameters and would load scrambled. Save it once more from the "
                "old job with --dist-ckpt-optim-fully-reshardable, or go on from the weights alone "
                "with --no-load-optim."
            )

    def _check_saving(self, optimizer_format: str) -> None:
        problem = f"Optimizer state in the {optimizer_format} format follows the parameters' order"
        if self._stacked:
            raise SettingError(
                f"{problem}, which no other experts share with layout='stacked'. Pass "
                "--dist-ckpt-optim-fully-reshardable, or use layout='per_expert'."
            )
        if not self._same_buffers:
            warnings.warn(
                f"{problem}, which differs from that of this job's own experts, so only a job with "
                "the fused experts can load it. Pass --dist-ckpt-optim-fully-reshardable to be "
                "able to resume without them.",
                stacklevel=1,
            )
