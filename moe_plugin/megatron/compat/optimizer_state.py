"""Patches and workarounds for saving and loading the state of Megatron's optimizers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from megatron.core.optimizer.grad_scaler import MegatronGradScaler
from torch import Tensor

from moe_plugin.megatron.compat.registry import Scope, wrap
from moe_plugin.megatron.versions import megatron_at_least

_BEFORE_21 = not megatron_at_least("0.21")


def member_optimizers(optimizer: MegatronOptimizer) -> list[MegatronOptimizer]:
    """One optimizer, and a second for the experts if they are reduced over other ranks."""
    return getattr(optimizer, "chained_optimizers", [optimizer])


def loss_scalers(optimizer: MegatronOptimizer) -> list[MegatronGradScaler]:
    return [m.grad_scaler for m in member_optimizers(optimizer) if getattr(m, "grad_scaler", None)]


def _saves_shifted() -> bool:
    """Save the second of three buckets, which each hold one value and one element of padding."""
    values = torch.arange(3, device="cpu")
    weight, gathered = values[1:2], [{"dtype": {"param": values}}]
    bucket = SimpleNamespace(numel_unpadded=1, grad_data=values[:2])
    buffer = SimpleNamespace(buckets=[bucket] * 3, param_index_map={weight: (2, 3, 1)})
    optimizer = SimpleNamespace(buffers=[buffer], gbuf_ranges=gathered)
    optimizer.get_parameter_state_dp_zero = lambda **_: gathered
    model = {"weight": ShardedTensor.from_rank_offsets("weight", weight)}
    state = DistributedOptimizer.sharded_param_state_fully_reshardable(optimizer, model, False, {})
    return not torch.equal(state[0]["param"].data, weight)


_SHIFTS = _BEFORE_21 and _saves_shifted()


@wrap(Scope.ANY_JOB, DistributedOptimizer, "sharded_param_state_fully_reshardable", _SHIFTS)
def _skip_padding(save: Callable, optimizer: DistributedOptimizer, *args: Any, **kw: Any) -> Any:
    """The state is gathered without the buckets' padding, but sliced at offsets that include it."""
    padded = {buffer: buffer.param_index_map for buffer in optimizer.buffers}
    for buffer, places in padded.items():
        paddings = (each.grad_data.numel() - each.numel_unpadded for each in buffer.buckets)
        shifts = [0, *itertools.accumulate(paddings)]
        buffer.param_index_map = {
            parameter: (start - shifts[bucket], end - shifts[bucket], bucket)
            for parameter, (start, end, bucket) in places.items()
        }
    try:
        return save(optimizer, *args, **kw)
    finally:
        for buffer, places in padded.items():
            buffer.param_index_map = places


def uses_torch_adam(member: MegatronOptimizer) -> bool:
    return isinstance(member.optimizer, torch.optim.Adam)


_SET_STATES = "_set_main_param_and_optimizer_states"


@wrap(Scope.CRASHES, DistributedOptimizer, _SET_STATES, _BEFORE_21, when=uses_torch_adam)
def _keep_step(load: Callable, optimizer: DistributedOptimizer, param: Tensor, state: dict) -> None:
    """Loading looks for the step count of PyTorch's Adam among the moments, which lack it."""
    step = optimizer._get_main_param_and_optimizer_states(param)["step"]
    load(optimizer, param, state | {"step": step})


@contextlib.contextmanager
def loadable_torch_adam(optimizer: MegatronOptimizer) -> Iterator[None]:
    """Load within this, because Megatron mishandles the step count of PyTorch's Adam.

    It asserts that a count exists before there is any state. Then it leaves all parameters sharing
    one count, which each of them increments, so a resumed run would take the wrong bias correction.
    """
    adams = [m.optimizer for m in member_optimizers(optimizer) if uses_torch_adam(m)]
    for adam in adams:
        for parameter in (each for group in adam.param_groups for each in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": torch.zeros(())} | moments
    with torch.no_grad():
        yield
    for state in (each for adam in adams for each in adam.state.values()):
        state["step"] = state["step"].clone()


@contextlib.contextmanager
def idle_torch_adam_counted(optimizer: MegatronOptimizer) -> Iterator[None]:
    """Take state dicts within this: a distributed optimizer with no parameters needs a step count.

    The experts' optimizer has none on a pipeline stage with only dense layers.
    """
    members = [m for m in member_optimizers(optimizer) if isinstance(m, DistributedOptimizer)]
    states = [member.optimizer.state for member in members if uses_torch_adam(member)]
    idle = [state for state in states if not state]
    for state in idle:
        state["idle"] = next(entry for other in states for entry in other.values())
    yield
    for state in idle:
        state.clear()
