"""An export's tokenizer and special tokens, checked against the data that trained the model."""

import contextlib
import logging
from pathlib import Path

from transformers import PreTrainedTokenizerBase as Tokenizer

from moe_plugin.errors import SettingError
from moe_plugin.training.data.tokenizer import DocumentTokenizer, fingerprint_of, load_tokenizer
from moe_plugin.training.weights.architecture import Json
from moe_plugin.training.weights.config_json import read_json, write_json
from moe_plugin.training.weights.export_config import TOKEN_IDS
from moe_plugin.training.weights.published import TOKENIZER_FILES

logger = logging.getLogger(__name__)


def export_tokenizer(
    folder: Path, name: str | None, data: Json, config: Json, vocab_size: int
) -> None:
    """Complete `folder`, which has the source's files, and update the token ids in `config`.

    `name` is --tokenizer. `data` is the checkpoint's record of the tokenizer that made its data.
    """
    old = None
    if name or data:
        # The source may have no tokenizer, or one that only its own code can load.
        with contextlib.suppress(SettingError):
            old = load_tokenizer(str(folder), "The tokenizer in")
    stops, moved = [data.get("end_id")], {}
    if name:
        new = load_tokenizer(name, "--tokenizer")
        keeps_ids = old is None or old.get_vocab().items() <= new.get_vocab().items()
        _require_tokenizer_of(data, new, f"--tokenizer {name}")
        if not data:
            _require_fit(new, old, keeps_ids, name, vocab_size)
        _fill_gaps(new, old if keeps_ids else None, data, name)
        _save(new, folder)
        stops.insert(0, new.eos_token_id)
        ids = {key: getattr(new, key) for key in TOKEN_IDS}
        moved = {} if keeps_ids else ids
        config |= {key: ids[key] for key in ids if config.get(key, ...) is None} | moved
    elif old:
        _require_tokenizer_of(data, old, "The source's tokenizer")
    elif not any(folder.glob("tokenizer*")):
        source = data.get("source", "NAME")
        logger.warning("the export has no tokenizer: to include one, pass --tokenizer %s", source)

    # Generation takes its stop tokens from config.json only if the other file is missing.
    if not (path := folder / "generation_config.json").exists():
        config |= _with_stops(config, stops)
        return
    before = read_json(path)
    if (after := _with_stops(before | moved, stops)) != before:  # or it keeps its bytes
        write_json(path, after)


def _require_tokenizer_of(data: Json, tokenizer: Tokenizer, label: str) -> None:
    if data and fingerprint_of(tokenizer) != data["fingerprint"]:
        raise SettingError(
            f"{label} is not the one that the run's data was prepared with ({data['source']}); "
            "pass that one as --tokenizer."
        )


def _require_fit(
    new: Tokenizer, old: Tokenizer | None, keeps_ids: bool, name: str, vocab_size: int
) -> None:
    """What can still be checked if the data came with no record of its tokenizer."""
    if not keeps_ids:
        raise SettingError(
            f"--tokenizer {name} gives tokens other ids than the tokenizer of the model that the "
            "run started from; leave the flag out."
        )
    added = new.get_vocab().items() - (old.get_vocab().items() if old else set())
    if (highest := max((id_ for _, id_ in added), default=0)) >= vocab_size:
        raise SettingError(
            f"--tokenizer {name} has the token id {highest}, but model.vocab_size={vocab_size}; "
            "name the tokenizer that the run's data was prepared with."
        )


def _fill_gaps(new: Tokenizer, old: Tokenizer | None, data: Json, name: str) -> None:
    """A bare tokenizer.json declares no chat template and no special tokens."""
    for attribute in ("chat_template", "bos_token", "eos_token", "pad_token") if old else ():
        setattr(new, attribute, getattr(new, attribute) or getattr(old, attribute))
    if new.eos_token is None:
        with contextlib.suppress(SettingError):  # It may have no end token that can be guessed.
            new.eos_token = data.get("end_token") or DocumentTokenizer(name).end_token


def _save(tokenizer: Tokenizer, folder: Path) -> None:
    """In place of the source's, and in a form that transformers 4 loads too."""
    for path in [path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)]:
        path.unlink()
    tokenizer.save_pretrained(folder)
    options = read_json(path := folder / "tokenizer_config.json")
    if options.get("tokenizer_class") == "TokenizersBackend":
        options["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(options.get("extra_special_tokens"), list):
        options["additional_special_tokens"] = options.pop("extra_special_tokens")
    write_json(path, options)


def _with_stops(config: Json, stops: list[int | None]) -> Json:
    own = config.get("eos_token_id")
    present = own if isinstance(own, list) else [own]
    ids = [each for each in dict.fromkeys([*present, *stops]) if each is not None]
    if {*ids} <= {*present}:
        return config
    return config | {"eos_token_id": ids if len(ids) > 1 else ids[0]}
