"""Triton's interpreter runs its programs one by one, always in the same order."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def programs_reversed(active=True):
    """Last program first. Results then differ wherever they hang on which of two is earlier."""
    if not active:
        yield
        return
    from triton.runtime.interpreter import InterpreterBuilder

    place = InterpreterBuilder.set_grid_idx

    def mirrored(builder, *index):
        place(builder, *(size - 1 - i for size, i in zip(builder.grid_dim, index, strict=True)))

    with mock.patch.object(InterpreterBuilder, "set_grid_idx", mirrored):
        yield
