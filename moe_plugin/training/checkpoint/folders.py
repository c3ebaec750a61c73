"""A run's `checkpoints` folder, laid out as Megatron-LM's is. Only the first rank changes it.

A folder gets its `iter_` name once it is whole and on the disk, and loses it before it is removed.
A checkpoint counts from when the tracker names it, and only then do older ones go.
"""

import contextlib
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from moe_plugin.errors import RunError, SettingError
from moe_plugin.files import rename, replace_file, writing

logger = logging.getLogger(__name__)

TRACKER = "latest_checkpointed_iteration.txt"
_PARTIAL = "partial"
_LINEAGE = "lineage.txt"  # Names the checkpoint that this one continued from.
_METADATA = "metadata.json"  # Megatron writes this file last. Readers of a checkpoint lock it.


def step_folder(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def is_whole(folder: Path) -> bool:
    return (folder / _METADATA).is_file()


def whole_steps(root: Path) -> list[int]:
    names = (re.fullmatch(r"iter_(\d{7,})", path.name) for path in root.glob("iter_*"))
    return sorted(int(name[1]) for name in names if name and is_whole(root / name[0]))


def latest(root: Path) -> Path | None:
    """The checkpoint that the tracker names or, with no tracker, the newest whole one."""
    if broken := [
        path for path in (root, root / TRACKER) if path.is_symlink() and not path.exists()
    ]:
        raise SettingError(
            f"{broken[0]} is a link to {broken[0].readlink()}, which is not there; mount its disk, "
            "or remove the link to start afresh."
        )
    tracker, steps = root / TRACKER, whole_steps(root)
    for folder in root.glob("iter_*"):
        if not is_whole(folder):
            logger.warning("%s is passed over: it is not a whole checkpoint", folder)
    if not tracker.exists():
        if not steps and (found := next(root.glob("iter_*"), None)):
            raise SettingError(
                f"{found} is not a whole checkpoint, and {root} has no other; restore its "
                f"{_METADATA} and whatever else it lacks, or move it away to start afresh."
            )
        return step_folder(root, steps[-1]) if steps else None
    text = tracker.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not text.isdecimal() or int(text) not in steps:
        remedy = (
            f"write the step to resume from into it, such as {steps[-1]}"
            if steps
            else "there is no other, so remove it to start afresh"
        )
        raise SettingError(
            f"{tracker} holds {text[:40]!r}, which is not the step of a whole checkpoint; {remedy}."
        )
    return step_folder(root, int(text))


def history(folder: Path) -> list[Path]:
    """The whole checkpoints that led to this one, the nearest first.

    Those of a history that was rolled back are not among them. Where a checkpoint does not name
    the one before it, that is taken to be the next lower step.
    """
    root = folder.parent
    lower = [each for step in whole_steps(root) if (each := step_folder(root, step)) < folder]
    found: list[Path] = []
    for each in reversed(lower):
        try:
            named = ((found or [folder])[-1] / _LINEAGE).read_text(errors="replace")
        except OSError:
            named = ""
        if named != "none" and not (re.fullmatch(r"iter_\d{7,}", named) and each.name > named):
            found.append(each)
    return found


def way_back(damaged: Path) -> str:
    """The remedy for a damaged checkpoint, as a sentence."""
    root = damaged.parent
    earlier = [int(folder.name.removeprefix("iter_")) for folder in history(damaged)]
    if not earlier:
        return "Restore it from a copy; there is no earlier one."
    return (
        f"Restore it from a copy, or go back to step {earlier[0]}: write that number into "
        f"{root / TRACKER} or, in a new run, name that step's folder as training.load."
    )


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep a live run from pruning this checkpoint. This needs no permission to write."""
    marker = folder / _METADATA
    removed = RunError(
        f"{folder} was pruned or overwritten by its run while it was being read; run the command "
        "again, naming the run folder or a checkpoint that it still has."
    )
    try:
        file = marker.open("rb")
    except FileNotFoundError:
        raise removed from None
    except OSError as error:
        raise SettingError(f"Cannot read {marker}: {error.strerror}.") from error

    def require_in_place() -> None:
        if not (marker.exists() and os.path.samestat(marker.stat(), opened)):
            raise removed

    with file:
        opened = os.fstat(file.fileno())
        with contextlib.suppress(OSError):  # Without locks, a removal is still noticed below.
            fcntl.flock(file, fcntl.LOCK_SH)
        require_in_place()
        try:
            yield
        finally:  # A run that was rolled back must overwrite its later steps, held or not.
            require_in_place()


def begin(root: Path, step: int) -> Path:
    """An empty folder to save in. Its name is new, as other nodes may have cached the last one."""
    partial = root / f"{_PARTIAL}_{step:07d}"
    with writing(partial):
        clear_partial(root)
        partial.mkdir(parents=True)
    return partial


def note_lineage(partial: Path, previous: Path | None) -> None:
    """Call this after Megatron has saved, as it refuses a folder that is not empty."""
    with writing(partial):
        (partial / _LINEAGE).write_text(previous.name if previous else "none")


def commit(partial: Path, step: int, keep: int | None) -> Path:
    root = partial.parent
    folder = step_folder(root, step)
    with writing(folder):
        if folder.exists():  # The run was rolled back, and has reached this step again.
            _discard(folder)
        rename(partial, folder)
        replace_file(root / TRACKER, str(step).encode())
        if keep and len(kept := [folder, *history(folder)]) >= keep:
            # Checkpoints that were rolled back stay until they are older than all that are kept.
            for old in (step_folder(root, each) for each in whole_steps(root)):
                if old < kept[keep - 1]:
                    _discard_unless_held(old)
        clear_partial(root)
    return folder


def clear_partial(root: Path) -> None:
    """Remove what interrupted saves, removals and updates of the tracker have left."""
    unfinished = root.glob(f"{_PARTIAL}_*{'[0-9]' * 7}")
    for path in (*unfinished, *root.glob(f"{TRACKER}.*.partial")):
        if path.is_symlink():  # A checkpoint that was linked in belongs to someone else.
            path.unlink()
        else:
            shutil.rmtree(path, ignore_errors=True)


def _discard_unless_held(folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        try:
            marker = stack.enter_context((folder / _METADATA).open("rb+"))  # NFS needs the "+".
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info("%s is being read, so it stays until a later save", folder)
            return
        except OSError:
            pass  # It is read-only, or its disk has no locks. A reader will notice the removal.
        _discard(folder)


def _discard(folder: Path) -> None:
    rename(folder, folder.with_name(f"{_PARTIAL}_{folder.name}"))
