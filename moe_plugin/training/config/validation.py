"""Checks a YAML section against a dataclass, ours or Megatron's, by its fields' annotations."""

import dataclasses
import reprlib
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import pydantic

from moe_plugin.errors import SettingError, nearest

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 200, 2
_OPTIONS = pydantic.ConfigDict(
    arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False
)


def shown(value: Any) -> str:
    """A value for a message, cut short if it is long."""
    return _BRIEF.repr(value)


def is_null(value: Any) -> bool:
    """In YAML's spelling or in Python's."""
    return value is None or (isinstance(value, str) and value.lower() in ("none", "null"))


def check_keys(section: str, keys: Collection[Any], known: Collection[str]) -> None:
    prefix = f"{section}." if section else ""
    for key in keys:
        if key not in known:
            if guess := nearest(str(key).lower(), known):
                remedy = f"did you mean {prefix}{guess}?"
            elif len(known) < 20:
                remedy = f"use one of {', '.join(known)}."
            else:
                remedy = "remove it, or use the name that the installed megatron-core has for it."
            raise SettingError(f"{prefix}{key} is not a known setting; {remedy}")


def typed_values(
    section: str,
    values: Mapping[str, Any],
    *schemas: type,
    retype: Callable[[str, Any], Any] = lambda name, annotation: annotation,
) -> dict[str, Any]:
    """The values, validated against the schemas' fields. `retype` may replace a field's type."""
    types = {}
    for schema in schemas:
        hints = typing.get_type_hints(schema, include_extras=True)
        for field in dataclasses.fields(schema):
            is_required = field.default is field.default_factory is dataclasses.MISSING
            if is_required and field.name not in values:
                raise SettingError(f"{section}.{field.name} is missing; set it.")
            if field.init and not field.name.startswith("_"):
                annotation = retype(field.name, hints[field.name])
                types[field.name] = annotation | None if field.default is None else annotation
    check_keys(section, values, types)
    return {key: _validated(f"{section}.{key}", value, types[key]) for key, value in values.items()}


def _validated(name: str, value: Any, annotation: Any) -> Any:
    # A choice may be in any letter case, and null may be spelt as in Python.
    words = {"none": None, "null": None} | _choices(annotation)
    items = value if isinstance(value, list) else [value]
    spelt = [words.get(str(item).lower(), item) for item in items]
    adapter = pydantic.TypeAdapter(annotation, config=_OPTIONS)
    try:
        result = adapter.validate_python(spelt if items is value else spelt[0])
    except pydantic.ValidationError as error:
        # Of a union's complaints, one about the range says more than one about the type.
        complaint = min(error.errors(), key=lambda each: each["type"].endswith("_type"))
        remedy = complaint["msg"].replace("Input", "it", 1)
        raise SettingError(f"{name}={shown(value)} is not valid; {remedy}.") from error
    if isinstance(value, bool) and result is not value:  # pydantic takes true for the number 1.
        raise SettingError(f"{name}={value} is not valid; it is not a switch, so give it a value.")
    return result


def _choices(annotation: Any) -> dict[str, Any]:
    """The values of each `Literal` in a type, by their spelling in lower case."""
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return {str(part).lower(): part for part in parts}
    return {word: choice for part in parts for word, choice in _choices(part).items()}
