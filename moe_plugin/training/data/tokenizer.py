"""A Hugging Face tokenizer, from a file, a folder or the Hub, set to encode whole documents."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
from huggingface_hub.errors import EntryNotFoundError

from moe_plugin.errors import SettingError

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


class DocumentTokenizer:
    def __init__(self, source: str, end_token: str | None = None) -> None:
        try:
            file, settings_file = _find_files(source)
            self._encoder = _encoder(_read_json(file))
            if end_token is None and settings_file:
                end_token = _stated_end_token(_read_json(settings_file))
        except Exception as error:  # `tokenizers` raises Exception itself
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise SettingError(
                f"--tokenizer {source} cannot be loaded ({cause}); name a tokenizer.json, or a "
                "folder or a model on the Hugging Face Hub that has one."
            ) from error

        vocabulary: dict[str, int] = self._encoder.get_vocab()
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
            encodings = self._encoder.encode_batch(documents, add_special_tokens=False)
        except Exception as error:
            raise SettingError(f"--tokenizer cannot encode this text: {error}") from error
        return [[*encoding.ids, self.end_id] for encoding in encodings]


def _find_files(source: str) -> tuple[Path, Path | None]:
    """tokenizer.json, and tokenizer_config.json if there is one."""
    path = Path(source).expanduser()
    if path.exists() or source.startswith(("/", ".", "~")) or source.endswith(".json"):
        file = path / "tokenizer.json" if path.is_dir() else path
        settings_file = file.with_name("tokenizer_config.json")
        return file, settings_file if settings_file.exists() else None
    file = Path(huggingface_hub.hf_hub_download(source, "tokenizer.json"))
    try:
        return file, Path(huggingface_hub.hf_hub_download(source, "tokenizer_config.json"))
    except EntryNotFoundError:
        return file, None


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _encoder(spec: dict[str, Any]) -> Any:
    if "model" not in spec:
        raise ValueError("it holds no tokenizer")
    # What was saved for another use would cut documents, pad them, or encode them at random.
    spec["truncation"] = spec["padding"] = None
    if spec["model"].get("dropout"):
        spec["model"]["dropout"] = None
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    # Before 1.0, to which `transformers` may hold an environment, it encodes without compiling.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _stated_end_token(settings: dict[str, Any]) -> str | None:
    token = settings.get("eos_token")
    return token["content"] if isinstance(token, dict) else token


def _usual_end_token(vocabulary: dict[str, int]) -> str:
    found = [token for token in _USUAL_END_TOKENS if token in vocabulary]
    if len(found) != 1:
        hint = f"--end-token, with one of {found}" if found else "--end-token TOKEN"
        raise SettingError(f"The tokenizer does not say which token ends a document; pass {hint}.")
    return found[0]
