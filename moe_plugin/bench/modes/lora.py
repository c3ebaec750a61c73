"""A LoRA step of one layer's experts in transformers, with peft's adapters on both projections.

The peer is peft over transformers' `grouped_mm`, which merges the weights at every call. `frozen`
is our experts with no adapter, which is the least that such a step could cost.
"""

import contextlib
import functools
import importlib.util

import torch
from torch import Tensor, nn

from moe_plugin.backends import Needs, engine_for
from moe_plugin.bench import footprint
from moe_plugin.bench.contestants import optional
from moe_plugin.bench.families import meta_experts
from moe_plugin.bench.race import Race
from moe_plugin.bench.results import Result, Task
from moe_plugin.bench.timing import Mark, Step, unmarked
from moe_plugin.bench.workload import TOLERANCES, checked_error, forbid_tf32, poisoned_memory
from moe_plugin.errors import SettingError
from moe_plugin.installed import current_device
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

    def qualify(result: Result) -> dict[str, Step]:
        implementation, is_adapted = contestants[result.contestant]
        step = functools.partial(work.step, work.experts(implementation, is_adapted))
        with poisoned_memory() if implementation == NAME else contextlib.nullcontext():
            outputs = step(unmarked)  # which also makes whatever is made only once
        if implementation == NAME:
            reference = work.step(work.experts(PEER, is_adapted), unmarked)
            result.relative_error = checked_error(outputs, reference, TOLERANCES[task.dtype])
        result.peak_bytes = footprint.peak_bytes(step)
        return {"step": step}

    Race().enter(results, qualify).run(task.repeats)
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
            for name, each in meta_experts(shape, PEER).named_parameters()
        }
        self.x, self.dy = random(2, shape.rows // top_k, shape.hidden_size)
        scores = torch.randn(len(self.x), shape.num_experts, device=device)
        probs, self.indices = scores.softmax(1).topk(top_k)
        self.probs = probs.to(task.dtype)

    def experts(self, implementation: str, is_adapted: bool) -> nn.Module:
        import peft

        block = nn.ModuleDict({"experts": meta_experts(self.shape, implementation)})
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
