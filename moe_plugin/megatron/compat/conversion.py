"""Lets a checkpoint pass between runs with and without Transformer Engine or Apex."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject
from megatron.core.optimizer import MegatronOptimizer

from moe_plugin.megatron.compat.optimizer_state import member_optimizers, uses_torch_adam


def forgo_extra_state(sharded_state: dict[str, Any]) -> None:
    """Leave each `_extra_state` as it is: only TE saves one for norms and attention.

    They hold delayed FP8 scaling's state at most, and this trainer refuses that recipe.
    """
    for key, entry in sharded_state.items():
        if isinstance(entry, ShardedObject) and "_extra_state" in key:
            sharded_state[key] = LocalNonpersistentObject(entry.data)


def convert_step_counts(saved: dict[Any, Any], optimizer: MegatronOptimizer) -> None:
    """Put Adam's step count where this run's Adam looks for it.

    PyTorch's counts for each parameter, and the fused ones for each group. Megatron converts
    neither way, and a fused Adam that finds no count silently starts its bias correction again.
    """
    per_parameter = any(map(uses_torch_adam, member_optimizers(optimizer)))
    counts = []
    for adam in adam_states(saved):
        counts += [group.pop("step") for group in adam["param_groups"] if "step" in group]
        if "common_step" in adam.get("state", {}):
            counts.append(adam["state"].pop("common_step"))
    # The members step together. Only the first rank's counts are saved, and it may have no experts.
    count = max(int(count) for count in counts)
    for adam in adam_states(saved):
        groups, moments = adam["param_groups"], adam.get("state")  # none if they are distributed
        if per_parameter and moments is not None:
            moments["common_step"] = torch.tensor(float(count))
        else:
            for group in groups:
                group["step"] = count


def adam_states(saved: dict[Any, Any]) -> Iterator[dict[str, Any]]:
    """Each Adam's own state dict, however this kind of optimizer nests them."""
    if "param_groups" in saved:
        yield saved
    for value in saved.values():
        if isinstance(value, dict):
            yield from adam_states(value)
