"""Makes the plan of a custom op into a constant of the compiler's graph."""

import json

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moe_plugin.backends.activation import Activation
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.functional.ops import Plan


def plan_for(
    choice: EngineChoice,
    device: torch.device,
    dtype: torch.dtype,
    is_routed: bool,
    top_k: int | None,
) -> tuple[str, bool, bool]:
    """Return the plan's text, and its engine's `traceable` and `counts_on_device`."""
    activation = [getattr(choice.activation, name) for name in Activation.__dataclass_fields__]
    fields = (
        choice.sizes,
        activation,
        choice.needs,
        choice.ranks,
        () if choice.storage is None else choice.storage,
        (choice.backend, choice.fp8, choice.interleave),
    )
    return _plan(
        *(tuple(_fixed(value) for value in each) for each in fields),
        device,
        dtype,
        is_routed,
        _fixed(top_k),
    )


def _fixed(value: object) -> object:
    """Under `dynamic=True`, the compiler makes a module's numbers symbolic."""
    return value if value is None or isinstance(value, str | bool) else guard_scalar(value)  # type: ignore[arg-type]


@torch.compiler.assume_constant_result
def _plan(*arguments: object) -> tuple[str, bool, bool]:
    """The compiler can pass only plain values to a function that it does not trace."""
    text = json.dumps(arguments, default=str)
    engine = Plan.parse(text).engine
    return text, engine.traceable, engine.counts_on_device
