"""Claims a run folder, so that two jobs never write to one."""

import contextlib
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from moe_plugin.errors import SettingError
from moe_plugin.files import writing
from moe_plugin.training import ranks

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The first rank holds a lock, which the system lifts however that process ends."""
    lock = folder / "lock"
    with contextlib.ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(_locked(lock)))
        if not all(ranks.on_each(lock.exists)):
            raise SettingError(
                f"training.output_dir={folder} is not the same folder on every node; put it on a "
                "file system that they share."
            )
        yield


@contextlib.contextmanager
def _locked(lock: Path) -> Iterator[None]:
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        file = lock.open("ab+", buffering=0)
    except OSError as error:
        raise SettingError(
            f"training.output_dir={lock.parent} is unusable ({error.strerror}); name another."
        ) from error
    with file:
        try:
            # Unlike `flock`'s, this lock does not pass to the processes that Megatron forks.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            file.seek(0)
            holder = file.read().decode(errors="replace").strip() or "another job"
            raise SettingError(
                f"training.output_dir={lock.parent} is in use by {holder}; stop that job, or name "
                "another folder."
            ) from error
        except OSError as error:
            logger.warning("cannot lock %s (%s): start only one job there", lock, error.strerror)
        with writing(lock):
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield
