"""Things that go wrong in a run, brought about from inside one of its ranks."""

import os
import re
import resource
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.ranks import on_mortal_ranks
from tests.support.training import train_here

_CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate")


def ending_here(folder, *overrides, mishap=None, **options):
    from torch import distributed

    from moe_plugin.errors import RunError, SettingError

    if mishap and distributed.get_rank() == mishap.rank:
        mishap.arm()
    try:
        train_here(folder, *overrides, **options)
    except (RunError, SettingError) as error:
        return str(error)
    distributed.barrier()
    return None


def endings(ranks, folder, *overrides, **options):
    """For each rank: None if it ended well, its error's message, or the signal that killed it."""
    return on_mortal_ranks(ranks, ending_here, folder, *overrides, **options)


@dataclass
class AtFileChange:
    """Strikes just before the system call of the `nth` change that matches, such as `open PATH`."""

    pattern: str
    nth: int = 1
    rank: int = 0

    def arm(self):
        sys.addaudithook(self._watch)

    def _watch(self, event, arguments):
        if event == "open" and isinstance(arguments[0], bytes):  # as TensorBoard names its files
            arguments = (os.fsdecode(arguments[0]), *arguments[1:])
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and re.search(self.pattern, f"{event} {arguments[0]}"):
            self.nth -= 1
            if self.nth == 0:
                self.strike(event, arguments)


class Kill(AtFileChange):
    def strike(self, event, arguments):
        if event == "open" and not isinstance(arguments[0], int):
            os.open(arguments[0], arguments[2])  # the worst moment: the file is there, and empty
        os.killpg(0, signal.SIGKILL)  # each rank leads a group of its own


class Terminate(AtFileChange):
    def strike(self, *_):
        os.killpg(0, signal.SIGTERM)


class FullDisk(AtFileChange):
    def strike(self, _, arguments):
        """The kernel answers each write to this device with ENOSPC."""
        if os.path.exists(path := arguments[0]):
            os.rename(path, f"{path}.aside")
        os.symlink("/dev/full", path)
        tempfile.TemporaryFile = lambda **_: Path("/dev/full").open("wb")  # noqa: SIM115


class FileSizeLimit(AtFileChange):
    def strike(self, *_):
        """Unlike `FullDisk`, this lets a write go part of the way."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@dataclass
class SignalInStep:
    """A `prepare` that sends a rank a signal in the middle of a step."""

    number: signal.Signals
    step: int
    rank: int

    def __call__(self, run):
        from torch import distributed

        def send(*_):
            if (run.progress.step + 1, distributed.get_rank()) == (self.step, self.rank):
                hook.remove()
                os.kill(os.getpid(), self.number)

        hook = run.model[0].register_forward_hook(send)
