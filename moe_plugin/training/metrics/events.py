"""Metrics as TensorBoard's event files hold them.

`SummaryWriter` would write from a thread, which loses steps to a kill and can hang on a full disk.
"""

# mypy: disable-error-code=import-untyped

import io
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def new_file(folder: Path) -> Path:
    """One for each start. TensorBoard reads them in the order of their names."""
    return folder / f"events.out.tfevents.{time.time():.6f}"


def start_events(step: int) -> bytes:
    """These make TensorBoard forget what earlier files hold from this step on."""
    start = SessionLog(status=SessionLog.START)
    return _record(step, file_version="brain.Event:2") + _record(step, session_log=start)


def step_event(metrics: dict[str, Any]) -> bytes:
    summary = Summary()
    for name, value in metrics.items():
        if isinstance(value, list):
            summary.value.add(tag=name, histo=_bucket_each(value))
        elif name != "step" and value is not None:
            summary.value.add(tag=name, simple_value=value)
    return _record(metrics["step"], summary=summary)


def _bucket_each(shares: list[float]) -> HistogramProto:
    limits = [index + 0.5 for index in range(len(shares))]
    return HistogramProto(min=-0.5, max=limits[-1], num=1, bucket_limit=limits, bucket=shares)


def _record(step: int, **fields: Any) -> bytes:
    buffer = io.BytesIO()
    RecordWriter(buffer).write(
        Event(wall_time=time.time(), step=step, **fields).SerializeToString()
    )
    return buffer.getvalue()
