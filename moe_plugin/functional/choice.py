"""What an owner of weights says about its experts, so that an engine can be chosen."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends import Needs, engine_for, environment
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.engine import Engine
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.storage import Storage
from moe_plugin.functional.inputs import compute_dtype


class EngineChoice(NamedTuple):
    """Everything but the device and the dtype, which can change from one call to the next."""

    backend: str
    sizes: tuple[int, ...]  # E, H and F
    activation: Activation
    needs: Needs
    fp8: str | None = None
    interleave: int | None = None
    ranks: tuple[int, int] = (0, 0)
    storage: Storage | None = None

    def engine_for(self, weight: Tensor) -> Engine:
        return self.engine_on(weight.device, compute_dtype(weight))

    def engine_on(self, device: torch.device, dtype: torch.dtype) -> Engine:
        return engine_for(self.backend, self.problem_on(device, dtype), self.needs)

    def problem_on(self, device: torch.device, dtype: torch.dtype) -> Problem:
        (experts, hidden, width), recipe = self.sizes, Recipe.named(self.fp8)
        options = recipe, self.interleave, self.ranks, self.storage
        return Problem(experts, hidden, width, self.activation, dtype, device, *options)


class EngineMemo:
    """Remembers one layer's engine, since checking for changes is quicker than a new lookup."""

    def __init__(self) -> None:
        self._found: tuple[object, Engine] | None = None  # with all that decided it

    @property
    def last(self) -> Engine | None:
        return None if self._found is None else self._found[1]

    def for_call(self, choice: EngineChoice, weight: Tensor) -> Engine:
        reasons = choice, weight.device, compute_dtype(weight), environment()
        found = self._found
        # An engine that is not deterministic has to give way once determinism is asked for.
        if found is None or found[0] != reasons or not found[1].deterministic:
            found = self._found = reasons, choice.engine_for(weight)
        return found[1]
