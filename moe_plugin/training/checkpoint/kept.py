"""What a run keeps of the model that it started from, apart from the weights.

The run folder has these files from its first start, and every checkpoint gets a copy. A checkpoint
can therefore be exported or continued wherever it has been linked or copied to.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from moe_plugin.errors import RunError
from moe_plugin.files import replace_file, writing

FOLDER = "origin.kept"
DEFAULTS = "defaults.json"  # The defaults that `training.init_from` gave the `model` section.
SOURCES = "sources.json"  # Identifies the weights that the run started from.


def find(checkpoint: Path) -> Path | None:
    """The checkpoint's own copy or, as earlier releases made none, that of its run."""
    while checkpoint.is_symlink():
        checkpoint = checkpoint.parent / checkpoint.readlink()
    # Resolving would lose the run if its `checkpoints` is a link to another disk, so it comes last.
    places = checkpoint, checkpoint.absolute().parent.parent, checkpoint.resolve().parent.parent
    return next((place / FOLDER for place in places if (place / FOLDER / DEFAULTS).exists()), None)


def read(folder: Path | None, name: str) -> dict[str, Any]:
    """One of the two files above, or nothing if the run has not kept it."""
    try:
        return json.loads((folder / name).read_bytes()) if folder else {}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise RunError(f"Cannot read {name} in {folder} ({error}); restore it.") from error


def update(run: Path, files: dict[str, bytes]) -> None:
    """Make these the run's kept files, in place of those from any earlier start."""
    folder = run / FOLDER
    with writing(folder):
        if (folder / DEFAULTS).exists():
            for stale in folder.iterdir():
                if stale.is_file() and stale.name not in files:
                    stale.unlink()
        for name, content in files.items():
            folder.mkdir(exist_ok=True)
            replace_file(folder / name, content)


def copy(run: Path, checkpoint: Path) -> None:
    if (run / FOLDER / DEFAULTS).exists():
        with writing(checkpoint / FOLDER):
            (checkpoint / FOLDER).mkdir()
            for path in filter(Path.is_file, (run / FOLDER).iterdir()):
                shutil.copyfile(path, checkpoint / FOLDER / path.name)
