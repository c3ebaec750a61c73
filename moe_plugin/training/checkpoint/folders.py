"""A run's `checkpoints` folder, laid out as Megatron-LM's is. Only the first rank changes it.

A folder gets its `iter_` name once it is whole and on the disk, and loses it before it is removed.
A checkpoint counts from when the tracker names it, and only then do older ones go.
"""

import logging
import re
import shutil
from pathlib import Path

from moe_plugin.errors import SettingError
from moe_plugin.files import rename, replace_file, writing

logger = logging.getLogger(__name__)

TRACKER = "latest_checkpointed_iteration.txt"
_PARTIAL = "partial"


def step_folder(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def is_whole(folder: Path) -> bool:
    """Megatron writes this file last."""
    return (folder / "metadata.json").is_file()


def whole_steps(root: Path) -> list[int]:
    names = (re.fullmatch(r"iter_(\d{7,})", path.name) for path in root.glob("iter_*"))
    return sorted(int(name[1]) for name in names if name and is_whole(root / name[0]))


def latest(root: Path) -> Path | None:
    """The one that the tracker names or, with no tracker, the newest."""
    tracker, steps = root / TRACKER, whole_steps(root)
    for folder in root.glob("iter_*"):
        if not is_whole(folder):
            logger.warning("%s is passed over: it is not a whole checkpoint", folder)
    if not tracker.exists():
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


def way_back(damaged: Path) -> str:
    root = damaged.parent
    earlier = [step for step in whole_steps(root) if step_folder(root, step) < damaged]
    if not earlier:
        return "Restore it from a copy; there is no earlier one."
    return (
        f"Restore it from a copy, or go back to step {earlier[-1]}: write that number into "
        f"{root / TRACKER} or, in a new run, name that step's folder as training.load."
    )


def begin(root: Path, step: int) -> Path:
    """An empty folder to save in. Its name is new, as other nodes may have cached the last one."""
    partial = root / f"{_PARTIAL}_{step:07d}"
    with writing(partial):
        clear_partial(root)
        partial.mkdir(parents=True)
    return partial


def commit(partial: Path, step: int, keep: int | None) -> Path:
    root = partial.parent
    folder = step_folder(root, step)
    with writing(folder):
        if folder.exists():  # left by a run that was rolled back past it
            _discard(folder)
        rename(partial, folder)
        replace_file(root / TRACKER, str(step).encode())
        if keep:
            # Later steps belong to a history that was rolled back, and do not count.
            for old in [each for each in whole_steps(root) if each <= step][:-keep]:
                _discard(step_folder(root, old))
        clear_partial(root)
    return folder


def clear_partial(root: Path) -> None:
    for path in root.glob(f"{_PARTIAL}_*{'[0-9]' * 7}"):
        if path.is_symlink():  # a checkpoint that was linked in belongs to someone else
            path.unlink()
        else:
            shutil.rmtree(path, ignore_errors=True)


def _discard(folder: Path) -> None:
    rename(folder, folder.with_name(f"{_PARTIAL}_{folder.name}"))
