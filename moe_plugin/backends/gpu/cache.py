"""A folder of results that are slow to make: compiled kernels, and verdicts on devices.

It needs no lock, so any number of ranks can share it on any file system. An entry appears whole,
by a rename, and carries its own checksum. Whatever goes wrong, the result is simply made again.
"""

import functools
import hashlib
import os
from pathlib import Path

from moe_plugin.files import replace_file
from moe_plugin.notices import say_once

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("MOE_PLUGIN_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moe_plugin")


def entry_name(label: str, *inputs: object) -> str:
    """A file name that changes with any of the inputs that the result depends on."""
    return f"{label}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"


@functools.cache
def digest_of_sources(sources: Path) -> str:
    files = sorted(path for path in sources.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(repr([path.read_bytes() for path in files]).encode()).hexdigest()


def read(name: str) -> bytes | None:
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == _checksum(name, content) else None


def write(name: str, content: bytes) -> bool:
    """Return whether it could be stored."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        replace_file(folder() / name, _checksum(name, content) + content)
    except OSError as error:
        say_once(
            f"The kernel cache {folder()} cannot be written ({error.strerror}), so every start "
            "repeats its work. Set MOE_PLUGIN_CACHE to a folder that can."
        )
        return False
    return True


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
