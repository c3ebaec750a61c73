"""Finds the `.bin`/`.idx` files that `data` names, and checks them before any long work."""

import functools
import logging
import math
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import get_blend_from_list

from moe_plugin.errors import SettingError, or_refuse
from moe_plugin.files import staged, writing
from moe_plugin.training import ranks
from moe_plugin.training.config.sections import DataSection
from moe_plugin.training.data.tokenizer_record import TokenizerRecord, common_record, read_record

logger = logging.getLogger(__name__)

Part = tuple[float, float]  # A range of each file's documents, as fractions of their number.

# A file is checked in this many evenly spaced stretches, which cover a small one wholly.
_STRETCHES, _STRETCH = 64, 1 << 18
# The sample text has only a few dozen documents. Stored runs depend on this split of them.
_LEAST_SHARE_OF_SAMPLE_TEXT = 0.1


@dataclass(frozen=True)
class Corpus:
    prefixes: list[str]
    weights: list[float] | None
    part: Part
    data: DataSection
    vocab_size: int
    samples: int  # In one epoch.
    # Identifies the blend, wherever its files are. Checkpoints store it, so its form is fixed.
    contents: str
    # Shared by the training and the validation data. None if no file of either has a record.
    tokenizer: TokenizerRecord | None


class _Files(IndexedDataset):
    def __del__(self) -> None:
        """Megatron's prints a traceback if the index could not be read."""


class _Survey(NamedTuple):
    documents: int
    tokens: int  # In the part that is used.
    last_split: float  # The start of the smallest final part that fills one sample, or 0.
    fingerprint: bytes  # Of the whole file.
    tokenizer: TokenizerRecord | None


def open_corpora(data: DataSection, vocab_size: int, folder: Path) -> tuple[Corpus, Corpus | None]:
    """The training data, and the validation data if there is any. Every rank must call it."""
    blend = [ranks.on_first(lambda: _sample_text(folder))] if data.uses_sample_text else data.blend
    corpus = functools.partial(_open, data=data, vocab_size=vocab_size)
    if isinstance(share := data.validation, int | float) and share:
        if not 0 < share < 1:
            raise SettingError(
                f"data.validation={share} is not valid; give the share of documents to hold out, "
                "between 0 and 1, or files as in data.blend."
            )
        if data.uses_sample_text:
            share = max(share, _LEAST_SHARE_OF_SAMPLE_TEXT)
        held_out = corpus("data.blend", blend, (1 - share, 1))
        return corpus("data.blend", blend, (0, held_out.part[0])), held_out
    training = corpus("data.blend", blend, (0, 1))
    if not data.validation:
        return training, None
    held_out = corpus("data.validation", data.validation, (0, 1))
    tokenizer = common_record(
        {"data.blend": training.tokenizer, "data.validation": held_out.tokenizer}
    )
    return replace(training, tokenizer=tokenizer), replace(held_out, tokenizer=tokenizer)


def check_tokens(prefix: str, lowest: int, highest: int, vocab_size: int) -> None:
    if lowest < 0:
        raise SettingError(f"{prefix}.bin holds the token id {lowest}; prepare it again.")
    if highest >= vocab_size:
        raise SettingError(
            f"{prefix}.bin holds the token id {highest}, but model.vocab_size={vocab_size}; "
            "raise it to the size of the file's tokenizer, or prepare the file again."
        )


def _open(key: str, blend: Any, part: Part, data: DataSection, vocab_size: int) -> Corpus:
    length = data.sequence_length
    prefixes, weights = _parse(key, blend)
    ranks.on_each(lambda: _require_files(key, prefixes))  # A node may lack what another has.
    surveys = ranks.share_out(lambda prefix: _survey(prefix, part, length, vocab_size), prefixes)
    if part[0] > 0 and all(survey.tokens <= length for survey in surveys):
        # The share rounds to less than one sample, so hold out the least that fills one.
        part = (max(survey.last_split for survey in surveys), 1)
        return _open(key, blend, part, data, vocab_size)
    tokenizer = common_record(
        {prefix: survey.tokenizer for prefix, survey in zip(prefixes, surveys, strict=True)}
    )
    usable = [survey.tokens > length for survey in surveys]
    for prefix, survey in zip(prefixes, surveys, strict=True):
        if survey.tokens > length:
            continue
        if part[0] == 0:  # Training needs every file, but validation needs only one.
            raise _too_short(prefix, survey, part, length)
        logger.info("%s is too small to have a part in validation", prefix)
    prefixes, surveys = [*compress(prefixes, usable)], [*compress(surveys, usable)]
    weights = [*compress(weights, usable)] if weights and len(prefixes) > 1 else None

    samples = sum((survey.tokens - 1) // length for survey in surveys)
    contents = f"{zlib.crc32(b''.join(survey.fingerprint for survey in surveys)):08x}"
    contents = f"{sum(survey.documents for survey in surveys)} documents (checksum {contents})"
    if weights:
        contents += " weighted " + ":".join(f"{weight / sum(weights):.6g}" for weight in weights)
    return Corpus(prefixes, weights, part, data, vocab_size, samples, contents, tokenizer)


def _parse(key: str, blend: str | list[Any]) -> tuple[list[str], list[float] | None]:
    if isinstance(blend, str):  # It is one prefix, or a whole blend as --data-path takes it.
        blend = [blend] if Path(f"{_prefix(blend)}.idx").exists() else blend.split()
    if not blend:
        raise SettingError(f"{key} is empty; list the prefixes of Megatron .bin/.idx files.")
    try:
        names, weights = get_blend_from_list([*map(str, blend)])
    except AssertionError:  # Only some have a weight. Megatron may take such a list as prefixes.
        names, weights = [*map(str, blend)], None
    if weights is None:
        return [*map(_prefix, names)], None
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise SettingError(f"{key} has the weights {weights}; use positive numbers.")
    prefixes = [_prefix(name) for name, weight in zip(names, weights, strict=True) if weight]
    return prefixes, [*filter(None, weights)]


def _prefix(name: str) -> str:
    return os.path.expanduser(name.removesuffix(".bin").removesuffix(".idx"))


def _require_files(key: str, prefixes: list[str]) -> None:
    for file in (f"{prefix}.{suffix}" for prefix in prefixes for suffix in ("bin", "idx")):
        if not os.path.isfile(file):
            raise SettingError(
                f"{key} needs {file}, which does not exist; list the prefixes of Megatron "
                ".bin/.idx files, either all or none of them after a weight."
            )


def _survey(prefix: str, part: Part, sequence_length: int, vocab_size: int) -> _Survey:
    try:
        # The index's arrays are valid only for as long as this object lives.
        dataset = _Files(prefix, mmap=False)
    except OSError as error:
        raise SettingError(f"Cannot read {prefix}.idx: {error.strerror}.") from error
    except (AssertionError, OverflowError, ValueError, struct.error) as error:
        raise _damaged(f"{prefix}.idx is cut short, or is no Megatron index") from error
    lengths, dtype = dataset.sequence_lengths, np.dtype(dataset.index.dtype)
    if dtype.kind == "f":
        raise _damaged(f"{prefix}.idx describes {dtype} values, not token ids")
    for stretch in _stretches(len(lengths)):
        gaps = np.diff(dataset.index.sequence_pointers[stretch])
        if (gaps < 0).any() or (gaps != lengths[stretch][:-1] * np.int64(dtype.itemsize)).any():
            raise _damaged(f"The lengths and the offsets in {prefix}.idx disagree")
    tokens, size = int(lengths.sum(dtype=np.int64)), os.path.getsize(f"{prefix}.bin")
    if size != tokens * dtype.itemsize:
        raise _damaged(
            f"{prefix}.bin has {size} bytes, but its .idx describes {tokens * dtype.itemsize}"
        )

    def read(stretch: slice) -> np.ndarray:
        count, offset = stretch.stop - stretch.start, stretch.start * dtype.itemsize
        with or_refuse(f"Cannot read {prefix}.bin"):
            return np.fromfile(f"{prefix}.bin", dtype, count, offset=offset)

    for ids in map(read, _stretches(tokens)):
        check_tokens(prefix, int(ids.min()), int(ids.max()), vocab_size)
    first, last = (round(bound * len(lengths)) for bound in part)  # As Megatron rounds them.
    start = read(slice(0, min(tokens, 4096))).astype("<i8").tobytes()
    fingerprint = struct.pack("<QQI", len(lengths), tokens, zlib.crc32(start))
    used = int(lengths[first:last].sum(dtype=np.int64))
    record = read_record(prefix, len(lengths), tokens)
    return _Survey(len(lengths), used, _last_split(lengths, sequence_length), fingerprint, record)


def _last_split(lengths: np.ndarray, sequence_length: int) -> float:
    tokens = 0
    for first in reversed(range(len(lengths))):
        tokens += int(lengths[first])
        if tokens > sequence_length:
            return first / len(lengths)
    return 0


def _stretches(size: int) -> Iterator[slice]:
    for start in range(0, size, max(_STRETCH, math.ceil(size / _STRETCHES))):
        yield slice(start, min(start + _STRETCH, size))


def _too_short(prefix: str, survey: _Survey, part: Part, length: int) -> SettingError:
    what, remedy = f"{prefix}.bin", "lower it, or leave the file out"
    if part != (0, 1):
        what = f"what data.validation leaves of the {survey.documents} documents in {what}"
        remedy = "add documents, lower that share, set it to 0, or validate on other files"
    return SettingError(
        f"data.sequence_length={length} is longer than the data: {what} has {survey.tokens} "
        f"tokens; {remedy}."
    )


def _damaged(problem: str) -> SettingError:
    return SettingError(f"{problem}; copy or prepare the .bin and .idx files again.")


def _sample_text(folder: Path) -> str:
    """Index the language reference that ships with Python, one byte to a token."""
    from pydoc_data.topics import topics

    prefix = folder / "python_docs"
    text, index = prefix.with_suffix(".bin"), prefix.with_suffix(".idx")
    # Written once, so that the run keeps its data if it resumes under another Python.
    if index.exists():
        return str(prefix)
    with writing(text):
        folder.mkdir(parents=True, exist_ok=True)
        with staged(text, index) as (text_draft, index_draft):
            builder = IndexedDatasetBuilder(str(text_draft), dtype=np.uint8)
            for document in (bytearray(topics[name], "utf-8") for name in sorted(topics)):
                builder.add_document(torch.frombuffer(document, dtype=torch.uint8), [len(document)])
            builder.finalize(str(index_draft))
    return str(prefix)
