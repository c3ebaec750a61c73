"""Finds a config by its path, or one of the recipes in `configs/` by its name."""

import os
from pathlib import Path

from moe_plugin.errors import SettingError, nearest

_PACKAGE = Path(__file__).parents[2]
# Installing copies the checkout's folder into the package.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def find_config(name: str | Path, folder: Path = Path()) -> Path:
    """The file at this path from `folder` or, if there is none, the recipe of this name."""
    path, known = folder / os.path.expanduser(name), recipes()
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if recipe := known.get(str(name).lower()):
        return recipe
    if guess := nearest(path.stem.lower(), known):
        remedy = f"Name a YAML file, or did you mean the recipe {guess}?"
    else:
        remedy = f"Name a YAML file, or a recipe: {', '.join(n for n in known if n != 'base')}."
    reason = "It is a folder" if os.path.isdir(path) else "No such file"
    raise SettingError(f"Cannot read {path}: {reason}. {remedy}")
