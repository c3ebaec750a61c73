"""Finds the files of a corpus, and tells their format and compression from their names."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_plugin.errors import SettingError, or_refuse

logger = logging.getLogger(__name__)

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

# What git, the Hugging Face Hub and Spark put beside the shards of a data set.
_NOT_DATA = re.compile(
    r"\..*|(README|LICENSE)(\.md|\.txt)?|dataset_infos?\.json|_SUCCESS|(_common)?_metadata"
)


def format_suffix(path: Path) -> str:
    """The suffix under any compression: .jsonl for both a.jsonl and a.JSONL.gz."""
    return Path(path.stem if path.suffix.lower() in CODECS else path).suffix.lower()


def find_files(paths: Iterable[Path]) -> list[Path]:
    """Replaces each folder by the files under it, in the order of their names."""
    files = [file for path in paths for file in (_shards(path) if path.is_dir() else [path])]
    for file in files:
        if not file.is_file():
            what = "is not a regular file" if file.exists() else "does not exist"
            raise SettingError(f"{file} {what}; name text, JSON Lines or Parquet files.")
    return files


def _shards(folder: Path) -> list[Path]:
    shards = list(_walk(folder))
    if not shards:
        raise SettingError(f"{folder} holds no data; name text, JSON Lines or Parquet files.")
    # Any file can be read as text, so a script or a list of checksums would be trained on.
    examples = {_format(shard): shard for shard in reversed(shards)}
    if len(examples) > 1:
        names = " and ".join(str(shard) for shard in sorted(examples.values()))
        raise SettingError(
            f"{folder} holds files of several formats, such as {names}; name those that you want "
            "with a pattern, or move the others away."
        )
    return shards


def _walk(folder: Path) -> Iterator[Path]:
    with or_refuse(f"{folder} cannot be listed"):
        paths = sorted(folder.iterdir())
    for path in paths:
        if _NOT_DATA.fullmatch(path.name):
            logger.info("%s is left out, because it is hidden or describes the data", path)
        elif path.is_dir():
            yield from _walk(path)
        else:
            yield path


def _format(path: Path) -> str:
    """A suffix that only numbers a shard, as in part.003, says nothing of the format."""
    suffix = format_suffix(path)
    if suffix in JSON_SUFFIXES:
        return ".jsonl"
    return suffix if suffix[1:2].isalpha() else ""
