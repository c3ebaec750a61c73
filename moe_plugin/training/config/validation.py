"""Checks a YAML section against a dataclass, ours or Megatron's, by its fields' annotations."""

import dataclasses
import enum
import re
import reprlib
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import pydantic

from moe_plugin.errors import SettingError, nearest

_EXPONENT = re.compile(r"\d+(\.\d*)?[eE]\+?\d+")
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
    named: Mapping[Any, Mapping[str, Any]] = {},
    narrowed: Mapping[str, Any] = {},
) -> dict[str, Any]:
    """The values, converted to the types of the schemas' fields.

    `named` holds objects that YAML refers to by name, under the field or the type that takes them.
    `narrowed` holds types to use in place of some fields' own.
    """
    fields = {
        field.name: (field, narrowed.get(field.name, hints[field.name]))
        for schema in schemas
        for hints in [typing.get_type_hints(schema, include_extras=True)]
        for field in dataclasses.fields(schema)
        if field.init and not field.name.startswith("_")
    }
    check_keys(section, values, fields)
    converted: dict[str, Any] = {}
    for key, (field, annotation) in fields.items():
        if key not in values:
            if field.default is field.default_factory is dataclasses.MISSING:
                raise SettingError(f"{section}.{key} is missing; set it.")
            continue
        value = None if is_null(values[key]) else values[key]
        choices = named.get(key) or _choices(annotation, named)
        if value is None and field.default is None and "none" not in choices:
            converted[key] = None
        else:
            converted[key] = _convert(f"{section}.{key}", value, annotation, choices)
    return converted


def _alternatives(annotation: Any) -> Iterator[Any]:
    yield annotation
    if typing.get_origin(annotation) in (typing.Union, type(int | None)):
        yield from typing.get_args(annotation)


def _choices(annotation: Any, named: Mapping[Any, Mapping[str, Any]]) -> Mapping[str, Any]:
    """The words that a field takes, and what each stands for. Empty if it takes any."""
    if str in _alternatives(annotation):
        return {}
    for option in _alternatives(annotation):
        if typing.get_origin(option) is Literal:
            return {str(choice): choice for choice in typing.get_args(option)}
        if isinstance(option, enum.EnumType):
            return dict(option.__members__)
        if isinstance(option, type) and option in named:
            return named[option]
    return {}


def _convert(name: str, value: Any, annotation: Any, choices: Mapping[str, Any]) -> Any:
    def invalid(remedy: str) -> SettingError:
        return SettingError(f"{name}={shown(value)} is not valid; {remedy}.")

    if choices:
        takes_list = any(typing.get_origin(each) is list for each in _alternatives(annotation))
        if isinstance(value, list) and takes_list:
            return [_convert(name, item, None, choices) for item in value]
        for word, choice in choices.items():
            if word.lower() == str(value).lower():
                return choice
        raise invalid(f"use one of {', '.join(choices)}")
    if isinstance(value, bool) and bool not in _alternatives(annotation):
        raise invalid("it is not a switch, so give it a value")
    if isinstance(value, str) and _EXPONENT.fullmatch(value) and "str" not in str(annotation):
        value = float(value)  # from the environment; pydantic would not take it for an integer
    try:
        return pydantic.TypeAdapter(annotation, config=_OPTIONS).validate_python(value)
    except pydantic.ValidationError as error:
        # Of a union's complaints, one about the range says more than one about the type.
        complaint = min(error.errors(), key=lambda each: each["type"].endswith("_type"))
        raise invalid(complaint["msg"].replace("Input", "it", 1)) from error
