"""A training config's whole training step on one rank."""

import dataclasses
import os

import torch
from torch import Tensor

from moe_plugin.bench import contestants, footprint
from moe_plugin.bench.contestants import stock
from moe_plugin.bench.race import Race
from moe_plugin.bench.results import Result, Task, compare
from moe_plugin.bench.timing import Mark, Step, unmarked
from moe_plugin.bench.workload import TOLERANCES, checked_error
from moe_plugin.errors import SettingError
from moe_plugin.installed import current_device
from moe_plugin.training import ranks
from moe_plugin.training.config import Config
from moe_plugin.training.config.megatron_config import build_megatron_config
from moe_plugin.training.config.sections import ExpertsSection
from moe_plugin.training.model import build_model, build_optimizer
from moe_plugin.training.step import mean_loss, update

_PARALLEL = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")


def race(task: Task) -> list[Result]:
    assert task.model is not None, "the command line demands it"
    config, device = task.model.training_config(), current_device()
    for name in (f"{kind}_parallel_size" for kind in _PARALLEL):
        if (size := config.model.get(name)) not in (None, 1):
            raise SettingError(f"--mode step runs on one rank, but model.{name}={size}; make it 1.")
    if task.dtype == torch.float32:  # TE would round to TF32, which the tolerance does not allow.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    stock.start_megatron()
    problem = task.shape.problem(task.dtype, device)
    backends = task.backends or contestants.runnable_backends(problem, task.shape.bias)
    peers = ["sequential"] if task.peers is None else task.peers
    first = _Trainer(config, "sequential", None)
    weights = {name: value.detach().cpu().clone() for name, value in first.parameters.items()}
    reference = first.step(unmarked)
    del first
    results = [Result(task.name, "routed", name) for name in (*backends, *peers)]

    def qualify(result: Result) -> dict[str, Step]:
        step = _Trainer(config, result.contestant, weights).step
        result.relative_error = checked_error(step(unmarked), reference, TOLERANCES[task.dtype])
        result.peak_bytes = footprint.peak_bytes(step)
        return {"step": step}

    for result, _ in Race().enter(results, qualify).run(task.repeats):
        result.host_ms = None  # a step ends by waiting for its loss
    return compare(results)


class _Trainer:
    """The trainer's model and optimizer, on one batch of random tokens."""

    def __init__(self, config: Config, name: str, weights: dict[str, Tensor] | None) -> None:
        if name == "sequential":
            experts = ExpertsSection(backend="megatron")
        else:
            experts = dataclasses.replace(config.experts, backend=name)
        config = dataclasses.replace(config, experts=experts)
        megatron = build_megatron_config(config)
        ranks.seed_step(config.training.seed, 0)
        self.model = build_model(config, megatron)
        self.parameters = dict(self.model[0].named_parameters())
        if weights is not None:
            self._load(weights)
        self.optimizer = build_optimizer(megatron, self.model)
        self.batches = _random_batches(config, megatron.gpt.vocab_size)
        self.seed = config.training.seed

    def step(self, mark: Mark) -> list[Tensor]:
        """Return the loss and the gradient norm."""
        ranks.seed_step(self.seed, 1)  # the same dropout for everyone
        totals, grad_norm = update(self.model, self.optimizer, self.batches)
        loss = mean_loss(*ranks.sums(totals))
        mark("step")
        return [torch.tensor(loss), torch.tensor(grad_norm or 0.0)]

    def _load(self, weights: dict[str, Tensor]) -> None:
        """Take Megatron's weights, whatever the layout of the experts."""
        places = {}
        for name, parameter in self.parameters.items():
            stacked, index = stock.stacked_place(name)
            places[stacked, index if isinstance(index, int) else None] = parameter.data
        for name, value in weights.items():
            stacked, index = stock.stacked_place(name)
            if isinstance(index, int) and (stacked, index) in places:
                places[stacked, index].copy_(value)
            else:
                places[stacked, None][index].copy_(value)


def _random_batches(config: Config, vocab_size: int) -> list[dict[str, Tensor]]:
    size, length = config.training.micro_batch_size, config.data.sequence_length
    count = max((config.training.global_batch_size or size) // size, 1)
    generator, device = torch.Generator().manual_seed(0), current_device()
    texts = torch.randint(vocab_size, (count, size, length + 1), generator=generator).to(device)
    starts = sorted({*range(0, size * length + 1, length), length // 2})
    bounds = torch.tensor(starts, dtype=torch.int32, device=device)  # One sample has two documents.
    return [
        {
            "tokens": text[:, :-1].contiguous(),
            "labels": text[:, 1:].contiguous(),
            "position_ids": torch.arange(length, device=device).repeat(size, 1),
            "loss_mask": torch.ones(size, length, device=device),
            **({"bounds": bounds} if config.data.mask_documents else {}),
        }
        for text in texts
    ]
