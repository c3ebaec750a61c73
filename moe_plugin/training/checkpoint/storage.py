"""Megatron's checkpoint reader and writer, with their failures reported by their causes."""

import contextlib
import queue
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from torch.distributed.checkpoint import CheckpointException

from moe_plugin.errors import RunError
from moe_plugin.files import system_error, writing
from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.training import ranks
from moe_plugin.training.checkpoint.folders import way_back


def write(state: dict[str, Any], folder: Path, metadata: dict[str, Any]) -> None:
    """Ranks fail at different points of this, so no collective may follow an error."""
    _keep_write_results_here()
    try:
        dist_checkpointing.save(state, str(folder), content_metadata=dict(metadata))
    # 0.17 to 0.19 turn the error of a writing thread into a failed assertion.
    except (CheckpointException, OSError, RuntimeError, AssertionError) as error:
        cause = _first_failure(error)
        if ranks.lost_contact(cause):
            raise RuntimeError(str(cause)) from error
        with writing(folder):
            raise system_error(cause) or OSError(_summary(cause)) from error


def read_common(folder: Path) -> dict[str, Any]:
    with reading(folder):
        return dist_checkpointing.load_common_state_dict(str(folder))


def read(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    with reading(folder):
        return dist_checkpointing.load(state, str(folder))


def _keep_write_results_here() -> None:
    """Before 0.20, a new process keeps this queue, though a synchronous save fills it from here.

    A SIGTERM to every process of the job would kill that one, and with it the last save.
    """
    if not megatron_at_least("0.20"):
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._results_queue = queue.SimpleQueue()


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, CheckpointException) as error:
        cause = _first_failure(error)
        if ranks.lost_contact(cause) or isinstance(cause, torch.OutOfMemoryError):
            raise
        raise RunError(
            f"Megatron cannot load {folder} ({_summary(cause)}). It is damaged, or was saved for "
            f"another model or by a later megatron-core. {way_back(folder)}"
        ) from error


def _first_failure(error: BaseException) -> BaseException:
    if isinstance(error, CheckpointException) and error.failures:
        return next(iter(error.failures.values()))[0]
    return error


def _summary(error: BaseException) -> str:
    if isinstance(error, CheckpointException):  # only the first rank is told more
        return "the first rank reports why"
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]
