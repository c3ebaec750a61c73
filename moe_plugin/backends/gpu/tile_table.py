"""The tile table's file."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, create_model

from moe_plugin.backends.gpu.tuning import TABLE_VARIABLE, Key, Tiles
from moe_plugin.backends.interface import ACTIVATIONS
from moe_plugin.errors import SettingError
from moe_plugin.files import replace_file

Table = dict[Key, dict[str, dict[str, Any]]]  # by kernel, then by field

# JSON has one kind of number, and some writers add ".0".
_Int = Annotated[int, BeforeValidator(lambda n: int(n) if type(n) is float and n % 1 == 0 else n)]
_ENTRY = {
    "backend": Literal["cuda", "triton"],
    "arch": Annotated[str, Field(pattern=r"^(sm_\d+|gfx[0-9a-f]+)$")],
    **dict.fromkeys(("num_experts", "hidden_size", "ffn_hidden_size"), _Int),
    "activation": Literal[tuple(ACTIVATIONS)],
    "dtype": Literal["bfloat16", "float16", "float32"],
    "tiles": dict,
}


def read_table(path: Path) -> Table:
    with complaints(path, "the file"):
        try:
            # As bytes, so that the parser tells UTF-8 from UTF-16 and skips a byte-order mark.
            document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        except OSError as error:
            raise ValueError(f"it cannot be read ({error.strerror})") from error
        except (json.JSONDecodeError, UnicodeError) as error:
            raise ValueError(f"it is not JSON ({error})") from error
        if not isinstance(document, dict) or not isinstance(document.get("entries"), list):
            raise ValueError('it has no list of "entries"')
    table: Table = {}
    for number, entry in enumerate(document["entries"], start=1):
        with complaints(path, f"entry {number}"):
            *fields, tiles = _checked(
                entry, {n: (kind, ...) for n, kind in _ENTRY.items()}
            ).values()
            if (key := Key(*fields)) in table:
                raise ValueError(f"it is for the same problem as entry {[*table].index(key) + 1}")
            table[key] = tiles
    return table


def write_table(path: Path, table: Table) -> None:
    entries = [key._asdict() | {"tiles": tiles} for key, tiles in table.items()]
    try:  # a job may be reading it
        replace_file(path, (json.dumps({"entries": entries}, indent=2) + "\n").encode())
    except OSError as error:
        raise SettingError(
            f"The tile table {path} cannot be written ({error.strerror}); name another file."
        ) from error


def replaced(tiles: Tiles, changes: Any) -> Tiles:
    """Kernels and fields that `changes` leaves out keep their values."""
    old = tiles._asdict()
    kernels = {
        kernel: (_model({n: (_Int if type(v) is int else type(v), v) for n, v in fields}), None)
        for kernel, fields in ((kernel, vars(tile).items()) for kernel, tile in old.items())
    }
    changed = _checked(changes, kernels).items()
    return tiles._replace(**{name: dataclasses.replace(old[name], **new) for name, new in changed})


@contextlib.contextmanager
def complaints(path: object, place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SettingError(
            f"Tile table {path}, {place}: {error}. Correct it, write a new one with "
            f"`moe-plugin bench --tune`, or unset {TABLE_VARIABLE}."
        ) from error


def _model(fields: dict[str, Any]) -> Any:
    return create_model("object", __config__=ConfigDict(strict=True, extra="forbid"), **fields)


def _checked(value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return _model(fields).model_validate(value).model_dump(exclude_unset=True)
    except ValidationError as error:
        fault = error.errors()[0]
        given = "" if fault["type"] == "missing" else f"={fault['input']!r}"
        name = ".".join(map(str, fault["loc"])) or "it"
        remedy = fault["msg"]
        if fault["type"] == "extra_forbidden":
            known = fields[str(fault["loc"][0])][0].model_fields if fault["loc"][1:] else fields
            remedy = f"there is no such key; use one of {', '.join(known)}"
        raise ValueError(f"{name}{given}: {remedy}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"an object has {repeated[0]!r} twice")
    return dict(pairs)
