"""A LoRA step of one layer's experts in transformers, with peft's adapters on both projections.

The peer is peft over transformers' `grouped_mm`, which merges the weights at every call. `frozen`
is our experts with no adapter, which is the least that such a step could cost.
"""

import contextlib
import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.backends import Needs, engine_for
from moe_plugin.backends.activation import Activation
from moe_plugin.bench import footprint
from moe_plugin.bench.contestants import optional
from moe_plugin.bench.results import Result, Task, current_device
from moe_plugin.bench.shapes import Shape
from moe_plugin.bench.timing import Mark, Timed, time_in_turns, unmarked
from moe_plugin.bench.worker import attempt
from moe_plugin.bench.workload import TOLERANCES, checked_error, forbid_tf32, poisoned_memory
from moe_plugin.errors import SettingError
from moe_plugin.layer.options import Options
from moe_plugin.transformers import register_for_job
from moe_plugin.transformers.coverage import NAME

PEER, FROZEN = "grouped_mm", "frozen"
_USUAL_TOP_K = 8


def race(task: Task) -> list[Result]:
    if optional.missing("transformers") or not importlib.util.find_spec("peft"):
        raise SettingError("--mode lora needs peft and transformers 5; install them.")
    forbid_tf32(task.dtype)
    device, rank = current_device(), task.lora_rank
    problem = task.shape.problem(task.dtype, device)._replace(ranks=(rank, rank))
    [requested] = task.backends or ["auto"]
    backend = engine_for(requested, problem, Needs(bias=task.shape.bias)).name
    register_for_job(Options(backend))
    work = _Work(task, device)
    contestants = {backend: (NAME, True), PEER: (PEER, True), FROZEN: (NAME, False)}
    names = [backend, *((PEER, FROZEN) if task.peers is None else task.peers)]
    results = [Result(task.name, "routed", name) for name in names]
    timed: dict[str, Timed] = {}

    def qualify(result: Result) -> None:
        implementation, is_adapted = contestants[result.contestant]
        step = functools.partial(work.step, work.experts(implementation, is_adapted))
        with poisoned_memory() if implementation == NAME else contextlib.nullcontext():
            outputs = step(unmarked)  # which also makes whatever is made only once
        if implementation == NAME:
            reference = work.step(work.experts(PEER, is_adapted), unmarked)
            result.relative_error = checked_error(outputs, reference, TOLERANCES[task.dtype])
        result.peak_bytes = footprint.allocated(lambda: step(unmarked), device).peak
        timed[result.contestant] = Timed(result.contestant, step)

    for result in results:
        result.failure = attempt(result.contestant, functools.partial(qualify, result))
    time_in_turns([*timed.values()], task.repeats, device)
    for result in results:
        result.failure = result.failure or timed[result.contestant].failure
        if result.failure is None:
            result.record_step(timed[result.contestant], device)
    ours, *others = results
    if ours.step_ms:
        ours.speedup = {r.contestant: r.step_ms / ours.step_ms for r in others if r.step_ms}
    return results


class _Work:
    """The frozen weights and the tokens, which every contestant shares."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.shape = shape = task.shape
        self.rank = task.lora_rank
        top_k = task.top_k or min(_USUAL_TOP_K, shape.num_experts)
        if top_k > shape.num_experts or shape.rows % top_k:
            raise SettingError(
                f"{task.name} has {shape.rows} rows for {shape.num_experts} experts, so its tokens "
                f"cannot each go to {top_k} of them; pass another --top-k."
            )
        torch.manual_seed(0)
        random = functools.partial(torch.randn, dtype=task.dtype, device=device)
        self.weights = {
            name: random(each.shape).mul_(shape.hidden_size**-0.5)
            for name, each in _meta_experts(shape, PEER).named_parameters()
        }
        self.x, self.dy = random(2, shape.rows // top_k, shape.hidden_size)
        scores = torch.randn(len(self.x), shape.num_experts, device=device)
        probs, self.indices = scores.softmax(1).topk(top_k)
        self.probs = probs.to(task.dtype)

    def experts(self, implementation: str, is_adapted: bool) -> nn.Module:
        import peft

        block = nn.ModuleDict({"experts": _meta_experts(self.shape, implementation)})
        block["experts"].requires_grad_(False).load_state_dict(self.weights, assign=True)
        if is_adapted:
            torch.manual_seed(0)  # the same adapters for everyone, in which B is not zero
            config = peft.LoraConfig(
                r=self.rank,
                lora_alpha=2 * self.rank,
                target_modules=[],
                target_parameters=["gate_up_proj", "down_proj"],
                init_lora_weights=False,
            )
            peft.get_peft_model(block, config)
        return block["experts"]

    def step(self, experts: nn.Module, mark: Mark) -> list[Tensor]:
        inputs = [each.detach().requires_grad_() for each in (self.x, self.probs)]
        y = experts(inputs[0], self.indices, inputs[1])
        mark("forward")
        adapters = [each for each in experts.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(y, inputs + adapters, self.dy)
        mark("backward")
        return [y.detach(), *gradients]


def _meta_experts(shape: Shape, implementation: str) -> nn.Module:
    """Qwen3's class, or gpt-oss's with its transposed and interleaved weights."""
    from transformers import AutoConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    activation = Activation.named(
        shape.activation, shape.clamp, shape.linear_offset, shape.softcaps
    )
    kinds: dict[tuple[Activation, bool], tuple[str, Any]] = {
        (Activation.named("swiglu"), False): ("qwen3_moe", Qwen3MoeExperts),
        (Activation.named("quick_geglu", 7.0, 1.0), True): ("gpt_oss", GptOssExperts),
    }
    if (activation, shape.bias) not in kinds:
        raise SettingError(
            f"--mode lora runs plain SwiGLU experts and gpt-oss's, not {shape.activation} with "
            f"clamp={shape.clamp} and bias={shape.bias}; give the sizes as --shape HxFxExR."
        )
    family, experts_class = kinds[activation, shape.bias]
    config = AutoConfig.for_model(
        family,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.ffn_hidden_size,
        moe_intermediate_size=shape.ffn_hidden_size,
        num_local_experts=shape.num_experts,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        return experts_class(config)
