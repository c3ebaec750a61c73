"""Saves and loads Megatron distributed checkpoints. Every rank must call these functions."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.utils import unwrap_model

from moe_plugin.errors import RunError, SettingError
from moe_plugin.megatron.compat.conversion import (
    adam_states,
    convert_step_counts,
    forgo_extra_state,
)
from moe_plugin.megatron.compat.optimizer_state import (
    idle_torch_adam_counted,
    loadable_torch_adam,
    loss_scalers,
    member_optimizers,
)
from moe_plugin.megatron.sharding import GATE_FIRST
from moe_plugin.training import ranks
from moe_plugin.training.checkpoint import checksums, folders, kept, storage
from moe_plugin.training.checkpoint.compatibility import Record

FORMAT_VERSION = 1
# Optimizer state is saved in the model's shapes, so it does not depend on the parameters' order.
_METADATA = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "chained_optim_avoid_prefix": True,
    "singleton_local_shards": False,
}


class Progress(NamedTuple):
    step: int = 0
    samples: int = 0


class Header(NamedTuple):
    folder: Path
    progress: Progress
    optimizer: str | None  # The kind of optimizer, or None if it had no state yet.
    loss_scalers: list[dict[str, Any]]  # These are saved apart only if it had no state.
    parameter_group: dict[str, Any]  # The optimizer's first, which has the last learning rate.
    settings: Record


def save(
    root: Path,
    progress: Progress,
    model: list[DistributedDataParallel],
    optimizer: MegatronOptimizer,
    settings: Record,
    keep: int | None,
    previous: Path | None,
) -> Path:
    """`previous` is this run's last checkpoint, if it has one."""
    if not all(ranks.on_each(lambda: _is_finite(model))):
        raise RunError(
            f"Step {progress.step} left weights that are not finite. Nothing from it was saved; "
            "try a lower optimizer.lr."
        )
    # Adam has no state before its first update, and fp16 may skip many while its scale falls.
    has_state = any(member.optimizer.state for member in member_optimizers(optimizer))
    state = _sharded_state(model, optimizer if has_state else None, is_loading=False)
    state |= {
        "iteration": progress.step,
        "checkpoint_version": 3.0,  # Megatron-LM reads the layout of attention weights from this.
        "moe_plugin": {
            "format_version": FORMAT_VERSION,
            "samples": progress.samples,
            "optimizer": _describe(optimizer) if has_state else None,
            "loss_scalers": [] if has_state else [s.state_dict() for s in loss_scalers(optimizer)],
            "settings": settings,
        },
    }
    partial = ranks.on_first(lambda: folders.begin(root, progress.step))
    try:
        storage.write(state, partial, _METADATA)
        ranks.on_first(lambda: folders.note_lineage(partial, previous))
        ranks.on_first(lambda: kept.copy(root.parent, partial))
        checksums.seal(partial)
    except RunError:
        if ranks.is_first_rank():
            folders.clear_partial(root)
        raise
    return ranks.on_first(lambda: folders.commit(partial, progress.step, keep))


@contextlib.contextmanager
def held_by_all(name: str | Path | None) -> Iterator[None]:
    """Keep another run from pruning its checkpoint until the last rank has read it."""
    folder = Path(name).expanduser() if name else None
    with contextlib.ExitStack() as stack:
        if folder and ranks.on_first(lambda: folders.is_whole(folder)):
            ranks.on_each(lambda: stack.enter_context(folders.held(folder)))
        yield


def read_header(folder: Path) -> Header:
    """Check the files before anything in them is unpickled, and say what they hold."""
    if not folders.is_whole(folder):
        raise SettingError(
            f"{folder} is not a checkpoint; name a folder such as RUN/checkpoints/iter_0000100."
        )
    require_undamaged(folder)
    common = storage.read_common(folder)
    if (saved := common.get("moe_plugin")) is None:
        raise SettingError(
            f"{folder} was not written by this trainer; name it as training.init_from instead."
        )
    require_known_format(folder, saved)
    progress = Progress(common["iteration"], saved["samples"])
    # The earliest checkpoints lack these two.
    scalers, settings = saved.get("loss_scalers", []), saved.get("settings", {})
    groups = (g for adam in adam_states(common.get("optimizer", {})) for g in adam["param_groups"])
    return Header(folder, progress, saved["optimizer"], scalers, next(groups, {}), settings)


def require_undamaged(folder: Path, each: Callable = ranks.share_out) -> None:
    if damage := checksums.find_damage(folder, each):
        raise RunError(f"{folder} is damaged: {damage}. {folders.way_back(folder)}")


def require_known_format(folder: Path, saved: dict[str, Any]) -> None:
    if (version := saved["format_version"]) > FORMAT_VERSION:
        raise SettingError(f"{folder} has the newer format {version}; upgrade moe_plugin.")


def load(
    header: Header,
    model: list[DistributedDataParallel],
    optimizer: MegatronOptimizer,
    with_state: bool,
) -> None:
    """Load the weights and, if asked and if there is any, the optimizer's state."""
    folder = header.folder
    if with_state and header.optimizer:
        if header.optimizer != _describe(optimizer):
            raise SettingError(
                f"{folder} holds the state of {header.optimizer}, which Megatron cannot convert "
                f"for {_describe(optimizer)}. Restore those settings, or go on from the weights "
                f"alone in a new training.output_dir, with training.load={folder} and "
                "training.load_optimizer=false."
            )
        _load_with_optimizer(folder, model, optimizer)
        return
    _load_weights(folder, model, _sharded_state(model, None, is_loading=True))
    optimizer.reload_model_params()
    if with_state and header.progress.step and header.loss_scalers:
        for scaler in loss_scalers(optimizer):  # They all have the same scale.
            scaler.load_state_dict(header.loss_scalers[0])


def _is_finite(model: list[DistributedDataParallel]) -> bool:
    weights = [p.detach() for chunk in model for p in chunk.parameters() if p.numel()]
    extremes = [extreme.float() for weight in weights for extreme in torch.aminmax(weight)]
    return bool(torch.stack(extremes).isfinite().all())


def _load_with_optimizer(
    folder: Path, model: list[DistributedDataParallel], optimizer: MegatronOptimizer
) -> None:
    # Megatron would bring back the saved learning rate, betas and so on. The config decides those.
    configured = [
        {key: value for key, value in group.items() if key not in ("params", "step")}
        for group in optimizer.param_groups
    ]
    with loadable_torch_adam(optimizer):
        loaded = _load_weights(folder, model, _sharded_state(model, optimizer, is_loading=True))
        # 0.21 tells groups apart by their learning rates too, which are the same in all of ours.
        for adam in adam_states(loaded["optimizer"]):
            for group in adam["param_groups"]:
                group.update({key: configured[0][key] for key in ("max_lr", "min_lr")})
        convert_step_counts(loaded["optimizer"], optimizer)
        optimizer.load_state_dict(loaded["optimizer"])
    for group, settings in zip(optimizer.param_groups, configured, strict=True):
        group.update(settings)


def _load_weights(
    folder: Path, model: list[DistributedDataParallel], state: dict[str, Any]
) -> dict[str, Any]:
    chunks = _keyed_chunks(model)
    for key in chunks:
        forgo_extra_state(state[key])
    loaded = storage.read(state, folder)
    for key, chunk in chunks.items():
        chunk.load_state_dict(loaded[key])
    return loaded


def _keyed_chunks(model: list[DistributedDataParallel]) -> dict[str, Any]:
    chunks = unwrap_model(model)
    return {f"model{i if len(chunks) > 1 else ''}": chunk for i, chunk in enumerate(chunks)}


def _sharded_state(
    model: list[DistributedDataParallel], optimizer: MegatronOptimizer | None, is_loading: bool
) -> dict[str, Any]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = _METADATA | {"dp_cp_group": group, GATE_FIRST: True}
    state = {
        key: chunk.sharded_state_dict(metadata=metadata)
        for key, chunk in _keyed_chunks(model).items()
    }
    if optimizer is not None:
        with idle_torch_adam_counted(optimizer):
            state["optimizer"] = optimizer.sharded_state_dict(
                state, is_loading=is_loading, metadata=metadata
            )
    return state


def _describe(optimizer: MegatronOptimizer) -> str:
    """Names what decides the state's layout. Checkpoints hold this text, so it cannot change."""
    members = member_optimizers(optimizer)
    config = members[0].config
    return (
        f"{'a distributed' if config.use_distributed_optimizer else 'a replicated'} "
        f"{config.optimizer} optimizer in {'mixed' if config.bf16 or config.fp16 else 'full'} "
        f"precision {'with' if len(members) > 1 else 'without'} expert parallelism"
    )
