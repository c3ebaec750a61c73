"""A checkpoint's SHA-256 sums, as `sha256sum` lists them. Megatron loads damaged bytes silently."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from torch import distributed

from moe_plugin.files import replace_file, sync, writing
from moe_plugin.training import ranks

_LIST = "checksums.sha256"
_LAST = "metadata.json"  # The list ends with this file, so that a truncated list is noticed.
_LINE = re.compile(r"([0-9a-f]{64}) [ *](.+)")


def seal(folder: Path) -> None:
    """Put every file on the disk, and list its sum. Each rank reads back what it wrote."""

    def sum_files(pattern: str, known: dict[str, str]) -> dict[str, str]:
        with writing(folder):
            paths = {str(path.relative_to(folder)): path for path in folder.glob(pattern)}
            new = {name: path for name, path in paths.items() if name not in known}
            sync(*new.values())
            return known | {name: sha256(path) for name, path in new.items() if path.is_file()}

    def write_list(shards: dict[str, str]) -> None:
        sums = sum_files("**/*", shards)
        names = sorted(sums, key=lambda name: (name == _LAST, name))
        with writing(folder):
            replace_file(folder / _LIST, "".join(f"{sums[n]}  {n}\n" for n in names).encode())

    shares = ranks.on_each(lambda: sum_files(f"__{distributed.get_rank()}_*", {}))
    ranks.on_first(lambda: write_list({name: s for share in shares for name, s in share.items()}))


def find_damage(folder: Path, each: Callable) -> str | None:
    """Say what is wrong, if anything. A checkpoint with no list passes.

    `each` maps the check over the list's lines, and may share them out among the ranks.
    """

    def check(line: str) -> str | None:
        if not (entry := _LINE.fullmatch(line)):
            return f"{_LIST} is garbled"
        digest, name = entry.groups()
        try:
            if sha256(folder / name) != digest:
                return f"{name} differs from what was saved"
        except (OSError, ValueError) as error:
            return f"{name} cannot be read: {getattr(error, 'strerror', error)}"
        return None

    try:
        text = _read_list(folder)
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"{_LIST} cannot be read: {error.strerror}"
    if _LAST not in text:
        return f"{_LIST} is cut short"
    return next(filter(None, each(check, text.strip().split("\n"))), None)


def listed(folder: Path) -> dict[str, str]:
    """The listed sum of each file, if there is a list."""
    try:
        return {name: digest for digest, name in _LINE.findall(_read_list(folder))}
    except OSError:
        return {}


def _read_list(folder: Path) -> str:
    return (folder / _LIST).read_text(encoding="utf-8-sig", errors="replace")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
