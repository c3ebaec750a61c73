"""Parses a config's YAML within limits, so that no text can run code or exhaust the machine."""

import io
import re
from dataclasses import dataclass
from typing import Any

import yaml

from moe_plugin.errors import SettingError

MAX_BYTES = 2**20
MAX_VALUES = 20_000  # keys, lists and sections too, each as often as aliases repeat it
MAX_DEPTH = 16
MAX_LENGTH = 2_000  # of one value

# All that may follow `${`. OmegaConf has other resolvers, and `oc.coerce` imports any module.
KEY_REFERENCE = re.compile(r"\$\{\s*(\w+)\.(\w+)\s*\}")
_ENVIRONMENT_REFERENCE = re.compile(r"\$\{\s*oc\.env\s*:[^{}]*\}")

_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null")]
_NOT_DECIMAL = re.compile(r"[-+]?(0[0-7_]+|[1-9][0-9_]*(:[0-5]?[0-9])+)")  # base 8 or 60 in YAML


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads `1e-4` as a number, and leaves a date as text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?\d+(_\d+)*(\.[\d_]*)?[eE][-+]?\d+$"),
    "-+0123456789",
)


@dataclass
class _Extent:
    """The size of a node, with its aliases expanded."""

    anchor: str | None = None
    values: int = 1
    depth: int = 0
    keys: set[str] | None = None  # so far, if it is a mapping
    at_key: bool = True


def parse_mapping(text: bytes, source: str) -> dict[Any, Any]:
    """The `key: value`s of a document, with their references left as they are."""
    if len(text) > MAX_BYTES:
        raise SettingError(f"{source} is over 1 MiB, the limit for a config; name a training YAML.")
    stream = io.BytesIO(text)  # the parser tells UTF-8 from UTF-16 by the byte-order mark
    stream.name = source
    try:
        _check_events(stream, source)
        stream.seek(0)
        parsed = yaml.load(stream, _Loader) or {}
    except SettingError:
        raise
    except (yaml.YAMLError, ValueError, LookupError) as error:
        # The last two come from a value that its tag does not fit, as in `!!int many`.
        has_tabs = re.search(rb"^ *\t", text, re.MULTILINE)  # the parser does not name them
        remedy = "indent with spaces, not tabs" if has_tabs else "correct it"
        raise SettingError(f"{source} is not valid YAML; {remedy}.\n{error}") from error
    return parsed


def _check_events(stream: io.BytesIO, source: str) -> None:
    """One pass over the parser's events, which neither recurses nor expands anything."""
    anchors: dict[str | None, _Extent] = {}
    parents: list[_Extent] = []
    values = 0
    for event in yaml.parse(stream, _Loader):
        if isinstance(event, yaml.NodeEvent):
            is_alias = isinstance(event, yaml.AliasEvent)
            node = anchors.get(event.anchor, _Extent()) if is_alias else _Extent(event.anchor)
            values += node.values
            problem = _problem(event, values, len(parents) + node.depth)
            if problem := problem or _misplaced(event, parents):
                line = event.start_mark.line + 1  # type: ignore[union-attr]
                raise SettingError(f"{source}, line {line}: {problem}.")
            if isinstance(event, yaml.CollectionStartEvent):
                node.keys = set() if isinstance(event, yaml.MappingStartEvent) else None
                parents.append(node)
                continue
        elif isinstance(event, yaml.CollectionEndEvent):
            node = parents.pop()
        else:
            continue
        anchors[node.anchor] = node
        if parents:
            parents[-1].values += node.values
            parents[-1].depth = max(parents[-1].depth, node.depth + 1)


def _misplaced(event: yaml.NodeEvent, parents: list[_Extent]) -> str | None:
    if isinstance(event, yaml.AliasEvent) and event.anchor in [each.anchor for each in parents]:
        return f"*{event.anchor} stands inside itself, and recursive aliases have no end; remove it"
    if parents and (mapping := parents[-1]).keys is not None:
        mapping.at_key, is_key = not mapping.at_key, mapping.at_key
        if is_key and (key := getattr(event, "value", "<<")) != "<<":
            if key in mapping.keys:
                return f"there is a duplicate key {key}; keep one"
            mapping.keys.add(key)
    return None


def _problem(event: yaml.NodeEvent, values: int, depth: int) -> str | None:
    text, tag = getattr(event, "value", None), getattr(event, "tag", None)
    if values > MAX_VALUES:
        return f"there are over {MAX_VALUES:,} values, counting what aliases repeat; use fewer"
    if depth > MAX_DEPTH:
        return f"values are nested over {MAX_DEPTH} deep; a config is sections of `key: value`s"
    if depth == 0 and text != "" and not isinstance(event, yaml.MappingStartEvent):
        kind = "a list" if text is None else "plain text"
        return f"it holds {kind}; write sections such as `model:` and `training:`"
    if tag is not None and tag not in _TAGS:
        return f"the tag {tag} is not allowed, since a config holds data alone; remove it"
    if text is None:
        return None
    if len(text) > MAX_LENGTH:
        return f"a value is over {MAX_LENGTH:,} characters long; shorten it"
    if _NOT_DECIMAL.fullmatch(text) and not getattr(event, "style", None):
        return f"YAML would not read {text} as a decimal number; write it as one, or quote it"
    if "${" in _ENVIRONMENT_REFERENCE.sub("#", KEY_REFERENCE.sub("#", text)):
        return f"{text!r} is not a known reference; use ${{section.key}} or ${{oc.env:NAME}}"
    return None
