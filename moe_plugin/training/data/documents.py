"""Streams the documents of Parquet files, and of text and JSON Lines, perhaps compressed."""

import io
import itertools
import json
import re
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import pyarrow
from pyarrow import parquet
from tqdm import tqdm

from moe_plugin.errors import SettingError, nearest

# Longer text is cut at a line's end, because Megatron shuffles and holds out whole documents.
TEXT_DOCUMENT_CHARS = 2**16

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Formats that would pass for text, or fail without saying what they are.
_OTHER_FORMAT = re.compile(r"\.(csv|tsv|arrow|feather|xlsx|docx|pdf|zip|bz2|xz|7z|tar|tgz|bin|idx)")
_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s")
_WEB_PAGE = re.compile(rb"\s*(<!doctype html|<html|<\?xml[^>]*>\s*<Error>)", re.IGNORECASE)
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
# Bytes that are not UTF-8 are decoded to surrogates, so that an error can name their line.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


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
    """Yields each document with the number of bytes that have been read."""
    codec = _CODECS.get(path.suffix.lower())
    suffix = Path(path.stem if codec else path).suffix.lower()
    try:
        with path.open("rb") as file:
            start = file.peek()
            _refuse_other_formats(path, suffix, start)
            if suffix == ".parquet" or start.startswith(b"PAR1"):
                yield from _rows(path, field)
                return
            stream = io.BufferedReader(pyarrow.input_stream(file, compression=codec))
            # JSON under another name would otherwise be learnt as text.
            is_json = suffix in _JSON_SUFFIXES or _JSON_OBJECT.match(stream.peek())
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
            for document in _records(path, text, field) if is_json else _passages(path, text):
                yield document, file.tell()
    except (OSError, pyarrow.ArrowException) as error:
        raise SettingError(
            f"{path} cannot be read ({str(error).strip().rstrip('.')}); fetch it again, or give it "
            "the suffix of its format."
        ) from error


def _refuse_other_formats(path: Path, suffix: str, start: bytes) -> None:
    if _LFS_POINTER.match(start):
        raise SettingError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
    if _WEB_PAGE.match(start) and suffix not in (".html", ".htm", ".xml"):
        raise SettingError(
            f"{path} is a web page, as a failed download leaves; fetch it again or, to train on "
            "it, name it .html."
        )
    if _OTHER_FORMAT.fullmatch(suffix):
        raise SettingError(
            f"{path} is a {suffix} file, which `prepare` does not read; convert it to Parquet, "
            "JSON Lines or text."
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


def _passages(path: Path, text: TextIO) -> Iterator[str]:
    line_number = 1
    while passage := text.read(TEXT_DOCUMENT_CHARS) + text.readline(TEXT_DOCUMENT_CHARS):
        _require_utf8(path, line_number, passage)
        line_number += passage.count("\n")
        yield passage


def _records(path: Path, text: TextIO, field: str) -> Iterator[str]:
    for line_number, line in enumerate(text, start=1):
        _require_utf8(path, line_number, line)
        # Files that were joined with `cat` bring a BOM each.
        if line := line.removeprefix("\ufeff").rstrip():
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
    if half := re.search("[\ud800-\udfff]", document):
        raise SettingError(f"{where} has {half[0]!a}, half of a character; remove it.")
    return document


def _require_utf8(path: Path, line_number: int, text: str) -> None:
    if found := _NOT_TEXT.search(text):
        line_number += text.count("\n", 0, found.start())
        raise SettingError(
            f"{path}, line {line_number} is not UTF-8 text; convert the file to UTF-8 or, if it is "
            "compressed, end its name in .gz or .zst."
        )
