"""Streams the documents of Parquet files, and of text and JSON Lines, perhaps compressed."""

import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
from pyarrow import parquet
from tqdm import tqdm

from moe_plugin.errors import SettingError, nearest

# Longer text is cut at a line's end, because Megatron shuffles and holds out whole documents.
TEXT_DOCUMENT_CHARS = 2**16

_PARQUET_MAGIC = b"PAR1"
# Each with its suffixes, and how its files start. A Zstandard frame may be a skippable one.
_CODECS = {
    "gzip": ((".gz",), re.compile(b"\x1f\x8b")),
    "zstd": ((".zst", ".zstd"), re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")),
}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Formats that would pass for text, or fail with no word of what they are.
_OTHER_FORMAT = re.compile(
    r".*\.(csv|tsv|arrow|feather|xlsx|docx|pdf|zstd?|zip|bz2|xz|7z|tar|tgz|bin|idx)"
)
_LFS_POINTER = re.compile(r"version https://(git-lfs|hawser)\.github\.com/spec/v1\n")
_WEB_PAGE = re.compile(r"\s*(<!doctype html|<html|<\?xml[^>]*>\s*<Error>)", re.IGNORECASE)
_BOM = "\ufeff"


def read_documents(paths: Sequence[Path], field: str, activity: str) -> Generator[str]:
    """Each document that is not blank, with a progress bar that counts the bytes on disk."""
    for path in paths:
        if not path.is_file():
            what = "is not a regular file" if path.exists() else "does not exist"
            raise SettingError(f"{path} {what}; name text, JSON Lines or Parquet files.")
    size = sum(path.stat().st_size for path in paths)
    with tqdm(desc=activity, total=size, unit="B", unit_scale=True, mininterval=1) as bar:
        if not bar.fp.isatty():
            bar.mininterval = bar.maxinterval = 30  # in a log, every redraw stays
        for path in paths:
            start = bar.n
            for document, position in _read_file(path, field):
                bar.update(start + position - bar.n)
                if document.strip():
                    yield document
            bar.update(start + path.stat().st_size - bar.n)


def _read_file(path: Path, field: str) -> Iterator[tuple[str, int]]:
    """Each with how far the file has been read."""
    try:
        with path.open("rb") as file:
            head = file.read(4)
        if head == _PARQUET_MAGIC:
            yield from _rows(path, field)
            return
        codec = next((name for name, (_, magic) in _CODECS.items() if magic.match(head)), None)
        with _text(path, codec) as (text, _):
            start = text.read(1024)
        name = _name_within(path, start, codec)
        _check_kind(path, name, start)
        # By its name or, lest JSON be learnt as text, by how it starts.
        records = name.endswith(_JSON_SUFFIXES) or "".join(start.split()).startswith('{"')
        with _text(path, codec) as (text, file):
            for document in _records(path, text, field) if records else _passages(path, text):
                yield document, file.tell()
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise SettingError(f"{path} cannot be read: {str(error).strip().rstrip('.')}.") from error


@contextlib.contextmanager
def _text(path: Path, codec: str | None) -> Iterator[tuple[io.TextIOWrapper, BinaryIO]]:
    with path.open("rb") as file:
        unpacked: Any = file
        if codec == "gzip":  # unlike Arrow's, it takes padding at the end
            unpacked = gzip.GzipFile(fileobj=file)
        elif codec:
            unpacked = pyarrow.CompressedInputStream(file, codec)
        # Bytes that are not UTF-8 come through as surrogates, so that their line can be named.
        with io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape") as text:
            yield text, file


def _name_within(path: Path, start: str, codec: str | None) -> str:
    name, suffix = path.name.lower(), path.suffix.lower()
    if _LFS_POINTER.match(start):
        raise SettingError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
    named = next((each for each, (suffixes, _) in _CODECS.items() if suffix in suffixes), None)
    if named and start and not codec and not _WEB_PAGE.match(start):
        raise SettingError(
            f"{path} is not compressed with {named}; fetch it again, or take {suffix} off its name."
        )
    return name.removesuffix(suffix) if named else name


def _check_kind(path: Path, name: str, start: str) -> None:
    if _WEB_PAGE.match(start) and not name.endswith((".html", ".htm", ".xml")):
        raise SettingError(
            f"{path} is a web page, as a failed download leaves; fetch it again or, to train on "
            "it, name it .html."
        )
    if name.endswith(".parquet"):
        raise SettingError(f"{path} is not a plain Parquet file; unpack it, or fetch it again.")
    if _OTHER_FORMAT.fullmatch(name):
        raise SettingError(
            f"{path} is a {Path(name).suffix} file, which `prepare` does not read; convert it to "
            "Parquet, JSON Lines or text."
        )


def _rows(path: Path, field: str) -> Iterator[tuple[str, int]]:
    # With a buffer, Arrow reads page by page, and not a whole row group at once.
    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
        if field not in (columns := table.schema_arrow.names):
            raise _no_field(str(path), field, columns)
        batches = table.iter_batches(batch_size=64, columns=[field], use_threads=False)
        documents = (each for batch in batches for each in batch.column(0).to_pylist())
        size, rows = path.stat().st_size, table.metadata.num_rows
        for row, document in enumerate(documents, start=1):
            if not isinstance(document, str):
                value = "null" if document is None else repr(document)[:40]
                raise _no_string(f"{path}, row {row}", field, value)
            yield document, size * row // rows


def _no_field(where: str, field: str, present: Collection[str]) -> SettingError:
    keys = ", ".join(map(repr, itertools.islice(present, 10))) or "none"
    guess = nearest(field, present) or "NAME"
    return SettingError(f"{where} has no {field!r} (its keys: {keys}); pass --field {guess}.")


def _no_string(where: str, field: str, value: str) -> SettingError:
    return SettingError(f"{where} has {value} as its {field!r}; make it a string.")


def _passages(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    line_number = 1
    while passage := text.read(TEXT_DOCUMENT_CHARS) + text.readline(TEXT_DOCUMENT_CHARS):
        _require_utf8(path, line_number, passage)
        line_number += passage.count("\n")
        yield passage


def _records(path: Path, text: io.TextIOWrapper, field: str) -> Iterator[str]:
    for line_number, line in enumerate(text, start=1):
        _require_utf8(path, line_number, line)
        # Files that were joined with `cat` bring a BOM each.
        if line := line.removeprefix(_BOM).rstrip():
            yield _text_of(line, field, where=f"{path}, line {line_number}")


def _text_of(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line, strict=False)  # a raw tab in a string can mean only itself
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise SettingError(
            f"{where} is not valid JSON ({cause}); give each line one whole object."
        ) from error
    if not isinstance(record, dict):
        raise SettingError(f'{where} is not an object; give each line one: {{"{field}": "..."}}.')
    if field not in record:
        raise _no_field(where, field, record)
    if not isinstance(document := record[field], str):
        raise _no_string(where, field, json.dumps(document)[:40])
    if (index := _first_surrogate(document)) >= 0:
        raise SettingError(
            f"{where} has \\u{ord(document[index]):x}, which is half of a character; remove it."
        )
    return document


def _require_utf8(path: Path, line_number: int, text: str) -> None:
    if (index := _first_surrogate(text)) >= 0:
        fault = "is not UTF-8"
    elif (index := text.find("\0")) >= 0:
        fault = "has a zero byte, as UTF-16 and binary files do"
    else:
        return
    line_number += text.count("\n", 0, index)
    raise SettingError(
        f"{path}, line {line_number} {fault}; convert the file to UTF-8 text, or unpack it if it "
        "is compressed with anything but gzip or zstd."
    )


def _first_surrogate(text: str) -> int:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1
