"""Reads the settings of one YAML file or one override, and resolves the references among them."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from moe_plugin.errors import SettingError
from moe_plugin.training.config.validation import check_keys, is_null, shown

# Values by `section.key`.
Settings = dict[str, Any]

SECTIONS = ("experts", "data", "training", "model", "optimizer", "ddp")
_MAX_BYTES = 2**20
_PATHS = ["data.blend", "data.validation", "training.init_from", "training.load"]
_PATHS += ["training.output_dir", "model.config_logger_dir", "optimizer.config_logger_dir"]


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as they were typed. YAML would turn a folder named 1.10 into 1.1."""


for _tag in ("int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_file(path: Path) -> tuple[str | None, Settings]:
    """The file's `base`, and its own settings."""
    with _yaml_errors(str(path)):
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise SettingError(f"{path} is over 1 MiB, the limit for a config; name another file.")
        typed = yaml.load(content, _TextLoader) or {}
        if not isinstance(typed, dict):
            raise SettingError(f"{path} is not a config; write sections such as `model:`.")
        values: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))

    check_keys("", typed, ["base", *SECTIONS])
    typed = {name: section for name, section in typed.items() if not is_null(section)}
    if not isinstance(base := typed.pop("base", None), str | None):
        raise SettingError(f"{path}: base={shown(base)} is not valid; name one file or recipe.")
    settings = {}
    for name, section in typed.items():
        if not isinstance(section, dict):
            raise SettingError(f"{path}: {name} is a section; write `key: value`s under it.")
        for key, value in values[name].items():
            settings[f"{name}.{key}"] = _as_meant(f"{name}.{key}", value, section.get(key))
    return base, settings


def read_override(override: str) -> Settings:
    name, equals, text = (part.strip() for part in override.partition("="))
    section, _, key = name.partition(".")
    if not (equals and key):
        raise SettingError(f"The override {shown(override)} is not valid; write section.key=value.")
    check_keys("", [section], SECTIONS)
    is_yaml = text in ("", "~") or text[0] in "'\"" or (section == "data" and text[0] == "[")
    if name in _PATHS and not is_yaml:
        return {name: _as_meant(name, text, text)}
    with _yaml_errors(f"the override {shown(override)}"):
        typed = yaml.load(text, _TextLoader)
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    return {name: _as_meant(name, parsed["value"], typed)}


def flattened(sections: dict[str, dict[str, Any]]) -> Settings:
    return {f"{name}.{key}": value for name in sections for key, value in sections[name].items()}


def resolve(settings: Settings) -> dict[str, dict[str, Any]]:
    """The settings by section, with each `${...}` replaced by its value."""
    OmegaConf.clear_resolver("oc.coerce")  # It would let a config import any module.
    sections: Any = {section: {} for section in SECTIONS}
    for name, value in settings.items():
        section, _, key = name.partition(".")
        sections[section][key] = value
    try:
        sections = OmegaConf.create(sections)
        sections = OmegaConf.to_container(sections, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise SettingError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return sections


def _as_meant(name: str, value: Any, typed: Any) -> Any:
    """Chooses between the value that OmegaConf read and the text that was typed."""
    if name in _PATHS:
        if isinstance(typed, str):  # The default in ${oc.env:NAME,1.10} is part of the path too.
            typed = re.sub(r"(\$\{oc\.env:\w+,) *([-+.\d][-+.\w]*)\}", r"\1'\2'}", typed)
        return typed
    if isinstance(value, int) and re.match(r"[-+]?0\d|.*:", str(typed)):
        raise SettingError(f"YAML reads {name}={typed} as {value}; write it as a decimal number.")
    return value


@contextlib.contextmanager
def _yaml_errors(source: str) -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise
    except OSError as error:
        raise SettingError(f"Cannot read {source}: {error.strerror}.") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, KeyError, RecursionError) as error:
        raise SettingError(f"Cannot read {source} as YAML: {error}") from error
