"""A Hugging Face tokenizer, from a file, a folder or the Hub, set to encode whole documents."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from moe_plugin.errors import SettingError

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


class DocumentTokenizer:
    def __init__(self, source: str, end_token: str | None = None) -> None:
        try:
            self._encoder = _load(source)
        except Exception as error:  # `tokenizers` raises Exception itself
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise SettingError(
                f"--tokenizer {source} cannot be loaded ({cause}); name a tokenizer.json, or a "
                "folder or a model on the Hugging Face Hub that has one."
            ) from error

        vocabulary: dict[str, int] = self._encoder.get_vocab()
        end_token = self._encoder.eos_token if end_token is None else end_token
        self.end_token = _usual_end_token(vocabulary) if end_token is None else end_token
        if self.end_token not in vocabulary:
            raise SettingError(
                f"The tokenizer has no token {self.end_token!r} to end documents with; "
                "pass --end-token with one that it has."
            )
        self.end_id = vocabulary[self.end_token]
        self.vocab_size = max(vocabulary.values()) + 1  # ids may have gaps

    def encode(self, documents: Sequence[str]) -> list[list[int]]:
        try:
            # This call also turns off any truncation and padding that were saved with it.
            encoded = self._encoder(
                list(documents),
                add_special_tokens=False,
                return_attention_mask=False,
                verbose=False,
            )
        except Exception as error:
            raise SettingError(f"--tokenizer cannot encode this text: {error}") from error
        return [[*ids, self.end_id] for ids in encoded["input_ids"]]

    def save(self, folder: Path) -> dict[str, int | None]:
        """Returns the ids that a model's config holds."""
        self._encoder.eos_token = self.end_token
        self._encoder.save_pretrained(folder)
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        return {name: getattr(self._encoder, name) for name in names}


def _load(source: str) -> Any:
    """As `AutoTokenizer` does, with all that is declared beside tokenizer.json."""
    kind: Any = AutoTokenizer
    path, options = Path(source).expanduser(), {}
    if path.exists() or source.startswith(("/", ".", "~")) or source.endswith(".json"):
        file = path / "tokenizer.json" if path.is_dir() else path
        if b'"model"' not in file.read_bytes():
            raise ValueError("it holds no tokenizer")
        source, options = str(file.parent), {"tokenizer_file": str(file)}
        if not any(map(Path.exists, map(file.with_name, ("tokenizer_config.json", "config.json")))):
            kind = PreTrainedTokenizerFast  # there is nothing to choose a class by
    tokenizer = kind.from_pretrained(source, trust_remote_code=False, **options)
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    if getattr(model, "dropout", None):  # which would encode at random
        tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def _usual_end_token(vocabulary: dict[str, int]) -> str:
    found = [token for token in _USUAL_END_TOKENS if token in vocabulary]
    if len(found) != 1:
        hint = f"--end-token, with one of {found}" if found else "--end-token TOKEN"
        raise SettingError(f"The tokenizer does not say which token ends a document; pass {hint}.")
    return found[0]
