"""Replaces a backend's built-in tiles with those that `moe-plugin bench --tune` measured.

A backend takes part through its `tiles` module. That defines a NamedTuple with a frozen dataclass
for each kernel, a `tiles_for` that passes its choice through `tuned`, and the `candidates` and
`fault` functions that the sweep calls.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ConfigDict, TypeAdapter

from moe_plugin.backends.gpu.tile_table import TABLE_VARIABLE, Key, read_table, table_errors
from moe_plugin.backends.interface import Problem

logger = logging.getLogger(__name__)

Tiles = TypeVar("Tiles", bound=NamedTuple)


@dataclasses.dataclass
class Trial:
    """The tiles that a backend must load with or, if they start as None, those that it chose."""

    tiles: Any = None
    key: Key | None = None  # It stays None if the backend has no tiles.


_trials: list[Trial] = []


@contextlib.contextmanager
def trial(tiles: tuple[Any, ...] | None = None) -> Iterator[Trial]:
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
    why_unusable: Callable[[str, Problem, Tiles], str | None],
) -> Tiles:
    """The table's tiles for this problem, if it has any, or else `tiles`."""
    key = Key.model_construct(
        backend=backend,
        arch=arch,
        num_experts=problem.num_experts,
        hidden_size=problem.hidden_size,
        ffn_hidden_size=problem.ffn_hidden_size,
        activation=problem.activation.name,
        dtype=str(problem.dtype).removeprefix("torch."),
    )
    if path := os.environ.get(TABLE_VARIABLE):
        if (changes := read_table(Path(path).expanduser()).get(key)) is None:
            logger.info("%s has no tiles for %s, so the built-in ones apply", path, key)
        else:
            merged = {k: vars(tile) | changes.get(k, {}) for k, tile in tiles._asdict().items()}
            with table_errors(f"{path}, in the entry for {key}"):
                schema = TypeAdapter(type(tiles), config=ConfigDict(extra="forbid"))
                tiles = schema.validate_python(changes | merged)
                if reason := why_unusable(arch, problem, tiles):
                    raise ValueError(reason)
    if _trials:
        _trials[-1].key = key
        tiles = _trials[-1].tiles = _trials[-1].tiles or tiles
    return tiles
