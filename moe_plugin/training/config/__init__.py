"""Reads a training YAML, its bases and its overrides. Needs no Megatron, so typos show at once."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from moe_plugin.errors import SettingError
from moe_plugin.training.config.effects import turned_off
from moe_plugin.training.config.recipes import find_config
from moe_plugin.training.config.sections import DataSection, ExpertsSection, TrainingSection
from moe_plugin.training.config.sources import SECTIONS, Settings, read_file, read_override, resolve
from moe_plugin.training.config.validation import typed_values

_OWN_SECTIONS = {"experts": ExpertsSection, "data": DataSection, "training": TrainingSection}


@dataclass(frozen=True)
class Config:
    experts: ExpertsSection
    data: DataSection
    training: TrainingSection
    # Megatron's own fields, as written. `megatron_config` checks them.
    model: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    ddp: dict[str, Any] = field(default_factory=dict)
    turned_off: frozenset[str] = field(default=frozenset(), compare=False)  # See `effects`.

    def sections(self) -> dict[str, dict[str, Any]]:
        return {name: section for name, section in asdict(self).items() if name in SECTIONS}

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(self.sections())


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`path` may be a recipe's name. Each override is `section.key=value`."""
    layers = [*_read_with_bases(find_config(path)), *map(read_override, overrides)]
    # Under OmegaConf.merge, a key that a file leaves as ??? would silently keep its base's value.
    settings = {key: value for layer in layers for key, value in layer.items()}
    sections: dict[str, Any] = resolve(settings)
    _read_share(sections["data"])
    for name, schema in _OWN_SECTIONS.items():
        sections[name] = schema(**typed_values(name, sections[name], schema))
    if (interval := sections["training"].eval_interval) and not sections["data"].validation:
        raise SettingError(
            f"training.eval_interval={interval} needs data.validation, a share of the documents "
            "such as 0.01, or files as in data.blend; set both or none."
        )
    return Config(**sections, turned_off=turned_off(layers))


def was_written_by_a_run(path: Path) -> bool:
    """Such a file has every section, and is exactly what its values would be written as."""
    try:
        document = yaml.safe_load(text := path.read_text(encoding="utf-8"))
        return (*document,) == SECTIONS and OmegaConf.to_yaml(document) == text
    except (OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException):
        return False


def _read_share(data: dict[str, Any]) -> None:
    """`data.validation` is a number unless it is the prefix of a file."""
    if isinstance(text := data.get("validation"), str) and not os.path.exists(f"{text}.idx"):
        with contextlib.suppress(ValueError):
            data["validation"] = float(text)


def _read_with_bases(path: Path, children: tuple[Path, ...] = ()) -> list[Settings]:
    """The settings of each file, the furthest base first."""
    chain = (*children, path)
    if any(path.samefile(child) for child in children):
        raise SettingError(f"Bases go in a circle ({' -> '.join(map(str, chain))}); remove one.")
    base, settings = read_file(path)
    return [*(_read_with_bases(find_config(base, path.parent), chain) if base else ()), settings]
