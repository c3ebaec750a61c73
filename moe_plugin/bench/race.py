"""Checks each contestant, and then times in turns those that are right."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from moe_plugin.bench.timing import Step, Timed, time_in_turns
from moe_plugin.bench.worker import attempt
from moe_plugin.installed import current_device


class Race:
    """Its entrants are rows of results, each with a `failure` and a `record_step`."""

    def __init__(self, name_of: Callable[[Any], str] = lambda row: row.contestant) -> None:
        self._name_of = name_of
        self._entries: list[tuple[Any, dict[str, Timed]]] = []

    def enter(self, rows: Iterable[Any], qualify: Callable[[Any], dict[str, Step]]) -> "Race":
        """`qualify` raises if a contestant is wrong. It returns its "step", and any parts of it."""

        def admit(row: Any, name: str) -> None:
            self._entries.append((row, {k: Timed(name, step) for k, step in qualify(row).items()}))

        for row in rows:
            row.failure = attempt(name := self._name_of(row), functools.partial(admit, row, name))
        return self

    def run(self, repeats: int) -> list[tuple[Any, dict[str, Timed]]]:
        """Return the rows that finished, with all that was timed for each."""
        device, entries = current_device(), self._entries
        time_in_turns([each for _, timed in entries for each in timed.values()], repeats, device)
        for row, timed in entries:
            row.failure = next((each.failure for each in timed.values() if each.failure), None)
            if row.failure is None:
                row.record_step(timed["step"])
        return [(row, timed) for row, timed in entries if row.failure is None]
