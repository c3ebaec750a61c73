"""Replaces each `${section.key}` and `${oc.env:NAME}` in a config, within limits."""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from moe_plugin.errors import SettingError
from moe_plugin.training.config.yaml_text import KEY_REFERENCE, MAX_BYTES, MAX_VALUES

MAX_CHAIN = 8
_BARE_DEFAULT = re.compile(r"(\$\{\s*oc\.env\s*:[^{},]*,)\s*(?!(?i:null)\s*\})([-+.:\w]+)\s*\}")

Sections = dict[str, dict[str, Any]]


def resolve_references(sections: Sections) -> Sections:
    _check_expansion(sections)
    try:
        config = OmegaConf.create(_with_quoted_defaults(sections))
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise SettingError(f"{error.full_key} is left as ???; set it.") from error
    except OmegaConfBaseException as error:
        raise SettingError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return resolved


def _with_quoted_defaults(value: Any) -> Any:
    """OmegaConf would read the 1.10 of `${oc.env:NAME,1.10}` as a number, and give back "1.1"."""
    if isinstance(value, dict):
        return {key: _with_quoted_defaults(child) for key, child in value.items()}
    if isinstance(value, list):
        return [*map(_with_quoted_defaults, value)]
    return _BARE_DEFAULT.sub(r"\1'\2'}", value) if isinstance(value, str) else value


def _check_expansion(sections: Sections) -> None:
    """References can multiply each other, and OmegaConf would follow them to any size."""
    values = characters = 0
    for section, entries in sections.items():
        for key, value in entries.items():
            for length in _lengths(sections, value, (f"{section}.{key}",)):
                values, characters = values + 1, characters + length
                if values > MAX_VALUES or characters > MAX_BYTES:
                    raise SettingError(
                        f"{section}.{key} expands the config to over {MAX_VALUES:,} values or "
                        "1 MiB of text; use fewer aliases and references."
                    )


def _lengths(sections: Sections, value: Any, chain: tuple[str, ...]) -> Iterator[int]:
    """The length of every value that this one holds or refers to, once for each use."""
    yield len(value) if isinstance(value, str) else 0
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _lengths(sections, child, chain)
    elif isinstance(value, str):
        for section, key in KEY_REFERENCE.findall(value):
            longer = (*chain, f"{section}.{key}")
            if longer[-1] in chain or len(chain) > MAX_CHAIN:
                raise SettingError(
                    f"References go in a circle, or through over {MAX_CHAIN} keys "
                    f"({' -> '.join(longer)}); give one of these a value."
                )
            yield from _lengths(sections, sections.get(section, {}).get(key), longer)
