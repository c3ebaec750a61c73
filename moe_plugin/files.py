"""Writing that neither a kill nor a power cut can leave half done."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moe_plugin.errors import RunError


@contextlib.contextmanager
def staged(*paths: Path, overwrite: bool = True) -> Iterator[list[Path]]:
    """Yield a draft's path for each of `paths`, which are files or folders with one parent.

    When the block ends, the drafts are synced to the disk and renamed to `paths`, in that order.
    An error removes them. A kill leaves them in a folder `NAME.*.partial` beside the first path.
    """
    first = paths[0]
    with tempfile.TemporaryDirectory(".partial", f"{first.name}.", first.parent) as scratch:
        drafts = [Path(scratch, path.name) for path in paths]
        yield drafts
        sync(*Path(scratch).rglob("*"))
        for path in paths:
            if not overwrite and os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        for draft, path in zip(drafts, paths, strict=True):
            rename(draft, path)


def replace_file(path: Path, content: bytes) -> None:
    with staged(path) as [draft]:
        draft.write_bytes(content)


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
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync.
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
