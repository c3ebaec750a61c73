"""Reads and writes the tile table, a JSON file of the tiles that tuning has chosen."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, JsonValue, ValidationError

from moe_plugin.backends.activation import ACTIVATIONS
from moe_plugin.errors import SettingError
from moe_plugin.files import staged

TABLE_VARIABLE = "MOE_PLUGIN_TILES"

TileSettings = dict[str, dict[str, JsonValue]]  # By kernel, and then by field.


class Key(BaseModel, frozen=True, extra="forbid"):
    """The problem that an entry of the table applies to."""

    backend: Literal["cuda", "triton"]
    arch: str = Field(pattern=r"^(sm_\d+|gfx[0-9a-f]+)$")
    num_experts: int
    hidden_size: int
    ffn_hidden_size: int
    activation: Literal[tuple(ACTIVATIONS)]  # type: ignore[valid-type]
    dtype: Literal["bfloat16", "float16", "float32"]


class _Entry(Key, frozen=True):
    tiles: TileSettings


class _File(BaseModel):
    entries: list[_Entry]


def read_table(path: Path) -> dict[Key, TileSettings]:
    table: dict[Key, TileSettings] = {}
    with table_errors(path):
        for entry in _File.model_validate(json.loads(path.read_bytes())).entries:
            if (key := Key(**entry.model_dump(exclude={"tiles"}))) in table:
                raise ValueError(f"there are two entries for {key}")
            table[key] = entry.tiles
    return table


def write_table(path: Path, table: dict[Key, TileSettings]) -> None:
    file = _File(entries=[_Entry(**dict(key), tiles=tiles) for key, tiles in table.items()])
    try:
        with staged(path) as [draft]:  # A job may be reading the table.
            draft.write_text(file.model_dump_json(indent=2) + "\n")
    except OSError as error:
        raise SettingError(
            f"The tile table {path} cannot be written ({error.strerror}); name another file."
        ) from error


@contextlib.contextmanager
def table_errors(place: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            value = "" if first["type"] == "missing" else f"={first['input']!r:.60}"
            cause = f"{'.'.join(map(str, first['loc'])) or 'content'}{value}: {first['msg']}"
        raise SettingError(
            f"Tile table {place}: {cause.rstrip('.')}. Correct it, write a new one with "
            f"`moe-plugin bench --tune`, or unset {TABLE_VARIABLE}."
        ) from error
