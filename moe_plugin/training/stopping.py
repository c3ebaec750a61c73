"""Turns SIGTERM and Ctrl-C into a request to save and stop after the step under way."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def stop_on_signal() -> Iterator[set[int]]:
    """Yield the signals that this rank receives. The ranks must agree before any acts on one."""
    received: set[int] = set()

    def request(number: int, _: FrameType | None) -> None:
        received.add(number)
        # A second Ctrl-C means at once. A second SIGTERM does not: Slurm and the launcher each
        # send one.
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = {number: signal.signal(number, request) for number in _SIGNALS}
    for number in _SIGNALS:
        signal.siginterrupt(number, False)  # native code may not retry an interrupted call
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
