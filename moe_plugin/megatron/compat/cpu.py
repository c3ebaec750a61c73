"""Lets Megatron-Core 0.16 to 0.21 train on a machine with no GPU, over gloo.

Megatron names CUDA throughout. This points those names at the CPU, process-wide and for good.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


@functools.cache
def run_megatron_on_cpu() -> None:
    if torch.cuda.is_available():
        raise RuntimeError("CPU mode is for machines with no GPU; set CUDA_VISIBLE_DEVICES=''.")
    _redirect_devices()
    _redirect_random_state()
    _make_streams_synchronous()
    _adapt_collectives_to_gloo()
    # Megatron's fused elementwise functions would compile for minutes.
    torch.compiler.set_stance("force_eager")


def _cuda_means_cpu(function: Callable) -> Callable:
    # Not a `TorchFunctionMode`: that would slow every operation, and is off during backward.
    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return function(*args, **kwargs)

    return redirected


def _type_named_as_on_cuda(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


class _TorchWithOneDevice:
    """`torch`, for the modules of 0.21 that call `torch.device("cuda", current_device())`."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: _CPU) if name == "device" else getattr(torch, name)


def _redirect_devices() -> None:
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.pipeline_parallel import schedules

    # `with torch.device(...)` lists the factories on its first use, and must find the real ones.
    with _CPU:
        torch.empty(0)
    rotary_pos_embedding.torch = schedules.torch = _TorchWithOneDevice()
    _replace(torch.cuda, current_device=lambda: _CPU, synchronize=lambda *_: None)
    _replace(torch, **{name: _cuda_means_cpu(getattr(torch, name)) for name in _FACTORIES})
    _replace(
        Tensor,
        cuda=lambda tensor, *_, **__: tensor,
        type=_type_named_as_on_cuda,  # the optimizers compare these names
        record_stream=lambda *_: None,
    )


def _redirect_random_state() -> None:
    from megatron.core.tensor_parallel import random

    for module in (torch.cuda, torch.cuda.random):
        _replace(
            module,
            manual_seed=torch.default_generator.manual_seed,
            get_rng_state=lambda *_, **__: torch.get_rng_state(),
        )
    # Megatron's own setter would do nothing, and tensor-parallel ranks would draw alike.
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    logging.getLogger(random.__name__).addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()  # they are one now
    )


class _Finished:
    """A stream or an event. On the CPU, all work is done by the time that it is issued."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _done(self, *args: Any, **kwargs: Any) -> "_Finished":
        return self

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    wait = wait_event = wait_stream = record = record_event = synchronize = _done


def _make_streams_synchronous() -> None:
    stream = _Finished()
    _replace(
        torch.cuda,
        Stream=_Finished,
        Event=_Finished,
        current_stream=lambda *_, **__: stream,
        stream=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
    )
    _replace(torch.cuda.nvtx, range_push=lambda _: None, range_pop=lambda: None)


def _adapt_collectives_to_gloo() -> None:
    all_to_all_single: Callable = distributed.all_to_all_single
    all_gather = distributed.all_gather

    def with_lists(
        output: Tensor,
        input: Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        **kwargs: Any,
    ) -> Any:
        sizes = (output_split_sizes, input_split_sizes)
        lists = (None if each is None else [int(size) for size in each] for each in sizes)
        return all_to_all_single(output, input, *lists, **kwargs)

    def uneven(outputs: list[Tensor], tensor: Tensor, group: Any = None, **kwargs: Any) -> Any:
        if all(output.shape == tensor.shape for output in outputs):
            return all_gather(outputs, tensor, group, **kwargs)
        outputs[distributed.get_rank(group)].copy_(tensor)
        for rank, output in enumerate(outputs):
            distributed.broadcast(output, group=group, group_src=rank)
        return None

    _replace(distributed, all_to_all_single=with_lists, all_gather=uneven)


def _replace(module: object, **names: object) -> None:
    for name, value in names.items():
        setattr(module, name, value)
