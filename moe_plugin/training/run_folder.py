"""Keeps a start from harming what is in its run folder: another job's work, or the user's."""

import contextlib
import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import filelock

from moe_plugin.errors import SettingError
from moe_plugin.files import replace_file, writing
from moe_plugin.training import ranks
from moe_plugin.training.config import Config, was_written_by_a_run
from moe_plugin.training.config.sections import TrainingSection
from moe_plugin.training.metrics.reporter import last_step


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The first rank holds a lock, which the system releases however that process ends."""
    lock = folder / "lock"
    with contextlib.ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(_locked(lock)))
        if not all(ranks.on_each(lock.exists)):
            raise SettingError(
                f"training.output_dir={folder} is not the same folder on every node; put it on a "
                "file system that they share."
            )
        yield


def write_config(folder: Path, config: Config) -> Path:
    """Write config.yaml, or config.resolved.yaml if the user has a file of that name there."""
    path = folder / "config.yaml"
    if os.path.lexists(path) and not was_written_by_a_run(path):
        path = folder / "config.resolved.yaml"
    with writing(path):
        replace_file(path, config.to_yaml().encode())
    return path


def check_fresh_start(folder: Path, training: TrainingSection) -> None:
    """No checkpoint was found. Refuse to start at step 0 if there are signs of one."""
    if stray := next(folder.glob("iter_*"), None):
        raise SettingError(
            f"training.output_dir={folder} holds {stray.name}, but a run keeps its checkpoints in "
            "a subfolder, `checkpoints`; name the run's own folder to resume it, or name a new "
            f"folder and start from {stray} with training.load or training.init_from."
        )
    link, reached = folder / "checkpoints", last_step(folder)
    # A start that ended at the step of its first save may have been killed before that was whole.
    has_saved = reached > (training.save_interval or math.inf) or reached >= training.steps > 0
    if link.is_symlink() and has_saved:
        raise SettingError(
            f"{folder} has reached step {reached}, but {link} leads to {link.readlink()}, which "
            "has no checkpoint; mount its disk, or remove metrics.jsonl to start afresh."
        )


@contextlib.contextmanager
def _locked(lock: Path) -> Iterator[None]:
    setting = f"training.output_dir={lock.parent}"
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        # A soft lock would outlive a killed job, and block its restart on another node.
        acquired = filelock.FileLock(lock, blocking=False, fallback_to_soft=False).acquire()
    except filelock.Timeout as error:
        holder = lock.read_text(errors="replace").strip() or "another job"
        raise SettingError(
            f"{setting} is in use by {holder}; stop that job, or name another folder."
        ) from error
    except OSError as error:
        raise SettingError(
            f"{setting} is unusable ({error.strerror}); name a writable folder on a file system "
            "with locks, which keep two jobs from deleting each other's checkpoints."
        ) from error
    with acquired:
        with writing(lock):
            lock.write_text(f"process {os.getpid()} on {socket.gethostname()}\n")
        yield
