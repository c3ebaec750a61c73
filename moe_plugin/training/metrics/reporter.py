"""Reports each step to `metrics.jsonl`, to TensorBoard and to the screen, from the first rank."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from torch.utils.tensorboard import SummaryWriter

from moe_plugin.files import sync, writing
from moe_plugin.training import ranks
from moe_plugin.training.metrics.screen import screen

Metrics = dict[str, Any]


class Reporter(contextlib.ExitStack):
    def __init__(self, folder: Path, done: int, steps: int) -> None:
        super().__init__()
        self.lines, self._events = folder / "metrics.jsonl", folder / "tensorboard"
        ranks.on_first(lambda: self._resume(done, steps))

    def report(self, metrics: Metrics) -> None:
        if ranks.is_first_rank():
            _append(self.lines, f"{json.dumps(metrics, allow_nan=False)}\n".encode())
            with writing(self._events):
                _add_to_tensorboard(self._writer, **metrics)
            self._show(metrics)

    def sync(self) -> None:
        """Call this before a checkpoint, as the steps that it covers are never reported again."""
        if ranks.is_first_rank():
            with writing(self._events):
                self._writer.flush()
                sync(*self._events.iterdir())
            with writing(self.lines):
                sync(self.lines, self.lines.parent)

    def _resume(self, done: int, steps: int) -> None:
        with writing(self.lines), self.lines.open("ab+") as file:
            _cut_after(file, done, self.lines.with_name("dropped_metrics.log"))
        with writing(self._events):
            self._writer = SummaryWriter(str(self._events), purge_step=done + 1)
        self.callback(writing(self._events)(self._writer.close))
        self._show = self.enter_context(screen(done, steps))


def _add_to_tensorboard(writer: SummaryWriter, step: int, **metrics: Any) -> None:
    for name, value in metrics.items():
        if isinstance(value, list):  # Each expert's share gets a bucket of its own.
            limits = [index + 0.5 for index in range(len(value))]
            writer.add_histogram_raw(name, -0.5, limits[-1], 1, 0, 0, limits, value, step)
        elif value is not None:
            writer.add_scalar(name, value, step)


def last_step(folder: Path) -> int:
    """The highest step in the run's metrics."""
    with contextlib.suppress(OSError), (folder / "metrics.jsonl").open("rb") as file:
        return max(map(_step_of, file), default=0)
    return 0


def _step_of(line: bytes) -> int:
    """A line that was only partly written counts as step 0."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, LookupError, TypeError):
        return 0


def _append(path: Path, data: bytes) -> None:
    """The file is opened anew each time, so that it can be read while the run goes on."""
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
