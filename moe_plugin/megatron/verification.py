"""The option `verify=N`: compares a layer with a plain reference on its first N micro-batches.

The output that is compared is the job's own. The gradients come from a second pass through the same
kernels, with a made-up output gradient and buffers of its own. So the job's gradients, hooks and
random numbers are left alone, and neither recomputation nor a delayed wgrad makes a difference.
"""

import contextlib
import copy
import logging
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn

from moe_plugin.backends.engine import Engine
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import ExpertTensors, Factors, Projection, Weights, whole_tensors
from moe_plugin.backends.step import Batch
from moe_plugin.errors import RunError
from moe_plugin.functional import experts
from moe_plugin.functional.reference import (
    Difference,
    differences,
    named_parameters,
    reference_step,
)
from moe_plugin.layer.main_grad import MAIN_GRAD
from moe_plugin.notices import NOTICE

logger = logging.getLogger(__name__)

# The gradients that pass through the activation's derivative.
_BEHIND_THE_CLAMP = ("dx", "dW1", "db1", "dA1", "dB1")
_DESCRIPTIONS = {
    "y": "the output",
    "dx": "the input's gradient",
    "dp": "the router probabilities' gradient",
} | {
    f"d{letter}{number}": f"the gradient of linear_fc{number}'s {kind}"
    for letter, kind in {"W": "weight", "b": "bias", "A": "LoRA A", "B": "LoRA B"}.items()
    for number in (1, 2)
}


class _Limits(NamedTuple):
    """On the relative error. Each is several times what rounding gives."""

    overall: float
    for_a_part: float  # One wrong row or expert would be lost in the norm of thousands.
    largest_value: float

    @classmethod
    def of(cls, dtype: torch.dtype, fp8: Recipe | None = None, clamped: bool = False) -> "_Limits":
        limit = 2**-5 if dtype.itemsize == 2 else 2**-7  # which allows for TF32
        if fp8:
            limit = 0.5 if fp8.scaling == "nvfp4" else 0.2
        if clamped:  # The few values that are rounded across a clamp lose or gain a whole gradient.
            return cls(math.sqrt(limit), math.inf, torch.finfo(dtype).max)
        return cls(limit, max(0.5, 2 * limit), torch.finfo(dtype).max)


class Verifier:
    """One MoE layer's, on one rank."""

    _highest_logged: ClassVar[float] = 0.0  # of all the layers in this process

    def __init__(self, micro_batches: int, reports: bool) -> None:
        self.layer_name = "an MoE layer"
        self._micro_batches, self._remaining, self._reports = micro_batches, micro_batches, reports
        self._worst = 0.0, _DESCRIPTIONS["y"]
        self._overflows = self._overflows_logged = 0

    @property
    def is_due(self) -> bool:
        """A call during backward recomputes a micro-batch that has been checked already."""
        return self._remaining > 0 and torch._C._current_graph_task_id() == -1

    def check_experts(self, engine: Engine, batch: Batch, weights: Weights, y: Tensor) -> None:
        """`y` is what the engine has just returned for this batch."""
        problem = engine.problem
        with _apart_from_the_job(y.device):
            batch = Batch(_leaf(batch.x), _leaf(batch.probs), batch.assignment)
            weights, dy = Weights(*map(_twin, weights)), _output_gradient(y)
            experts(engine, batch, weights, MAIN_GRAD).backward(dy)
            results = {"y": y, "dx": batch.x.grad, "dp": batch.probs.grad}
            results |= {f"d{n}": _gradient(each) for n, each in named_parameters(weights).items()}
            reference = reference_step(batch, weights, dy, problem.activation, problem.interleave)
            [found] = differences(reference, results)  # type: ignore[arg-type]

        remedy = f"The {engine.name} backend ran it; please report this, and use another backend."
        for name, difference in found.items():
            is_clamped = bool(problem.activation.clamp) and name in _BEHIND_THE_CLAMP
            limits = _Limits.of(problem.dtype, problem.fp8, is_clamped)
            self._judge(_DESCRIPTIONS[name], difference, limits, remedy)
        self._remaining -= 1
        self._report()

    def check_dispatcher(
        self, dispatcher: Any, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> None:
        """Send the tokens out and back once more, through experts that only scale them.

        Each rank can then work out its own result without any communication.
        """
        dispatcher = copy.copy(dispatcher)
        dispatcher.shared_experts = dispatcher.verifier = None
        with _apart_from_the_job(probs.device):
            x, probs = _leaf(hidden_states.flatten(0, -2)), _leaf(probs)
            routing_map = routing_map.clone()
            # Every rank has the same scales, and neighbouring experts have very different ones.
            scales = torch.arange(routing_map.shape[1], device=x.device) * 0.618 % 1 + 0.5
            wanted = x * (probs * routing_map * scales).sum(1, keepdim=True)

            sent = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(x, routing_map, probs))
            tokens, routing, weights = dispatcher.unsorted_tokens(*sent)
            own = F.pad(scales[dispatcher.local_expert_indices], (0, 1))  # Index -1 gets zero.
            sums = tokens * (weights * own[routing.indices]).sum(1, keepdim=True)
            sums = dispatcher.combine_preprocess((sums / dispatcher.tp_size).to(x.dtype))
            y = dispatcher.combine_postprocess(dispatcher.token_combine(sums))

            dy, names = _output_gradient(y), ("y", "dx", "dp")
            results = y, *torch.autograd.grad(y, (x, probs), dy)
            expected = wanted, *torch.autograd.grad(wanted, (x, probs), dy.to(wanted.dtype))
            reference = zip(names, [None] * 3, map(Tensor.detach, expected), strict=True)
            [found] = differences(reference, dict(zip(names, results, strict=True)))

        remedy = "The plugin's dispatcher ran it; please report this, and set fused_routing=false."
        for name, difference in found.items():
            what = f"{_DESCRIPTIONS[name]} across the dispatcher"
            self._judge(what, difference, _Limits.of(x.dtype), remedy)

    def _judge(self, what: str, difference: Difference, limits: _Limits, remedy: str) -> None:
        if not (difference.norms < limits.largest_value).all():
            self._overflows += 1  # No kernel could be right, and the job has its own way to cope.
            return
        for where, error, limit in (
            ("", difference.overall, limits.overall),
            (" in one row or expert", difference.worst_part, limits.for_a_part),
        ):
            if not error <= limit:
                raise RunError(
                    f"{self._subject()} differs from the reference. The relative error of {what} "
                    f"is {error:.2g}{where}, and rounding explains at most {limit:.2g}. {remedy}"
                )
        self._worst = max(self._worst, (difference.overall, what))

    def _report(self) -> None:
        """Any rank logs its worst error so far, because the job may end after any micro-batch.

        A reduction could hang, as data-parallel ranks need not run equally many micro-batches.
        """
        error, what = self._worst
        error = float(f"{error:.2g}")  # Differences that the line would not show are no news.
        is_news = error > Verifier._highest_logged or self._overflows > self._overflows_logged
        if not (is_news or (self._reports and not self._remaining)):
            return
        Verifier._highest_logged = max(error, Verifier._highest_logged)
        self._overflows_logged = self._overflows
        verdict = "matches the reference"
        if self._overflows:
            verdict = f"has {self._overflows} results that overflow and so could not be checked"
        checked = self._micro_batches - self._remaining
        logger.log(
            NOTICE,
            "%s %s after micro-batch %d. The worst relative error is %.2g, in %s.",
            *(self._subject(), verdict, checked, error, what),
        )

    def _subject(self) -> str:
        return f"verify={self._micro_batches}: {self.layer_name} on rank {distributed.get_rank()}"


@contextlib.contextmanager
def _apart_from_the_job(device: torch.device) -> Iterator[None]:
    """With its own random numbers, and hidden from hooks that offload or recompute tensors."""
    devices = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(devices),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _output_gradient(y: Tensor) -> Tensor:
    """Noise, plus the output's own direction.

    A trained model has a few tokens with huge activations. With noise alone, the gradient of such a
    token's probability could cancel by chance, and its rounding error would then dominate the norm.
    """
    direction = F.normalize(y.detach().float(), dim=1).nan_to_num_()
    return torch.randn_like(direction).add_(direction, alpha=y.shape[1] ** 0.5).to(y.dtype)


def _leaf(tensor: Tensor) -> Tensor:
    """A copy, because an inference tensor cannot be given a gradient."""
    return tensor.detach().clone().requires_grad_()


def _twin(projection: Projection) -> Projection:
    """The same memory, with gradients that go elsewhere, in the dtype that the job's have."""

    def twin(tensor: Any, is_trained: bool) -> Tensor:
        parameter: Any = nn.Parameter(tensor.detach(), is_trained)
        if is_trained and (buffer := getattr(tensor, "main_grad", None)) is not None:
            parameter.main_grad = torch.zeros_like(parameter, dtype=buffer.dtype)
        return parameter

    def twins(tensors: ExpertTensors) -> ExpertTensors:
        is_trained = any(each.requires_grad for each in whole_tensors(tensors))
        made = tuple(twin(each, is_trained) for each in whole_tensors(tensors))
        return made[0] if isinstance(tensors, Tensor) else made

    weight, bias, factors = projection
    bias = None if bias is None else twins(bias)
    return Projection(twins(weight), bias, factors and Factors(*map(_leaf, factors)))


def _gradient(tensors: ExpertTensors) -> Any:
    if isinstance(tensors, Tensor):
        return getattr(tensors, "main_grad", tensors.grad)
    return tuple(map(_gradient, tensors))
