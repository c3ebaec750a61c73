"""Mends the distributed optimizer's `fully_reshardable` save, in megatron-core 0.16 to 0.19.

They gather the state without the padding that ends each bucket, then slice it at offsets that
include that padding. Every parameter after the first padded bucket is saved shifted, master weights
included, and loads with no error.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.optimizer import DistributedOptimizer


@functools.cache
def repair_reshardable_state() -> None:
    save = DistributedOptimizer.sharded_param_state_fully_reshardable
    # By the faulty code's own name for its shortfall, because any release may get the fix.
    if "missing_elems_num" not in save.__code__.co_varnames:
        return

    def save_with_padding(optimizer: DistributedOptimizer, *args: Any, **kwargs: Any) -> Any:
        optimizer.get_parameter_state_dp_zero = functools.partial(_padded_state, optimizer)
        try:
            return save(optimizer, *args, **kwargs)
        finally:  # other formats want it without
            del optimizer.get_parameter_state_dp_zero

    DistributedOptimizer.sharded_param_state_fully_reshardable = save_with_padding


def _padded_state(optimizer: DistributedOptimizer, *args: Any, **kwargs: Any) -> Any:
    state = type(optimizer).get_parameter_state_dp_zero(optimizer, *args, **kwargs)
    for index, buffer in enumerate(optimizer.buffers if state else ()):
        sizes = [bucket.numel_unpadded for bucket in buffer.buckets]
        paddings = [bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets]
        for tensors in state[index].values() if any(paddings[:-1]) else ():
            for key in ("param", "exp_avg", "exp_avg_sq"):
                pieces = zip(tensors[key].split(sizes), paddings, strict=True)
                tensors[key] = torch.cat([F.pad(piece, (0, padding)) for piece, padding in pieces])
    return state
