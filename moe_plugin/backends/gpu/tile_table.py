"""The tile table: a JSON file of tiles that `moe-plugin bench --tune` measured.

A backend takes part through its `tiles` module. That defines a NamedTuple with a frozen dataclass
for each kernel, a `tiles_for` that passes its choice through `tuned`, and the `candidates` and
`fault` functions that the sweep calls.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError

from moe_plugin.backends.activation import ACTIVATIONS
from moe_plugin.backends.interface import Problem
from moe_plugin.errors import SettingError, or_refuse
from moe_plugin.files import replace_file

logger = logging.getLogger(__name__)

TABLE_VARIABLE = "MOE_PLUGIN_TILES"

TileSettings = dict[str, dict[str, JsonValue]]  # By kernel, and then by field.
Tiles = TypeVar("Tiles", bound=NamedTuple)


class Key(BaseModel, frozen=True, extra="forbid"):
    """The problem that an entry of the table applies to."""

    backend: Literal["cuda", "triton"]
    arch: str = Field(pattern=r"^(sm_\d+|gfx[0-9a-f]+)$")
    num_experts: int
    hidden_size: int
    ffn_hidden_size: int
    activation: Literal[tuple(ACTIVATIONS)]  # type: ignore[valid-type]
    dtype: Literal["bfloat16", "float16", "float32"]

    @classmethod
    def of(cls, backend: str, arch: str, problem: Problem) -> Self:
        return cls.model_construct(
            backend=backend,
            arch=arch,
            num_experts=problem.num_experts,
            hidden_size=problem.hidden_size,
            ffn_hidden_size=problem.ffn_hidden_size,
            activation=problem.activation.name,
            dtype=str(problem.dtype).removeprefix("torch."),
        )


class _Entry(Key, frozen=True):
    tiles: TileSettings


class _File(BaseModel):
    entries: list[_Entry]


def tuned(
    backend: str,
    arch: str,
    problem: Problem,
    tiles: Tiles,
    why_unusable: Callable[[str, Problem, Tiles], str | None],
) -> Tiles:
    """The table's tiles for this problem, if it has any, or else `tiles`."""
    if not (path := os.environ.get(TABLE_VARIABLE)):
        return tiles
    key = Key.of(backend, arch, problem)
    if (changes := read_table(Path(path).expanduser()).get(key)) is None:
        logger.info("%s has no tiles for %s, so the built-in ones apply", path, key)
        return tiles
    merged = {name: vars(tile) | changes.get(name, {}) for name, tile in tiles._asdict().items()}
    with _table_errors(f"{path}, in the entry for {key}"):
        schema = TypeAdapter(type(tiles), config=ConfigDict(extra="forbid"))
        tiles = schema.validate_python(changes | merged)
        if reason := why_unusable(arch, problem, tiles):
            raise ValueError(reason)
    return tiles


def value_not_allowed(kernel: str, tile: object, allowed: Mapping[str, Sequence]) -> str | None:
    for name, values in allowed.items():
        if (value := getattr(tile, name)) not in values:
            is_range = isinstance(values, range)
            choices = f"{values[0]} to {values[-1]}" if is_range else f"one of {values}"
            return f"{kernel}.{name}={value!r} is not {choices}"
    return None


def read_table(path: Path) -> dict[Key, TileSettings]:
    table: dict[Key, TileSettings] = {}
    with _table_errors(path):
        for entry in _File.model_validate(json.loads(path.read_bytes())).entries:
            if (key := Key(**entry.model_dump(exclude={"tiles"}))) in table:
                raise ValueError(f"there are two entries for {key}")
            table[key] = entry.tiles
    return table


def write_table(path: Path, table: dict[Key, TileSettings]) -> None:
    file = _File(entries=[_Entry(**dict(key), tiles=tiles) for key, tiles in table.items()])
    with or_refuse(f"The tile table {path} cannot be written", "name another file"):
        replace_file(path, f"{file.model_dump_json(indent=2)}\n".encode())  # A job may be reading.


@contextlib.contextmanager
def _table_errors(place: object) -> Iterator[None]:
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
