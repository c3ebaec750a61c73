"""Errors that a user can act on."""

import difflib
from collections.abc import Collection


class SettingError(ValueError):
    """A wrong or unsupported setting. The command line prints it without a traceback."""


class RunError(RuntimeError):
    """A run cannot go on, for a known cause. It too is printed without a traceback."""


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        options = ", ".join(map(repr, choices))
        raise SettingError(f"{name}={value!r} is not supported; use one of {options}.")


def require_positive_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise SettingError(f"{name}={value!r} is not valid; use a positive integer.")


def quoted(error: Exception) -> str:
    """On one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def nearest(word: str, known: Collection[str]) -> str | None:
    """The known word that a misspelt one most likely stands for."""
    return next(iter(difflib.get_close_matches(word, known, n=1)), None)
