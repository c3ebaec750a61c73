"""Reads a config.json. Each key is mapped, is known to have no effect, or is an error."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import pydantic
import transformers

from moe_plugin.errors import SettingError, or_refuse
from moe_plugin.installed import require_transformers_5
from moe_plugin.training.config.validation import shown
from moe_plugin.training.weights.architecture import Json
from moe_plugin.training.weights.families import Family

# Notes by the program that saved the model, and options for running it or for generation.
_NO_EFFECT = frozenset(
    """
    model_type architectures transformers_version transformers.js_config name_or_path
    tokenizer_class initializer_range use_cache attn_implementation experts_implementation
    gradient_checkpointing pretraining_tp chunk_size_feed_forward torchscript use_bfloat16
    return_dict output_attentions output_hidden_states id2label label2id num_labels problem_type
    finetuning_task task_specific_params prefix tf_legacy_loss is_decoder tie_encoder_decoder
    cross_attention_hidden_size sep_token_id decoder_start_token_id
    """.split()  # noqa: SIM905
)
_STRICT = pydantic.ConfigDict(allow_inf_nan=False)


def read_json(path: Path) -> Json:
    require_file(path)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{path} is not valid JSON ({error}); fetch it again.") from error
    if not isinstance(document, dict):
        raise SettingError(f"{path} holds no JSON object; fetch it again.")
    return document


def write_json(path: Path, document: Json) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def require_file(path: Path) -> None:
    with or_refuse(f"Cannot read {path}", "fetch it again"), path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise SettingError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")


def checked_config(family: Family, written: Json, path: Path) -> Json:
    """As `with_defaults`, once every key and value is known to be understood."""
    no_effect = _NO_EFFECT | family.ignored | vars(transformers.GenerationConfig()).keys()
    for key, value in written.items():
        if (kind := family.types.get(family.synonyms.get(key, key))) is not None:
            _check_value(path, key, value, kind)
        elif not (key in no_effect or key in family.fixed_config or re.match("_|unsloth_", key)):
            raise SettingError(
                f"{path} has {key}={shown(value)}, which is not a known key of {family.name}. If "
                "it does not change what the model computes, remove it from a copy of the file."
            )
    config = with_defaults(family, written, path)
    _check_repeats(family, written, config, path)
    # The mapping may lose something, so its result is mapped back and compared.
    for key, value, needed in family.requirements(
        config, family.to_config(family.to_model(config))
    ):
        if (value or None) != (needed or None):
            raise SettingError(
                f"{path} has {key}={value!r}, which Megatron cannot compute for this model; it "
                f"needs {needed!r}."
            )
    return config


def with_defaults(family: Family, written: Json, path: Path) -> Json:
    """The config as transformers reads it, under the names that the family uses."""
    require_transformers_5(transformers.__version__)
    known = {*family.types, *family.fixed_config, *family.synonyms}
    given = {key: copy.deepcopy(value) for key, value in written.items() if key in known}
    try:
        config = transformers.AutoConfig.for_model(family.name, **given).to_dict()
    except Exception as error:  # Its validators raise types of their own.
        reason = " ".join(str(error).split())
        raise SettingError(f"transformers refuses {path}: {reason}") from error
    renamed = {key: config[other] for other, key in family.synonyms.items() if other in config}
    return family.defaults | renamed | config


def _check_value(path: Path, key: str, value: object, kind: Any) -> None:
    try:
        pydantic.TypeAdapter(kind, config=_STRICT).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if isinstance(value, dict) and first["loc"] and first["loc"][0] in value:
            key, value = f"{key}.{first['loc'][0]}", first["input"]
        remedy = "correct it in a copy of the file"
        if key.startswith("quantization_config"):
            remedy = "start from the model that it was quantised from"
        reason = first["msg"].replace("Input", "it", 1)
        raise SettingError(
            f"{path} has {key}={shown(value)}, which cannot be used ({reason}); {remedy}."
        ) from error


def _check_repeats(family: Family, written: Json, config: Json, path: Path) -> None:
    """Programs differ in which of two spellings they read, so the spellings must agree."""
    base, parameters = config["rope_parameters"]["rope_theta"], written.get("rope_parameters") or {}
    found = [
        ("rope_theta", written.get("rope_theta"), base),
        ("rope_parameters.rope_theta", parameters.get("rope_theta"), base),
    ]
    for other, key in family.synonyms.items():
        found += [(name, written.get(name), config.get(key)) for name in (other, key)]
    for key, value, used in found:
        if value not in (None, used):
            raise SettingError(
                f"{path} has {key}={value}, but transformers takes {used} from another key or "
                "from its defaults; state one value everywhere, in a copy of the file."
            )
