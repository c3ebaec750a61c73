"""Errors that a user can act on."""

import contextlib
import difflib
from collections.abc import Collection, Iterator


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


@contextlib.contextmanager
def or_refuse(failure: str, remedy: str = "check the path and its permissions") -> Iterator[None]:
    """Turn an error of the system into a message with its reason."""
    try:
        yield
    except OSError as error:
        raise SettingError(f"{failure}: {error.strerror}; {remedy}.") from error


def first_line(error: BaseException) -> str:
    """Without its full stop, to be quoted within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def quoted(error: Exception) -> str:
    """On one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def nearest(word: str, known: Collection[str]) -> str | None:
    """The known word that a misspelt one most likely stands for."""
    return next(iter(difflib.get_close_matches(word, known, n=1)), None)
