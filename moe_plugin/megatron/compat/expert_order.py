"""Makes Megatron refuse flat optimizer state that its own experts would load scrambled.

A flat format does not record the order of its parameters, but it does record the buffers' sizes,
and Megatron asserts that they are the job's own. Where the fused experts' order differs from that
of the experts that they replace, a note is saved among those sizes. Only a job with the fused
experts takes it out again. Any other fails the assertion, whose message shows the note.
"""

from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.optimizer import DistributedOptimizer

from moe_plugin.megatron.compat.registry import Scope, wrap
from moe_plugin.megatron.flat_optimizer import FlatOptimizerGuard

# Checkpoints hold this text, so loading recognises it by its type and not by its words.
_NOTE = (
    "This optimizer state is in the order of moe_plugin's experts. Save it once more with the "
    "plugin and --dist-ckpt-optim-fully-reshardable, or pass --no-load-optim."
)
_SIZES = "per_bucket_numel_unpadded"


def _guards(optimizer: DistributedOptimizer) -> list[FlatOptimizerGuard]:
    modules = (module for chunk in optimizer.model_chunks for module in chunk.modules())
    return [module._flat_optimizer for module in modules if hasattr(module, "_flat_optimizer")]


def _is_reordered(optimizer: DistributedOptimizer) -> bool:
    return any(guard.reorders for guard in _guards(optimizer))


@wrap(Scope.ANY_JOB, DistributedOptimizer, "get_parameter_state_dp_reshardable", when=_is_reordered)
def _add_note(get: Callable, optimizer: DistributedOptimizer) -> dict:
    """SequentialMLP would load `dp_reshardable` state scrambled."""
    state = get(optimizer)
    return state | {_SIZES: [*state[_SIZES], _NOTE]}


@wrap(Scope.ANY_JOB, DistributedOptimizer, "load_parameter_state_from_dp_reshardable", when=_guards)
def _drop_note(load: Callable, optimizer: DistributedOptimizer, state: dict) -> None:
    """The fused experts can load `dp_reshardable` state that has the note."""
    if _SIZES in state:
        state[_SIZES] = [size for size in state[_SIZES] if not isinstance(size, str)]
    load(optimizer, state)


def _gathered_buffers(state: dict | None) -> Iterator[dict[str, Any]]:
    """Only the first data-parallel rank has any state."""
    for index, by_dtype in (state or {}).items():
        if isinstance(index, int):
            yield from by_dtype.values()


@wrap(Scope.ANY_JOB, DistributedOptimizer, "get_parameter_state_dp_zero", when=_is_reordered)
def _add_gathered_note(get: Callable, *args: Any, **kwargs: Any) -> dict | None:
    """SequentialMLP would load `dp_zero_gather_scatter` state scrambled."""
    state = get(*args, **kwargs)
    for buffer in _gathered_buffers(state):
        buffer["numel_unpadded"] = (buffer["numel_unpadded"], _NOTE)
    return state


@wrap(Scope.ANY_JOB, DistributedOptimizer, "load_parameter_state_from_dp_zero", when=_guards)
def _drop_gathered_note(load: Callable, optimizer: object, state: dict | None, **kw: Any) -> None:
    """The fused experts can load `dp_zero_gather_scatter` state that has the note."""
    for buffer in _gathered_buffers(state):
        if isinstance(size := buffer.get("numel_unpadded"), tuple):
            buffer["numel_unpadded"] = size[0]
    load(optimizer, state, **kw)
