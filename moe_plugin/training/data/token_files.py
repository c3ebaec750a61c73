"""Writes documents as Megatron's .bin and .idx files, which appear whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_plugin.errors import RunError, SettingError
from moe_plugin.files import rename, sync
from moe_plugin.training.data.tokenizer import DocumentTokenizer
from moe_plugin.training.data.tokenizer_record import RECORD_SUFFIX, TokenizerRecord

# Enough to keep every core tokenizing, and little enough to hold as Python integers.
_BATCH_CHARS = 2**22


def require_free(prefix: Path) -> None:
    """A record that is left without its data is of no use to any run, and may be replaced."""
    _, *dataset = _paths(prefix)
    for path in dataset:
        if os.path.lexists(path):
            raise SettingError(
                f"{path} exists, and a run may depend on it; remove it, or choose another --output."
            )


def write_tokens(documents: Iterable[str], tokenizer: DocumentTokenizer, prefix: Path) -> int:
    """Returns the number of tokens."""
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    with _unfinished(prefix) as (record_file, data, index):
        builder = IndexedDatasetBuilder(str(data), DType.optimal_dtype(tokenizer.vocab_size))
        with contextlib.closing(builder.data_file):
            for batch in _batches(documents):
                for tokens in tokenizer.encode(batch):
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
    return record.tokens


def _paths(prefix: Path) -> tuple[Path, Path, Path]:
    return Path(f"{prefix}{RECORD_SUFFIX}"), Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


@contextlib.contextmanager
def _unfinished(prefix: Path) -> Iterator[tuple[Path, Path, Path]]:
    """Files to write, which then move to the prefix: the index last, as it makes them a dataset."""
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f"{prefix.name}.", prefix.parent) as folder:
            paths = _paths(Path(folder, "tokens"))
            yield paths
            sync(*paths)
            require_free(prefix)  # again: hours may have passed
            for path, final in zip(paths, _paths(prefix), strict=True):
                rename(path, final)
    except OSError as error:
        raise RunError(
            f"--output {prefix} cannot be written: {error.strerror}; choose another place."
        ) from error


def _batches(documents: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document)
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
