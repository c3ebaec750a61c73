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
_LINEAGE = "lineage.txt"  # names the checkpoint that one was trained on from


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
    root = damaged.parent
    earlier = [int(folder.name.removeprefix("iter_")) for folder in history(damaged)]
    if not earlier:
        return "Restore it from a copy; there is no earlier one."
    return (
        f"Restore it from a copy, or go back to step {earlier[0]}: write that number into "
        f"{root / TRACKER} or, in a new run, name that step's folder as training.load."
    )


def begin(root: Path, step: int) -> Path:
    """An empty folder to save in. Its name is new, as other nodes may have cached the last one."""
    partial = root / f"{_PARTIAL}_{step:07d}"
    with writing(partial):
        clear_partial(root)
        partial.mkdir(parents=True)
    return partial


def note_lineage(partial: Path, previous: Path | None) -> None:
    """Once Megatron has saved: it takes a folder that is not empty for a corrupt checkpoint."""
    with writing(partial):
        (partial / _LINEAGE).write_text(previous.name if previous else "none")


def commit(partial: Path, step: int, keep: int | None) -> Path:
    root = partial.parent
    folder = step_folder(root, step)
    with writing(folder):
        if folder.exists():  # left by a run that was rolled back past it
            _discard(folder)
        rename(partial, folder)
        replace_file(root / TRACKER, str(step).encode())
        if keep and len(kept := [folder, *history(folder)]) >= keep:
            # Checkpoints that were rolled back stay until they are older than all that are kept.
            for old in (step_folder(root, each) for each in whole_steps(root)):
                if old < kept[keep - 1]:
                    _discard(old)
        clear_partial(root)
    return folder


def clear_partial(root: Path) -> None:
    """Remove what interrupted saves, removals and updates of the tracker have left."""
    unfinished = root.glob(f"{_PARTIAL}_*{'[0-9]' * 7}")
    for path in (*unfinished, *root.glob(f"{TRACKER}.*.partial")):
        if path.is_symlink():  # a checkpoint that was linked in belongs to someone else
            path.unlink()
        else:
            shutil.rmtree(path, ignore_errors=True)


def _discard(folder: Path) -> None:
    rename(folder, folder.with_name(f"{_PARTIAL}_{folder.name}"))
