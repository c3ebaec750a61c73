"""Streams the documents of text and JSON Lines files, plain or gzipped."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from moe_plugin.errors import SettingError, nearest

# Longer text is cut at a line's end, because Megatron shuffles and holds out whole documents.
TEXT_DOCUMENT_CHARS = 2**16

_GZIP_MAGIC = b"\x1f\x8b"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Formats that would pass for text, or fail with no word of what they are.
_OTHER_FORMAT = re.compile(
    r".*\.(csv|tsv|parquet|arrow|feather|xlsx|docx|pdf|zstd?|zip|bz2|xz|7z|tar|tgz|bin|idx)"
)
_LFS_POINTER = re.compile(r"version https://(git-lfs|hawser)\.github\.com/spec/v1\n")
_WEB_PAGE = re.compile(r"\s*(<!doctype html|<html|<\?xml[^>]*>\s*<Error>)", re.IGNORECASE)
_BOM = "\ufeff"


def read_documents(paths: Sequence[Path], field: str, activity: str) -> Generator[str]:
    """Each document that is not blank, with a progress bar that counts the bytes on disk."""
    for path in paths:
        if not path.is_file():
            what = "is not a regular file" if path.exists() else "does not exist"
            raise SettingError(f"{path} {what}; name text or JSON Lines files.")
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
    try:
        with path.open("rb") as file:
            unpacked = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
            # Bytes that are not UTF-8 come through as surrogates, so that their line can be named.
            with io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape") as text:
                start = text.read(1024)
                text.seek(0)
                _check_kind(path, start, is_gzipped=unpacked is not file)
                records = _is_json_lines(path, start)
                for document in _records(path, text, field) if records else _passages(path, text):
                    yield document, file.tell()
    except (OSError, EOFError, zlib.error) as error:
        raise SettingError(f"{path} cannot be read: {error}.") from error


def _check_kind(path: Path, start: str, is_gzipped: bool) -> None:
    name = path.name.lower()
    inner = name.removesuffix(".gz")
    if _LFS_POINTER.match(start):
        raise SettingError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
    if _WEB_PAGE.match(start) and not inner.endswith((".html", ".htm", ".xml")):
        raise SettingError(
            f"{path} is a web page, as a failed download leaves; fetch it again or, to train on "
            "it, name it .html."
        )
    if name != inner and start and not is_gzipped:
        raise SettingError(f"{path} is not gzipped; fetch it again, or take .gz off its name.")
    if _OTHER_FORMAT.fullmatch(inner):
        raise SettingError(
            f"{path} is a {Path(inner).suffix} file, which `prepare` does not read; convert it to "
            "JSON Lines or text, plain or gzipped."
        )


def _is_json_lines(path: Path, start: str) -> bool:
    """By its name or, lest JSON be learnt as text, by how it starts."""
    named = path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)
    return named or "".join(start.split()).startswith('{"')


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
        keys = ", ".join(map(repr, itertools.islice(record, 10))) or "none"
        guess = nearest(field, record) or "NAME"
        raise SettingError(f"{where} has no {field!r} (its keys: {keys}); pass --field {guess}.")
    if not isinstance(document := record[field], str):
        value = json.dumps(document)[:40]
        raise SettingError(f"{where} has {value} as its {field!r}; make it a string.")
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
        "is compressed with anything but gzip."
    )


def _first_surrogate(text: str) -> int:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1
