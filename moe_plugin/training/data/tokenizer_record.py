"""The file in which `prepare` notes, beside the .bin and .idx files, which tokenizer it used."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from moe_plugin.errors import SettingError

RECORD_SUFFIX = ".tokenizer"


class TokenizerRecord(BaseModel, frozen=True):
    fingerprint: str
    source: str  # The argument of --tokenizer, for use in messages only.
    end_token: str
    end_id: int
    # The size of the data, which exposes a record that has outlived the files it was written for.
    documents: int
    tokens: int


def read_record(prefix: str, documents: int, tokens: int) -> TokenizerRecord | None:
    """None if the tokenizer is unknown, as it is for data from Megatron's own tools."""
    path = Path(f"{prefix}{RECORD_SUFFIX}")
    try:
        record = TokenizerRecord.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        raise SettingError(
            f"{path} is not the record that `moe-plugin prepare` wrote; copy it again, or remove "
            "it to train without a check of the tokenizer."
        ) from error
    if (record.documents, record.tokens) != (documents, tokens):
        raise SettingError(
            f"{path} describes {record.tokens:,} tokens in {record.documents:,} documents, but "
            f"{prefix}.idx has {tokens:,} in {documents:,}; copy the files again, or remove the "
            "record if it is left over from other data."
        )
    return record


def is_record(path: Path) -> bool:
    try:
        TokenizerRecord.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return False
    return True


def common_record(records: Mapping[str, TokenizerRecord | None]) -> TokenizerRecord | None:
    """The first of these prefixes' records, once it is clear that all name the same tokenizer."""
    known = [(prefix, record) for prefix, record in records.items() if record]
    for (prefix, record), (next_prefix, later) in itertools.pairwise(known):
        if record.fingerprint != later.fingerprint:
            raise SettingError(
                f"{prefix} was prepared with the tokenizer {record.source}, and {next_prefix} with "
                f"{later.source}, which gives other ids; prepare both with the model's tokenizer."
            )
    return known[0][1] if known else None
