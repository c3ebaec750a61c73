"""Patches or refuses the settings under which Megatron-FSDP silently gives a wrong gradient."""

import contextlib
from collections.abc import Callable
from typing import Any

from megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp import MegatronFSDP

from moe_plugin.errors import SettingError
from moe_plugin.megatron.compat.registry import Scope, wrap
from moe_plugin.megatron.versions import megatron_at_least

# 0.20 fixes these bugs with this method. A checkout may call itself 0.20 and predate it.
_HAS_FIX = hasattr(MegatronFSDP, "_reduces_grad_every_backward")
_BEFORE_20 = not (_HAS_FIX or megatron_at_least("0.21"))


def _gradient_buffers(fsdp: MegatronFSDP, with_experts: bool) -> list[Any]:
    return [
        fsdp.grad_reduce_pipeline.get_fsdp_buffer(bucket)
        for bucket, group in enumerate(fsdp.param_and_grad_buffer.parameter_groups)
        if group.main_grad_buffer and (with_experts or not group.is_expert_param)
    ]


@wrap(Scope.ANY_JOB, MegatronFSDP, "__init__", _BEFORE_20)
def _shard_over_one_rank(init: Callable, fsdp: MegatronFSDP, *args: Any, **kwargs: Any) -> None:
    """Over a group of one rank, each micro-batch rescales the gradients accumulated so far.

    0.16 also adds them to themselves. A buffer that is marked as sharded takes each micro-batch's
    gradient in a temporary bucket instead, as it does over several ranks.
    """
    init(fsdp, *args, **kwargs)
    for buffer in _gradient_buffers(fsdp, with_experts=True):
        if buffer.data_parallel_group.size() == 1:
            buffer.is_data_distributed = "grads" in fsdp.data_parallel_sharding_strategy
            # Over one rank, NCCL may turn the reduction into a copy that leaves out the factor.
            fsdp.ddp_config.gradient_reduce_div_fusion = False


def _reduces_at_the_end(fsdp: MegatronFSDP) -> bool:
    return not fsdp.ddp_config.overlap_grad_reduce


@wrap(Scope.ANY_JOB, MegatronFSDP, "no_sync", _BEFORE_20, when=_reduces_at_the_end)
def _reduce_once(*_: object) -> contextlib.nullcontext:
    """After `no_sync()`, backward reduces the gradients although the end of the step will too."""
    return contextlib.nullcontext()


@wrap(Scope.ANY_JOB, MegatronFSDP, "__init__", not megatron_at_least("0.22"))
def _check_strategy(init: Callable, fsdp: MegatronFSDP, *args: Any, **kwargs: Any) -> None:
    """Gradients that are not sharded can be overwritten, added twice, or left out of the norm."""
    init(fsdp, *args, **kwargs)
    if problem := _problem(fsdp):
        raise SettingError(
            f"With data_parallel_sharding_strategy={fsdp.data_parallel_sharding_strategy!r}, "
            f"Megatron-FSDP {problem}, or shard with 'optim_grads_params' over several ranks."
        )


def _problem(fsdp: MegatronFSDP) -> str | None:
    if all(each.is_data_distributed for each in _gradient_buffers(fsdp, with_experts=False)):
        return None
    config, strategy = getattr(fsdp.module, "config", None), fsdp.data_parallel_sharding_strategy
    if strategy == "no_shard" and getattr(config, "expert_model_parallel_size", 1) > 1:
        return "leaves the other ranks' experts out of the gradient norm; use DDP"
    if getattr(config, "gradient_accumulation_fusion", False):
        return (
            "keeps only the last micro-batch's gradient of some layers; set "
            "gradient_accumulation_fusion=False"
        )
    if fsdp.ddp_config.overlap_grad_reduce and not megatron_at_least("0.17"):
        return "adds gradients twice in megatron-core 0.16; set overlap_grad_reduce=False"
    return None
