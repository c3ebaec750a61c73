"""Reports each step to `metrics.jsonl`, to TensorBoard and to the screen, from the first rank."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from moe_plugin.files import sync, writing
from moe_plugin.training import ranks
from moe_plugin.training.metrics import events
from moe_plugin.training.metrics.screen import screen

Metrics = dict[str, Any]


class Reporter(contextlib.ExitStack):
    """Files are opened anew for each step, so that they can be read as the run goes."""

    def __init__(self, folder: Path, done: int, steps: int) -> None:
        super().__init__()
        self.lines, self._events = folder / "metrics.jsonl", events.new_file(folder / "tensorboard")
        ranks.on_first(lambda: self._resume(done, steps))

    def report(self, metrics: Metrics) -> None:
        if ranks.is_first_rank():
            _append(self.lines, f"{json.dumps(metrics, allow_nan=False)}\n".encode())
            _append(self._events, events.step_event(metrics))
            self._show(metrics)

    def sync(self) -> None:
        """Before a checkpoint: the steps that it covers will never be reported again."""
        if ranks.is_first_rank():
            with writing(self.lines):
                sync(self.lines, self._events, self.lines.parent)

    def _resume(self, done: int, steps: int) -> None:
        with writing(self.lines), self.lines.open("ab+") as file:
            _cut_after(file, done, self.lines.with_name("dropped_metrics.log"))
        with writing(self._events):
            self._events.parent.mkdir(exist_ok=True)
        _append(self._events, events.start_events(done + 1))
        self._show = self.enter_context(screen(done, steps))


def last_step(folder: Path) -> int:
    """The furthest that any start has reported."""
    with contextlib.suppress(OSError), (folder / "metrics.jsonl").open("rb") as file:
        return max(map(_step_of, file), default=0)
    return 0


def _step_of(line: bytes) -> int:
    """0 for a line that is torn."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, LookupError, TypeError):
        return 0


def _append(path: Path, data: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(data)


def _cut_after(file: BinaryIO, done: int, dropped: Path) -> None:
    """Later steps are about to be repeated, so their lines move to `dropped`, torn or not."""
    file.seek(0)
    end, ending = 0, b"\n"
    for line in file:
        if 0 < _step_of(line) <= done:
            end, ending = file.tell(), line[-1:]
    file.seek(end)
    if rest := file.read():
        _append(dropped, rest.rstrip(b"\n") + b"\n")
    file.truncate(end)
    if ending != b"\n":
        file.seek(0, os.SEEK_END)
        file.write(b"\n")
