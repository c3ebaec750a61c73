"""Writes documents as Megatron's .bin and .idx files, which appear whole or not at all."""

import os
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_plugin.errors import RunError, SettingError
from moe_plugin.files import staged
from moe_plugin.training.data.documents import Document
from moe_plugin.training.data.pieces import Piece, cut_into_pieces
from moe_plugin.training.data.tokenizer import DocumentTokenizer
from moe_plugin.training.data.tokenizer_record import RECORD_SUFFIX, TokenizerRecord, is_record

# Enough to keep every core tokenizing, and little enough to hold as Python integers.
_BATCH_CHARS = 2**22


def require_free(prefix: Path) -> None:
    record, data, index = _paths(prefix)
    # A record that has outlived its data is of no use to any run, so it may be replaced.
    for path in (data, index) if is_record(record) else (data, index, record):
        if os.path.lexists(path):
            raise _exists(path)


def write_tokens(documents: Iterable[Document], tokenizer: DocumentTokenizer, prefix: Path) -> int:
    """Returns the number of tokens."""
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    require_free(prefix)
    paths = _paths(prefix)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        paths[0].unlink(missing_ok=True)
        with staged(*paths, overwrite=False) as (record_file, data, index):
            builder = IndexedDatasetBuilder(str(data), DType.optimal_dtype(tokenizer.vocab_size))
            with builder.data_file:
                for tokens in _tokenize(documents, tokenizer):
                    builder.add_document(tokens, [len(tokens)])
                builder.finalize(str(index))
            record = TokenizerRecord(
                fingerprint=tokenizer.fingerprint,
                source=tokenizer.source,
                end_token=tokenizer.end_token,
                end_id=tokenizer.end_id,
                documents=len(builder.sequence_lengths),
                tokens=sum(builder.sequence_lengths),
            )
            record_file.write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        if error.filename in map(str, paths) and isinstance(error, FileExistsError):
            raise _exists(error.filename) from error
        raise RunError(
            f"--output {prefix} cannot be written: {error.strerror}; choose another place."
        ) from error
    return record.tokens


def _paths(prefix: Path) -> list[Path]:
    """The index comes last, because its presence makes the files a dataset."""
    return [Path(f"{prefix}{suffix}") for suffix in (RECORD_SUFFIX, ".bin", ".idx")]


def _exists(path: Path) -> SettingError:
    return SettingError(
        f"{path} exists, and a run may depend on it; remove it, or choose another --output."
    )


def _tokenize(documents: Iterable[Document], tokenizer: DocumentTokenizer) -> Iterator[array]:
    """Yields the ids of each document, followed by the end token."""
    pieces = (piece for document in documents for piece in cut_into_pieces(document, tokenizer))
    tokens = array("i")
    for batch in _batches(pieces):
        for piece, ids in zip(batch, tokenizer.encode([each.text for each in batch]), strict=True):
            tokens.extend(ids[piece.repeated_tokens :])
            if piece.is_last:
                tokens.append(tokenizer.end_id)
                yield tokens
                tokens = array("i")


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
