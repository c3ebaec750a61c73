"""Makes the plan of a custom op into a constant of the compiler's graph."""

import json

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moe_plugin.backends.activation import Activation
from moe_plugin.backends.interface import Weights
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.functional.inputs import compute_dtype, dtype_source
from moe_plugin.functional.ops import Plan


def plan_for(choice: EngineChoice, batch: Batch, weights: Weights) -> tuple[str, bool, bool]:
    """Return the plan's text, and its engine's `traceable` and `counts_on_device`."""
    is_routed = isinstance(batch.assignment, Routing)
    fields = (
        choice.sizes,
        [getattr(choice.activation, name) for name in Activation.__dataclass_fields__],
        choice.needs,
        choice.ranks,
        () if choice.storage is None else choice.storage,
        (choice.backend, choice.fp8, choice.interleave),
        (is_routed, getattr(batch.assignment, "top_k", None)),
    )
    device, dtype = weights.first.device, compute_dtype(dtype_source(batch, weights))
    return _plan(*(tuple(_fixed(value) for value in each) for each in fields), device, dtype)


def _fixed(value: object) -> object:
    """Under `dynamic=True`, the compiler makes a module's numbers symbolic."""
    return value if value is None or isinstance(value, str | bool) else guard_scalar(value)  # type: ignore[arg-type]


@torch.compiler.assume_constant_result
def _plan(*arguments: object) -> tuple[str, bool, bool]:
    """The compiler can pass only plain values to a function that it does not trace."""
    text = json.dumps(arguments, default=str)
    engine = Plan.parse(text).engine
    return text, engine.traceable, engine.counts_on_device
