"""Streams the documents of Parquet files, and of text and JSON Lines, perhaps compressed."""

import io
import itertools
import json
import re
import shlex
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import pyarrow
from pyarrow import parquet
from tqdm import tqdm

from moe_plugin.errors import SettingError, nearest
from moe_plugin.training.data.corpus_files import CODECS, JSON_SUFFIXES, format_suffix

# Longer text is cut at a line's end, because Megatron shuffles and holds out whole documents.
TEXT_DOCUMENT_CHARS = 2**16
# A line is read and parsed whole. At this length, its tokens also still fit Megatron's index.
MAX_LINE_CHARS = 2**28

# The keys of TRL's formats for fine-tuning, and of ShareGPT's and Alpaca's.
_CHAT_KEYS = (
    {"messages"},
    {"conversation"},
    {"conversations"},
    {"prompt", "completion"},
    {"prompt", "response"},
    {"instruction", "output"},
    {"instruction", "response"},
    {"chosen", "rejected"},
)
# Formats that would pass for text, or fail without saying what they are.
_OTHER_FORMAT = re.compile(r"\.(csv|tsv|arrow|feather|xlsx|docx|pdf|zip|bz2|xz|7z|tar|tgz|bin|idx)")
_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s")
_WEB_PAGE = re.compile(rb"\s*(<!doctype html|<html|<\?xml[^>]*>\s*<Error>)", re.IGNORECASE)
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
# Bytes that are not UTF-8 are decoded to surrogates, so that an error can name their line.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Document(NamedTuple):
    text: str
    place: str  # Its file, and its line or row, for messages.


def read_documents(paths: Sequence[Path], field: str, activity: str) -> Generator[Document]:
    """Yields each document that is not blank, with a progress bar of the bytes on disk."""
    size = sum(path.stat().st_size for path in paths)
    with tqdm(desc=activity, total=size, unit="B", unit_scale=True, mininterval=1) as bar:
        if not bar.fp.isatty():
            bar.mininterval = bar.maxinterval = 30  # A log keeps every redraw.
        for path in paths:
            start, is_empty = bar.n, True
            for document, position in _read_file(path, field):
                bar.update(start + position - bar.n)
                if document.text.strip():
                    is_empty = False
                    yield document
            if is_empty:
                bar.write(f"{path} has no text, and is left out.", bar.fp)
            bar.update(start + path.stat().st_size - bar.n)


def _read_file(path: Path, field: str) -> Iterator[tuple[Document, int]]:
    """Yields each document with the number of bytes that have been read."""
    codec, suffix = CODECS.get(path.suffix.lower()), format_suffix(path)
    try:
        with path.open("rb") as file:
            start = file.peek()
            if codec and not start:  # Even an empty text compresses to a few bytes.
                raise SettingError(
                    f"{path} has 0 bytes, as a failed download does; fetch it again."
                )
            _refuse_other_formats(path, suffix, start)
            if suffix == ".parquet" or start.startswith(b"PAR1"):
                yield from _rows(path, field)
                return
            stream = io.BufferedReader(pyarrow.input_stream(file, compression=codec))
            # JSON under another name would otherwise be learnt as text.
            is_json = suffix in JSON_SUFFIXES or _JSON_OBJECT.match(stream.peek())
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
            for document in _records(path, text, field) if is_json else _passages(path, text):
                yield document, file.tell()
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        cause, remedy = str(error).strip().rstrip("."), "fetch it again, or correct its suffix"
        if "Frame requires too much memory" in cause:
            cause = "its Zstandard window is larger than 128 MiB"
            remedy = f"recompress it: zstd -dc --long=31 {shlex.quote(str(path))} | zstd -o NEW.zst"
        raise SettingError(f"{path} cannot be read ({cause}); {remedy}.") from error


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


def _rows(path: Path, field: str) -> Iterator[tuple[Document, int]]:
    # With a buffer, Arrow reads page by page, and not a whole row group at once.
    with parquet.ParquetFile(
        path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    ) as table:
        _require_field(str(path), field, table.schema_arrow.names)
        batches = table.iter_batches(batch_size=64, columns=[field], use_threads=False)
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        size, rows = path.stat().st_size, table.metadata.num_rows
        for row, value in enumerate(values, start=1):
            yield _document(f"{path}, row {row}", field, value), size * row // rows


def _passages(path: Path, text: TextIO) -> Iterator[Document]:
    line_number = 1
    while passage := text.read(TEXT_DOCUMENT_CHARS) + text.readline(TEXT_DOCUMENT_CHARS):
        _require_utf8(path, line_number, passage)
        yield Document(passage, f"{path}, line {line_number}")
        line_number += passage.count("\n")


def _records(path: Path, text: TextIO, field: str) -> Iterator[Document]:
    for line_number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS), ""), start=1):
        place = f"{path}, line {line_number}"
        _require_utf8(path, line_number, line)
        if len(line) == MAX_LINE_CHARS:
            raise SettingError(
                f"{place} has {MAX_LINE_CHARS:,} characters or more; give each line one object, "
                "and split a document of this length into shorter ones."
            )
        # Files that were joined with `cat` bring a BOM each.
        if line := line.removeprefix("\ufeff").rstrip():
            yield _parse_record(place, field, line)


def _parse_record(place: str, field: str, line: str) -> Document:
    try:
        record = json.loads(line, strict=False)  # A raw tab in a string can mean only itself.
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise SettingError(
            f"{place} is not valid JSON ({cause}); give each line one whole object."
        ) from error
    if not isinstance(record, dict):
        raise SettingError(f'{place} is not an object; give each line one: {{"{field}": "..."}}.')
    _require_field(place, field, record)
    document = _document(place, field, record[field])
    if half := re.search("[\ud800-\udfff]", document.text):
        raise SettingError(f"{place} has {half[0]!a}, half of a character; remove it.")
    return document


def _require_field(place: str, field: str, present: Collection[str]) -> None:
    if field in present:
        return
    keys = ", ".join(map(repr, itertools.islice(present, 10))) or "none"
    if any(chat_keys.issubset(present) for chat_keys in _CHAT_KEYS):
        raise _chat_data(f"{place} (its keys: {keys})")
    guess = nearest(field, present) or "NAME"
    raise SettingError(f"{place} has no {field!r} (its keys: {keys}); pass --field {guess}.")


def _document(place: str, field: str, value: object) -> Document:
    """A null counts as a blank document."""
    match value:
        case str() | None:
            return Document(value or "", place)
        case [{"role": _} | {"from": _}, *_]:
            raise _chat_data(f"{place} (its {field!r})")
    raise SettingError(f"{place} has {repr(value)[:40]} as its {field!r}; make it a string.")


def _chat_data(place: str) -> SettingError:
    return SettingError(
        f"{place} holds chat or instruction data. This trainer does not do supervised "
        "fine-tuning, and would train on the prompts as well as the answers; use TRL's SFTTrainer."
    )


def _require_utf8(path: Path, line_number: int, text: str) -> None:
    if found := _NOT_TEXT.search(text):
        line_number += text.count("\n", 0, found.start())
        problem = "has a zero byte" if found[0] == "\0" else "is not UTF-8"
        raise SettingError(
            f"{path}, line {line_number} {problem}; convert the file to UTF-8 text or, if it is "
            "compressed, end its name in .gz or .zst."
        )
