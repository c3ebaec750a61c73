"""Reads a training YAML, its bases and its overrides. Needs no Megatron, so typos show at once."""

import contextlib
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from moe_plugin.errors import SettingError
from moe_plugin.training.config.recipes import find_config
from moe_plugin.training.config.references import Sections, resolve_references
from moe_plugin.training.config.sections import DataSection, ExpertsSection, TrainingSection
from moe_plugin.training.config.validation import check_keys, is_null, shown, typed_values
from moe_plugin.training.config.yaml_text import MAX_BYTES, PATHS, parse_mapping

MAX_BASES = 8


@dataclass(frozen=True)
class Config:
    experts: ExpertsSection
    data: DataSection
    training: TrainingSection
    # Megatron's own fields, as written. `megatron_config` checks them.
    model: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    ddp: dict[str, Any] = field(default_factory=dict)

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(asdict(self))


_SECTIONS = [section.name for section in fields(Config)]
_OWN_SECTIONS = {"experts": ExpertsSection, "data": DataSection, "training": TrainingSection}


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`path` may be a recipe's name. Each override is `section.key=value`."""
    merged: Sections = {name: {} for name in _SECTIONS}
    for layer in (*_read_with_bases(find_config(path)), *map(_read_override, overrides)):
        for name, section in layer.items():
            merged[name] |= section
    sections: dict[str, Any] = resolve_references(merged)
    _read_share(sections["data"])
    for name, schema in _OWN_SECTIONS.items():
        sections[name] = schema(**typed_values(name, sections[name], schema))
    if (interval := sections["training"].eval_interval) and not sections["data"].validation:
        raise SettingError(
            f"training.eval_interval={interval} needs data.validation, a share of the documents "
            "such as 0.01, or files as in data.blend; set both or none."
        )
    return Config(**sections)


def was_written_by_a_run(path: Path) -> bool:
    """Such a file has every section, and is exactly what its values would be written as."""
    try:
        document = yaml.safe_load(text := path.read_text(encoding="utf-8"))
        return [*document] == _SECTIONS and OmegaConf.to_yaml(document) == text
    except (OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException):
        return False


def _read_share(data: dict[str, Any]) -> None:
    """`data.validation` is a number unless it is the prefix of a file."""
    if isinstance(text := data.get("validation"), str) and not os.path.exists(f"{text}.idx"):
        with contextlib.suppress(ValueError):
            data["validation"] = float(text)


def _read_with_bases(path: Path, children: tuple[Path, ...] = ()) -> list[Sections]:
    """The sections of each file, the furthest base first."""
    chain = (*children, path)
    if len(children) > MAX_BASES or any(path.samefile(child) for child in children):
        raise SettingError(
            f"Bases go in a circle, or through over {MAX_BASES} files "
            f"({' -> '.join(map(str, chain))}); remove a `base:`."
        )
    try:
        with path.open("rb") as file:
            document = parse_mapping(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from error

    check_keys("", document, ["base", *_SECTIONS])
    base = document.pop("base", None)
    for name, section in document.items():
        if not (isinstance(section, dict) or is_null(section)):
            raise SettingError(
                f"{path}: {name}={shown(section)} is not valid; it is a section of `key: value`s."
            )
    sections = {name: section for name, section in document.items() if not is_null(section)}
    if is_null(base):
        return [sections]
    if not isinstance(base, str):
        raise SettingError(f"{path}: base={shown(base)} is not valid; name one file or recipe.")
    return [*_read_with_bases(find_config(base, path.parent), chain), sections]


def _read_override(override: str) -> Sections:
    source = f"The override {shown(override)}"
    if not (parts := re.fullmatch(r"\s*([\w-]+)\.([\w-]+)\s*=(.*)", override, re.DOTALL)):
        raise SettingError(f"{source} is not valid; write section.key=value.")
    section, key, value = parts.groups()
    check_keys("", [section], _SECTIONS)
    text = value.strip()
    is_list = section == "data" and text.startswith("[")
    if (
        f"{section}.{key}" in PATHS
        and text not in ("", "~")
        and text[0] not in "'\""
        and not is_list
    ):
        value = "'{}'".format(text.replace("'", "''"))  # or `#`, `: ` and `@` would mean something
    try:
        parsed = parse_mapping(
            os.fsencode(f"{section}:\n '{key}':{textwrap.indent(value, '  ')}"), source
        )
    except SettingError as error:
        if isinstance(error.__cause__, yaml.YAMLError):  # its marks would point into our wrapping
            raise SettingError(
                f"The value in {shown(override)} is not valid YAML; quote it."
            ) from error
        raise
    return {section: {key: parsed[section][key]}}
