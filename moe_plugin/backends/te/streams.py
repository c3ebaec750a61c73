"""Keeps TE's grouped GEMMs on different streams from running at once.

They share workspaces on each device, so a delayed wgrad on a side stream and another layer's GEMM
would overwrite each other's tables of pointers.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_plugin.backends.gpu.capture import is_capturing

_last_use: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.Event]] = {}


@contextlib.contextmanager
def in_turn(rows: Tensor) -> Iterator[None]:
    """On the device of the rows, after the last such block. Other work can still overlap."""
    with torch.cuda.device_of(rows):
        if (stream := _stream_to_order(rows.device)) is None:
            yield
            return
        if (last := _last_use.get(rows.device)) and last[0] != stream:
            stream.wait_event(last[1])
        yield
        _last_use[rows.device] = stream, stream.record_event()


def _stream_to_order(device: torch.device) -> torch.cuda.Stream | None:
    # A capture cannot wait for an event from outside it.
    if device.type != "cuda" or is_capturing(device):
        return None
    return torch.cuda.current_stream(device)
