"""Times both forms of the gather on the user's GPU, and takes the faster.

They give the same bits, so ranks and restarts are free to choose differently. Nothing but the
kernels may depend on the choice.
"""

import functools
import json
import logging
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.cuda.launch import CudaKernels
from moe_plugin.backends.engine import Wanted
from moe_plugin.backends.gpu import cache, self_check
from moe_plugin.backends.gpu.limits import forced_fused_gather
from moe_plugin.backends.gpu.trial import RandomStep, difference_in_kernels
from moe_plugin.backends.interface import AnyKernels, Problem
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.backends.step import Batch, Routing

logger = logging.getLogger(__name__)

# Together with the self-check's own, it stays within NCCL's ten minutes.
TIME_LIMIT = 100
# The timed step has the layer's H and F, and as many of these as fit in _BYTES for the weights and
# their gradients, and as much again for the activations. The model may be on the GPU already.
_EXPERTS, _TOKENS, _TOP_K, _BYTES = 16, 8192, 4, 2**31
_SAMPLES = 15
_LEAST_GAIN = 0.01  # Less may be noise.


class _Finding(NamedTuple):
    copied_ms: float = 0.0
    fused_ms: float = 0.0
    fault: str = ""  # of the fused form, which then was not timed


def choose_gather(load: self_check.Loader, kernels: AnyKernels, bias: bool) -> str:
    """Set the form of kernels that have passed the self-check with copies, and remark on it."""
    if not self_check.is_on() or forced_fused_gather() is not None:
        return ""
    assert isinstance(kernels, CudaKernels)
    copied_ms, fused_ms, fault = _finding(load, kernels, bias)
    if fault:
        remark = "copies routed rows, as the trial of the fused gather failed"
        logger.warning("The cuda backend %s: %s", remark, fault)
        return f"it {remark}"
    kernels.fuses_gather = fused_ms < (1 - _LEAST_GAIN) * copied_ms
    form = "gathers routed rows inside its GEMMs" if kernels.fuses_gather else "copies routed rows"
    return f"it {form} (a trial step took {fused_ms:.2f} ms fused and {copied_ms:.2f} ms copied)"


def _finding(load: self_check.Loader, kernels: CudaKernels, bias: bool) -> _Finding:
    """From a process of its own, so that a fault costs the fused form and not the backend."""
    problem = kernels.problem
    sizes = (problem.num_experts, problem.hidden_size, problem.ffn_hidden_size, kernels.num_sms)
    entry = self_check.entry_about(kernels, "gather-cuda", *sizes, bias)
    if (stored := cache.read(entry)) is None:
        self_check.refuse_during_capture(problem)
        try:
            trial = functools.partial(compare_forms, bias=bias)
            stored = self_check.run_apart(trial, load, problem, TIME_LIMIT)
        except self_check.CrashError as error:  # The GPU may be full, so the next start tries too.
            return _Finding(fault=str(error))
        except self_check.NoVerdictError as error:  # A hang would hold up every start.
            stored = json.dumps(_Finding(fault=str(error))).encode()
        cache.write(entry, stored)
    found = _Finding(*json.loads(stored))
    remedy = f" (to try again, delete {cache.folder() / entry})"
    return found._replace(fault=found.fault + remedy) if found.fault else found


def compare_forms(kernels: CudaKernels, bias: bool) -> str:
    """A `_Finding` as JSON."""
    problem, tokens = _timed_sizes(kernels.problem)
    copied, fused = (kernels.resized(problem, kernels.num_sms) for _ in range(2))
    copied.fuses_gather, fused.fuses_gather = False, True
    if fault := difference_in_kernels(fused):
        return json.dumps(_Finding(fault=fault))

    steps = [_routed_step(form, tokens, bias) for form in (copied, fused)]
    if not all(map(torch.equal, *(run() for run in steps))):
        return json.dumps(_Finding(fault="its results are not the copied form's to the bit"))
    # In turns, so that a drifting clock falls on both alike.
    samples = [[_milliseconds(run) for run in steps] for _ in range(_SAMPLES)]
    copied_ms, fused_ms = map(statistics.median, zip(*samples, strict=True))
    return json.dumps(_Finding(copied_ms, fused_ms))


def _timed_sizes(real: Problem) -> tuple[Problem, int]:
    hidden, width = real.hidden_size, real.ffn_hidden_size
    # Each form has its own 16-bit weights and fp32 gradients.
    expert_bytes = 2 * 6 * sum(rows * columns for rows, columns in real.weight_shapes())
    experts = max(min(real.num_experts, _EXPERTS, _BYTES // expert_bytes), 1)
    token_bytes = _TOP_K * 2 * (4 * hidden + 6 * width)
    problem = real._replace(num_experts=experts, interleave=None, storage=None)
    return problem, min(_TOKENS, _BYTES // token_bytes)


def _routed_step(kernels: CudaKernels, tokens: int, bias: bool) -> Callable[[], list[Tensor]]:
    """Forward and backward on the same random data at each call, as zeros would draw less power.

    With LoRA, it trains the factors and not the weights, as nearly every such job does.
    """
    problem, generator = kernels.problem, torch.Generator(kernels.problem.device).manual_seed(0)

    def random(*shape: int, scale: float = 1.0, dtype: torch.dtype = problem.dtype) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=problem.device)
        return values.normal_(std=scale, generator=generator)

    lora = Wanted(fc1=False, fc2=False, fc1_factors=True, fc2_factors=True)
    wanted = lora if any(problem.ranks) else Wanted()
    step = RandomStep(SixGemms("cuda", kernels), random, bias, wanted)
    x, dy = (random(tokens, problem.hidden_size) for _ in range(2))
    probs = random(tokens, _TOP_K, dtype=torch.float32).sigmoid()
    indices = random(tokens, _TOP_K, problem.num_experts, dtype=torch.float32).argmax(-1)
    return lambda: [*step.run(Batch(x, probs, Routing(indices)), dy).values()]


def _milliseconds(run: Callable[[], object]) -> float:
    """On the GPU's clock. The first step lets the host get ahead, as it is in training."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
