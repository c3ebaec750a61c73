"""Writing that neither a kill nor a power cut can leave half done."""

import contextlib
import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from moe_plugin.errors import RunError


def replace_file(path: Path, content: bytes, contested: bool = False) -> None:
    """`contested` if others may write it too. If not, the next call clears a kill's litter."""
    partial = path.with_name(f"{path.name}{f'.{uuid.uuid4().hex}' * contested}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        rename(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def rename(source: Path, target: Path) -> None:
    """Sync the source first, or its new name may reach the disk before its contents do."""
    source.replace(target)
    sync(target.parent)


def sync(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of names, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the system's refusal, such as a full disk, however a library has wrapped it."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if (refusal := system_error(error)) is None:
            raise
        reason = refusal.strerror or _probe(path) or refusal
        raise RunError(
            f"Cannot write {path}: {reason}. Put that right and start again; the run resumes from "
            "its last whole checkpoint."
        ) from error


def system_error(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def _probe(path: Path) -> str | None:
    """NumPy's, PyTorch's and Megatron's writers may lose the system's reason. Ask for it again."""
    try:
        with tempfile.TemporaryFile(dir=path.parent) as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return error.strerror
    return None
