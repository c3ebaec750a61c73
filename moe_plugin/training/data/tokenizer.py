"""A Hugging Face tokenizer, from a file, a folder or the Hub, set to encode whole documents."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from moe_plugin.errors import SettingError, first_line

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# Text on which normalizers and pre-tokenizers differ. Stored fingerprints depend on it, so it must
# never change.
_PROBE = (
    "The Quick fox's den, isn't it? WE'LL see: camelCase, snake_case & 1234567.89%!",
    "def f(x):\n\tif x:\r\n        return  [x]  \n\n\nend ",
    "Zo\u00eb Zoe\u0308 \ufb01n\u00a0\u00b2 \u041c\u0438\u0440 \u4e16\u754c\u3002 \U0001f642",
)


class DocumentTokenizer:
    def __init__(self, source: str, end_token: str | None = None) -> None:
        self.source = source
        self._encoder = load_tokenizer(source, "--tokenizer")
        vocabulary: dict[str, int] = self._encoder.get_vocab()
        if end_token is None:
            end_token = self._encoder.eos_token or _usual_end_token(vocabulary)
        if end_token not in vocabulary:
            raise SettingError(
                f"The tokenizer has no token {end_token!r} to end documents with; "
                "pass --end-token with one that it has."
            )
        self.end_token, self.end_id = end_token, vocabulary[end_token]
        self.vocab_size = max(vocabulary.values()) + 1  # The ids may have gaps.
        self.fingerprint = fingerprint_of(self._encoder)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Adds no token at either end."""
        try:
            # This call also turns off any truncation and padding that were saved with it.
            encoded = self._encoder(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False
            )
        except Exception as error:
            raise SettingError(f"--tokenizer cannot encode this text: {error}") from error
        return encoded["input_ids"]


def tokenizer_fingerprint(source: str) -> str:
    """Equal for tokenizers that map text to the same ids, however they were saved.

    The end token, the chat template and the tokens added around a prompt play no part in it.
    """
    return fingerprint_of(load_tokenizer(source, "The tokenizer in"))


def fingerprint_of(encoder: PreTrainedTokenizerBase) -> str:
    """Hashes behaviour, as the same rules are written differently by each transformers release."""
    vocabulary = sorted((id_, token) for token, id_ in encoder.get_vocab().items())
    # The vocabulary's own words bring out differences in the merges.
    sampled = vocabulary[:: max(1, len(vocabulary) // 4096)]
    words = [word for _, token in sampled for word in re.findall("[A-Za-z]+", token)]
    encodings: list[list[int] | None] = []
    for text in (*_PROBE, " ".join(words), "".join(words)):
        try:
            encodings.append(encoder.encode(text, add_special_tokens=False, verbose=False))
        except Exception:  # A vocabulary with no token for unknown text cannot encode everything.
            encodings.append(None)
    return hashlib.sha256(json.dumps([vocabulary, encodings]).encode()).hexdigest()[:16]


def load_tokenizer(source: str, label: str) -> PreTrainedTokenizerBase:
    """`label` comes before the source in an error message."""
    try:
        return _from_pretrained(source)
    except Exception as error:  # `tokenizers` raises Exception itself.
        raise SettingError(
            f"{label} {source} cannot be loaded ({first_line(error)}); name a tokenizer.json, "
            "or a folder or a model on the Hugging Face Hub that has one."
        ) from error


def _from_pretrained(source: str) -> PreTrainedTokenizerBase:
    """As `AutoTokenizer` does, with all that is declared beside tokenizer.json."""
    kind: Any = AutoTokenizer
    path, options = Path(source).expanduser(), {}
    if path.exists() or source.startswith(("/", ".", "~")) or source.endswith(".json"):
        file = path / "tokenizer.json" if path.is_dir() else path
        if b'"model"' not in file.read_bytes():
            raise ValueError("it holds no tokenizer")
        source, options = str(file.parent), {"tokenizer_file": str(file)}
        if not any(map(Path.exists, map(file.with_name, ("tokenizer_config.json", "config.json")))):
            kind = PreTrainedTokenizerFast  # There is nothing to choose a class by.
    tokenizer = kind.from_pretrained(source, trust_remote_code=False, **options)
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    if getattr(model, "dropout", None):  # It would encode at random.
        tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def _usual_end_token(vocabulary: dict[str, int]) -> str:
    found = [token for token in _USUAL_END_TOKENS if token in vocabulary]
    if len(found) != 1:
        hint = f"--end-token, with one of {found}" if found else "--end-token TOKEN"
        raise SettingError(f"The tokenizer does not say which token ends a document; pass {hint}.")
    return found[0]
