"""Tells the experts which wrapper they are under, and when it takes their gradients."""

from collections.abc import Callable
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp import MegatronFSDP
from torch import nn

from moe_plugin.layer.grouped_mlp import GroupedMLP
from moe_plugin.megatron.compat.registry import Scope, wrap
from moe_plugin.megatron.experts import FusedExperts
from moe_plugin.megatron.versions import megatron_at_least


@wrap(Scope.ANY_JOB, DistributedDataParallel, "__init__", needed=not megatron_at_least("0.22"))
def _introduce_ddp(init: Callable, ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
    """Its hook on each parameter would cost more host time than the rest of the experts' step."""
    init(ddp, *args, **kwargs)
    for module in ddp.modules():
        if isinstance(module, FusedExperts):
            module.report_to(ddp)


@wrap(Scope.REDUCTIONS, DistributedDataParallel, "finish_grad_sync")
@wrap(Scope.REDUCTIONS, MegatronFSDP, "finish_grad_sync")
def _end_the_experts_step(finish: Callable, wrapper: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A wgrad that still waits would miss the reduction, and cached FP8 weights go stale next."""
    for module in wrapper.modules():
        if isinstance(module, GroupedMLP):
            module._end_step("finish_grad_sync() was called")
    return finish(wrapper, *args, **kwargs)
