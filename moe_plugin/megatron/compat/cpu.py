"""Lets Megatron-Core 0.16 to 0.21 train on a machine with no GPU, over gloo.

Megatron names CUDA throughout. This points those names at the CPU, process-wide and for good.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel import random
from torch import Tensor, distributed

from moe_plugin.megatron.compat.registry import Scope, apply_patches, assign, wrap

_CPU = torch.device("cpu")
_replace = functools.partial(assign, Scope.CPU)


@functools.cache
def run_megatron_on_cpu() -> None:
    if torch.cuda.is_available():
        raise RuntimeError("CPU mode is for machines with no GPU; set CUDA_VISIBLE_DEVICES=''.")
    # `with torch.device(...)` lists the factories on its first use, and must find the real ones.
    with _CPU:
        torch.empty(0)
    apply_patches(Scope.CPU)
    logging.getLogger(random.__name__).addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()  # they are one now
    )
    # Megatron's fused elementwise functions would compile for minutes.
    torch.compiler.set_stance("force_eager")


def _do_nothing(*_: object) -> None:
    pass


# Not a `TorchFunctionMode`, which would slow every operation, and is off during backward.
def _cuda_means_cpu(factory: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
    """Megatron creates tensors with `device="cuda"`."""
    if str(kwargs.get("device")).startswith("cuda"):
        kwargs["device"] = _CPU
    return factory(*args, **kwargs)


for _factory in ("arange", "empty", "full", "ones", "tensor", "zeros"):
    wrap(Scope.CPU, torch, _factory)(_cuda_means_cpu)


@wrap(Scope.CPU, Tensor, "type")
def _type_named_as_on_cuda(type_of: Callable, *args: Any, **kwargs: Any) -> Any:
    """The optimizers compare a tensor's type with the names of CUDA's types."""
    result = type_of(*args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


class _TorchWithOneDevice:
    def __getattr__(self, name: str) -> Any:
        return (lambda *_: _CPU) if name == "device" else getattr(torch, name)


for _module in (rotary_pos_embedding, schedules):
    _replace(_module, 'From 0.21 it calls torch.device("cuda", ...).', torch=_TorchWithOneDevice())
_replace(torch.cuda, "The CPU is the only device.", current_device=lambda: _CPU)
_replace(Tensor, "Tensors stay there.", cuda=lambda t, *_, **__: t, record_stream=_do_nothing)
_replace(torch.cuda.nvtx, "There is no profiler.", range_push=_do_nothing, range_pop=_do_nothing)

for _module in (torch.cuda, torch.cuda.random):
    _replace(
        _module,
        "The CPU's generator takes the place of the GPU's.",
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
_replace(
    random,
    "Megatron's own setter would do nothing, and tensor-parallel ranks would draw alike.",
    _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
)


class _Finished:
    """A stream or an event."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _done(self, *args: Any, **kwargs: Any) -> "_Finished":
        return self

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    wait = wait_event = wait_stream = record = record_event = synchronize = _done


_STREAM = _Finished()
_replace(
    torch.cuda,
    "On the CPU, all work is done by the time that it is issued.",
    Stream=_Finished,
    Event=_Finished,
    current_stream=lambda *_, **__: _STREAM,
    stream=lambda _: contextlib.nullcontext(),
    synchronize=_do_nothing,
    is_current_stream_capturing=lambda: False,
)


@wrap(Scope.CPU, distributed, "all_to_all_single")
def _split_by_lists(
    exchange: Callable,
    output: Tensor,
    input: Tensor,
    output_split_sizes: Any = None,
    input_split_sizes: Any = None,
    **kwargs: Any,
) -> Any:
    """Megatron gives the sizes as arrays, and gloo needs lists of integers."""
    sizes = (output_split_sizes, input_split_sizes)
    lists = (None if each is None else [int(size) for size in each] for each in sizes)
    return exchange(output, input, *lists, **kwargs)


@wrap(Scope.CPU, distributed, "all_gather")
def _gather_uneven(
    gather: Callable, outputs: list[Tensor], tensor: Tensor, group: Any = None, **kwargs: Any
) -> Any:
    """Gloo gathers only tensors that all have the same shape."""
    if all(output.shape == tensor.shape for output in outputs):
        return gather(outputs, tensor, group, **kwargs)
    outputs[distributed.get_rank(group)].copy_(tensor)
    for rank, output in enumerate(outputs):
        distributed.broadcast(output, group=group, group_src=rank)
    return None
