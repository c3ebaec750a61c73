"""Parses a config's YAML within limits, so that no text can run code or exhaust the machine."""

import contextlib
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

PATHS: tuple[str, ...] = ("base", "data.blend", "data.validation", "model.config_logger_dir")
PATHS += (
    "optimizer.config_logger_dir",
    "training.init_from",
    "training.load",
    "training.output_dir",
)

_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null")]
_NOT_DECIMAL = re.compile(r"[-+]?(0[0-7_]+|[1-9][0-9_]*(:[0-5]?[0-9])+)")  # base 8 or 60 in YAML


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads `1e-4` as a number, and leaves dates and paths as they were typed."""

    def construct_document(self, node: yaml.Node) -> Any:
        self._keep_paths(node, "")
        return super().construct_document(node)

    def _keep_paths(self, node: yaml.Node, prefix: str) -> None:
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
            for index, (key, value) in enumerate(node.value):
                if f"{prefix}{key.value}" in PATHS:
                    node.value[index] = key, _as_text(value)
                elif not prefix:
                    self._keep_paths(value, f"{key.value}.")

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        if _NOT_DECIMAL.fullmatch(node.value):
            raise SettingError(
                f"{node.start_mark.name}, line {node.start_mark.line + 1}: YAML would not read "
                f"{node.value} as a decimal number; write it as one, or quote it."
            )
        return super().construct_yaml_int(node)


def _as_text(node: yaml.Node) -> yaml.Node:
    """A copy, because an alias may want the same node as a number."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [*map(_as_text, node.value)])
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value)
    return node


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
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


def as_a_number(path: str) -> str | None:
    """How a path that YAML takes for a number is spelt as one, if that differs."""
    if not re.fullmatch(r"[-+.\w]+", path) or _NOT_DECIMAL.fullmatch(path):
        return None
    with contextlib.suppress(yaml.YAMLError, ValueError):
        if type(number := yaml.load(path, _Loader)) in (int, float) and str(number) != path:
            return str(number)
    return None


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
    if "${" in _ENVIRONMENT_REFERENCE.sub("#", KEY_REFERENCE.sub("#", text)):
        return f"{text!r} is not a known reference; use ${{section.key}} or ${{oc.env:NAME}}"
    return None
