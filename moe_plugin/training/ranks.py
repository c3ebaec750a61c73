"""Starts and ends the process groups, seeds each rank, and lets the ranks agree."""

import contextlib
import ctypes
import datetime
import os
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from torch import Tensor, distributed

from moe_plugin.errors import RunError, SettingError
from moe_plugin.megatron.compat.cpu import run_megatron_on_cpu
from moe_plugin.training.config.layout import check_ranks

Item = TypeVar("Item")
Result = TypeVar("Result")

# That of Megatron's own groups. NCCL's 10 minutes are too few to index a large corpus in.
_TIMEOUT = datetime.timedelta(minutes=30)
# gloo, and NCCL's watchdog, raise plain RuntimeErrors.
_LOST_CONTACT = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting|remote process exited"
)
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def world() -> Iterator[None]:
    """Join the ranks that torchrun started, or be the only one: NCCL on GPUs, otherwise gloo."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    else:
        run_megatron_on_cpu()
    if distributed.is_torchelastic_launched():
        # Die with the launcher. An orphan would keep its GPU, and the run folder's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if "RANK" in os.environ:
        distributed.init_process_group(backend, timeout=_TIMEOUT)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield
    # Not after an error: the other ranks may be in a collective, and this would wait for them.
    distributed.destroy_process_group()


def divide_ranks(config: TransformerConfig, **options: Any) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=config.tensor_model_parallel_size,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=config.virtual_pipeline_model_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        **options,
    )


@contextlib.contextmanager
def model_parallel(config: TransformerConfig) -> Iterator[None]:
    check_ranks(config, distributed.get_world_size())
    divide_ranks(config)
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, RunError) or not (cause := lost_contact(error)):
            raise
        raise RunError(
            f"Another rank has died or hangs ({cause}); its own output or the launcher's says why. "
            "Start again to resume from the last whole checkpoint."
        ) from error
    finally:
        parallel_state.destroy_model_parallel()


def seed_step(seed: int, step: int) -> None:
    """Seed from the step (0 for initialisation), so that a resumed run needs no saved generator."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    derived = int(np.random.SeedSequence([seed, step, stage]).generate_state(1)[0])
    torch.default_generator.manual_seed(derived)
    model_parallel_cuda_manual_seed(derived)


def is_first_rank() -> bool:
    return distributed.get_rank() == 0


def lost_contact(error: BaseException) -> str | None:
    """The backend's words, if the error means that a rank is gone."""
    found = _LOST_CONTACT.search(str(error))
    return found[0] if found else None


# What follows is collective: every rank calls it, and all get the same result or the same error.
# The functions handed to it must hold no collective of their own.


def on_each(function: Callable[[], Result]) -> list[Result]:
    outcome: Result | Exception
    try:
        outcome = function()
    except (SettingError, RunError) as error:
        outcome = error
    outcomes: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(outcomes, outcome)
    for each in outcomes:
        if isinstance(each, Exception):
            raise each
    return outcomes


def on_first(function: Callable[[], Result]) -> Result:
    results: list[Any] = on_each(lambda: function() if is_first_rank() else None)
    return results[0]


def share_out(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The function of each item, worked out by one rank."""
    rank, size = distributed.get_rank(), distributed.get_world_size()
    shares = on_each(lambda: [function(item) for item in items[rank::size]])
    return [shares[index % size][index // size] for index in range(len(items))]


def raise_any(error: Exception | None) -> None:
    on_each(lambda: error)


def sums(*tensors: Tensor) -> list[Tensor]:
    """Each summed over the ranks, on the host, for one all-reduce and one wait for the device."""
    device = torch.cuda.current_device()
    flat = torch.cat([t.to(device, torch.float64, non_blocking=True).flatten() for t in tensors])
    distributed.all_reduce(flat)
    parts = flat.cpu().split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
