"""Reads a run's metrics.jsonl as curves of a bounded number of points, however long the run."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from moe_plugin.errors import SettingError, or_refuse

MAX_POINTS = 1000

# Each key that is read, and how many dimensions its value has.
_KEYS = {"loss": 0, "validation_loss": 0, "max_expert_load": 0, "expert_load": 1}


class Curve(NamedTuple):
    """A point sums up neighbouring steps, and keeps their extremes so that no spike is lost."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_curves(path: Path) -> dict[str, Curve]:
    """A curve for each key that has a value."""
    points, remedy = defaultdict(list), "name a run's training.output_dir"
    with or_refuse(f"{path} cannot be read", remedy), path.open("rb") as file:
        steps_per_point = math.ceil(sum(1 for _ in file) / MAX_POINTS)
        file.seek(0)
        records = _records(path, file)
        while group := list(itertools.islice(records, steps_per_point)):
            for key in _KEYS:
                if measured := [record for record in group if key in record]:
                    points[key].append(_point(measured, key))
    if not points:
        raise SettingError(f"{path} has no steps yet; wait for the first.")
    return {key: Curve(*map(np.array, zip(*points[key], strict=True))) for key in points}


def _point(records: list[dict[str, Any]], key: str) -> tuple[Any, ...]:
    values = np.array([record[key] for record in records])
    step = np.mean([record["step"] for record in records])
    return step, values.mean(axis=0), values.min(axis=0), values.max(axis=0)


def _records(path: Path, file: BinaryIO) -> Iterator[dict[str, Any]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for line_number, line in enumerate(file, start=1):
        try:
            if line.strip():
                yield _parse(line, shapes)
        except (ValueError, TypeError, KeyError) as error:
            if not line.endswith(b"\n"):
                return  # a live run is still writing it
            raise SettingError(
                f"{path}, line {line_number} is not the metrics of a step; remove it."
            ) from error


def _parse(line: bytes, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    metrics = json.loads(line)
    record: dict[str, Any] = {"step": float(metrics["step"])}
    for key, dimensions in _KEYS.items():
        value = np.array(metrics.get(key), dtype=float)  # null and a missing key are NaN
        if value.size and np.isfinite(value).all():
            if value.ndim != dimensions or shapes.setdefault(key, value.shape) != value.shape:
                raise ValueError(f"{key} has the wrong shape")
            record[key] = value
    return record
