"""Frozen experts whose weights stay packed, beside the same experts with theirs expanded.

A step is forward and the input's gradient, through `task.layers` layers with weights of their own.
"""

import functools
import itertools

import torch
from torch import Tensor

from moe_plugin.backends import Needs
from moe_plugin.backends.interface import Projection, Weights
from moe_plugin.backends.random_weights import expanded, random_stored
from moe_plugin.backends.step import Batch
from moe_plugin.backends.storage import BLOCK_FP8, MXFP4, Packed, Storage
from moe_plugin.bench import footprint
from moe_plugin.bench.race import Race
from moe_plugin.bench.results import Result, Task
from moe_plugin.bench.timing import Mark, Step, unmarked
from moe_plugin.bench.workload import checked_error, poisoned_memory
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.installed import current_device
from moe_plugin.layer.routed_experts import run_experts

EXPANDED = "expanded"
FORMATS = {"mxfp4": MXFP4, "fp8": BLOCK_FP8}


def race(task: Task) -> list[Result]:
    work = _Work(task, current_device())
    names = [*FORMATS, *([EXPANDED] if task.peers is None else task.peers)]
    results = [Result(task.name, name, work.backend) for name in names]

    def qualify(result: Result) -> dict[str, Step]:
        storage, layers = FORMATS.get(result.counts), list[Weights]()
        result.weight_bytes = footprint.allocated(
            lambda: layers.extend(work.weights(storage or MXFP4, expand=not storage)), work.device
        ).held
        step = functools.partial(work.step, storage, layers)
        with poisoned_memory():
            outputs = step(unmarked)  # which also makes whatever is made only once
        if storage:
            reference = work.step(None, work.weights(storage, expand=True), unmarked)
            result.relative_error = checked_error(outputs, reference, limit=0)
        result.peak_bytes = footprint.peak_bytes(step)
        return {"step": step}

    Race(lambda result: result.counts).enter(results, qualify).run(task.repeats)
    for result, peer in itertools.product(results[: len(FORMATS)], results[len(FORMATS) :]):
        if result.step_ms and peer.step_ms:
            result.speedup[EXPANDED] = peer.step_ms / result.step_ms
    return results


class _Work:
    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device, shape = task, device, task.shape
        self.problem = shape.problem(task.dtype, device)
        [requested] = task.backends or ["auto"]
        sizes = shape.num_experts, shape.hidden_size, shape.ffn_hidden_size
        choice = EngineChoice(requested, sizes, self.problem.activation, Needs(bias=shape.bias))
        # The expanded weights run on the backend that the packed ones get.
        self.backend = choice._replace(storage=MXFP4).engine_on(device, task.dtype).name
        self.choice = choice._replace(backend=self.backend)
        torch.manual_seed(0)
        self.x, self.dy = torch.randn(2, shape.rows, sizes[1], dtype=task.dtype, device=device)
        self.probs = torch.rand(shape.rows, device=device)
        self.counts = shape.counts(skewed=False).to(device)

    def weights(self, storage: Storage, expand: bool) -> list[Weights]:
        """Each layer's. They are the same at every call."""
        problem = self.problem._replace(storage=storage)
        generator = torch.Generator(self.device).manual_seed(0)

        def projection(is_fc1: bool) -> Projection:
            weight = Packed(*map(_frozen, random_stored(problem, is_fc1, generator)))
            bias = self.x.new_full((problem.num_experts, problem.layout(is_fc1).rows), 0.1)
            held = _frozen(expanded(problem, is_fc1, weight)) if expand else weight
            return Projection(held, bias if self.task.shape.bias else None)

        return [Weights(projection(True), projection(False)) for _ in range(self.task.layers)]

    def step(self, storage: Storage | None, layers: list[Weights], mark: Mark) -> list[Tensor]:
        choice = self.choice._replace(storage=storage)
        x = self.x.detach().requires_grad_()
        # Every layer reads x: in a chain with no norms, the values would overflow or die away.
        batch = Batch(x, self.probs, self.counts)
        y = functools.reduce(torch.add, (run_experts(choice, batch, each) for each in layers))
        mark("forward")
        [dx] = torch.autograd.grad(y, x, self.dy)
        mark("backward")
        return [y.detach(), dx]


def _frozen(weight: Tensor) -> Tensor:
    """A parameter takes the path that a model's weights take."""
    return torch.nn.Parameter(weight, requires_grad=False)
