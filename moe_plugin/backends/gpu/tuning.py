"""Takes tiles that `moe-plugin bench --tune` measured in place of the built-in ones.

A backend takes part through its `tiles` module. That has a NamedTuple of frozen dataclasses, one
for each kernel; a `tiles_for` that ends in `tuned`; and, for the sweep, `candidates` and `fault`.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from moe_plugin.backends.interface import Problem

logger = logging.getLogger(__name__)

TABLE_VARIABLE = "MOE_PLUGIN_TILES"

Tiles = TypeVar("Tiles", bound=NamedTuple)


class Key(NamedTuple):
    """What an entry of the table is for."""

    backend: str
    arch: str
    num_experts: int
    hidden_size: int
    ffn_hidden_size: int
    activation: str
    dtype: str

    @classmethod
    def of(cls, backend: str, arch: str, problem: Problem) -> "Key":
        dtype = str(problem.dtype).removeprefix("torch.")
        return cls(backend, arch, *problem[:3], problem.activation.name, dtype)


@dataclasses.dataclass
class Trial:
    """The tiles that a backend is made to load with or, if they start as None, those it chose."""

    tiles: Any = None
    key: Key | None = None  # stays None if the backend has no tiles


_trials: list[Trial] = []


@contextlib.contextmanager
def trial(tiles: Any = None) -> Iterator[Trial]:
    _trials.append(Trial(tiles))
    try:
        yield _trials[-1]
    finally:
        _trials.pop()


def tuned(
    backend: str,
    arch: str,
    problem: Problem,
    tiles: Tiles,
    fault: Callable[[str, Problem, Tiles], str | None],
) -> Tiles:
    """The table's tiles for this problem, if it has any, or else `tiles`."""
    key = Key.of(backend, arch, problem)
    if path := os.environ.get(TABLE_VARIABLE):
        from moe_plugin.backends.gpu.tile_table import complaints, read_table, replaced

        table = read_table(Path(path).expanduser())
        if key in table:
            with complaints(path, f"entry {[*table].index(key) + 1}"):
                tiles = replaced(tiles, table[key])
                if reason := fault(arch, problem, tiles):
                    raise ValueError(reason)
        else:
            logger.info("%s has no tiles for %s, so the built-in ones apply", path, key)
    if _trials:
        _trials[-1].key = key
        tiles = _trials[-1].tiles = _trials[-1].tiles or tiles
    return tiles
