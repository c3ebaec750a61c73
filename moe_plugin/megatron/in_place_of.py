"""A callable in a model config that is saved as the one that it replaced.

A checkpoint's run_config.yaml names each callable in the config, and the loaders of Megatron and
Megatron-Bridge refuse names outside their own packages. The plugin changes no checkpoint key, so
the original is all that a loader needs.
"""

import functools
from collections.abc import Callable
from typing import Any, Self


class InPlaceOf(functools.partial):
    """To Megatron's serialiser and to `inspect.signature`, a partial of the original."""

    def calling(self, replacement: Callable) -> Self:
        self._replacement = replacement
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{self._replacement!r} in place of {self.original!r}"

    @property
    def original(self) -> Callable:
        bound = self.args or self.keywords
        return functools.partial(self.func, *self.args, **self.keywords) if bound else self.func

    def to_cfg_dict(self) -> Callable:
        """What Megatron-Bridge saves."""
        return self.original
