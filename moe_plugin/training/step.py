"""One step of training or of validation, through Megatron's own schedule and optimizer."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import Router
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from moe_plugin.errors import SettingError
from moe_plugin.megatron.experts import FusedExperts
from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.training import ranks
from moe_plugin.training.data.samples import Batch

# Megatron's router applies these in eval mode too.
_ROUTER_NOISE = "moe_input_jitter_eps", "moe_router_force_load_balancing", "moe_router_force_biased"


def connect_schedule(
    config: TransformerConfig, model: list[DistributedDataParallel], optimizer: MegatronOptimizer
) -> None:
    """Give the schedules the callbacks that they take from the config."""
    if len(model) > 1 and not torch.cuda.is_available():
        _refuse_batched_sends(config)
    for chunk in model if not config.fp8 else ():  # With FP8, the schedules do this themselves.
        experts = [module for module in chunk.modules() if isinstance(module, FusedExperts)]
        chunk.set_is_first_microbatch = functools.partial(_begin_step, experts)
    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = finalize_model_grads
    if model[0].ddp_config.overlap_grad_reduce:
        no_sync = [chunk.no_sync for chunk in model]
        config.no_sync_func = no_sync if len(model) > 1 else no_sync[0]


def _begin_step(experts: list[FusedExperts]) -> None:
    for each in experts:
        each.is_first_microbatch = True


def _refuse_batched_sends(config: TransformerConfig) -> None:
    """In an interleaved pipeline, gloo mixes up batched sends, or hangs."""
    mixed_up = config.batch_p2p_comm and not megatron_at_least("0.21")
    if config.variable_seq_lengths or mixed_up:
        key = "batch_p2p_comm" if mixed_up else "variable_seq_lengths"
        raise SettingError(f"model.{key}=True cannot interleave a pipeline on the CPU; unset it.")


def update(
    model: list[DistributedDataParallel], optimizer: MegatronOptimizer, batches: list[Batch]
) -> tuple[Tensor, float | None]:
    """Take a step. Return this rank's loss totals, for the caller to sum, and the gradient norm.

    Under fp16, the optimizer skips a step that overflows, and there is no gradient norm.
    """
    for chunk in model:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    totals = _run_schedule(model, batches, forward_only=False)
    _, grad_norm, _ = optimizer.step()
    return totals, None if grad_norm is None else float(grad_norm)


@torch.no_grad()
def validation_loss(model: list[DistributedDataParallel], steps: Iterable[list[Batch]]) -> float:
    gather_weights(model)
    with contextlib.ExitStack() as undo:
        for chunk in model:
            chunk.eval()
            undo.callback(chunk.train)
        routers = (m for chunk in model for m in chunk.modules() if isinstance(m, Router))
        for router, name in itertools.product(routers, _ROUTER_NOISE):
            if value := getattr(router.config, name, None):
                setattr(router.config, name, None)
                undo.callback(setattr, router.config, name, value)
        totals = torch.stack([_run_schedule(model, each, forward_only=True) for each in steps])
    return mean_loss(*ranks.sums(totals.sum(0)))


def mean_loss(totals: Tensor) -> float:
    """The cross-entropy of a token. Tensor-parallel copies add to both totals alike."""
    loss, tokens = totals
    return float(loss / tokens)


def gather_weights(model: list[DistributedDataParallel]) -> None:
    """With an overlapped gather, a step's new weights would arrive only in the next forward."""
    for chunk in model:
        if chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)


def _run_schedule(
    model: list[DistributedDataParallel], batches: list[Batch], forward_only: bool
) -> Tensor:
    iterators = [iter(batches) for _ in model]
    micro_batch_size, sequence_length = batches[0]["tokens"].shape
    reports = get_forward_backward_func()(
        forward_step_func=_forward,
        data_iterator=iterators if len(model) > 1 else iterators[0],
        model=model,
        num_microbatches=len(batches),
        seq_length=sequence_length,
        micro_batch_size=micro_batch_size,
        forward_only=forward_only,
    )
    totals = torch.zeros(2, device=torch.cuda.current_device())
    for report in reports:
        totals += report["totals"]
    return totals


def _forward(
    batches: Iterator[Batch], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable]:
    """Return the losses or, for the combined 1F1B schedule, a plan that computes them."""
    batch = next(batches)
    # The documents' bounds go in place of the mask. Without them, attention is plainly causal.
    run = model.build_schedule_plan if return_schedule_plan else model
    output = run(
        batch["tokens"], batch["position_ids"], batch.get("bounds"), labels=batch["labels"]
    )
    stage = get_attr_wrapped_model(model, "post_process", return_model_obj=True)
    if not (stage.post_process or return_schedule_plan):
        output = output.to(stage.config.pipeline_dtype)  # Autocast may have changed the dtype.
    return output, functools.partial(_loss, batch["loss_mask"])


def _loss(mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    total, tokens = (losses.float() * mask).sum(), mask.sum()
    return total, tokens.int(), {"totals": torch.stack([total.detach(), tokens])}
