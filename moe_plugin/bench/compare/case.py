"""The random weights, tokens and routing that every layer is given, and their exact results."""

import functools
from collections import defaultdict
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import ExpertTensors, Factors, Projection, Weights
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.bench.model import Model
from moe_plugin.bench.worker import world_size
from moe_plugin.bench.workload import Workload
from moe_plugin.functional.reference import Linear, Piece, reference_step
from moe_plugin.installed import current_device

Results = dict[str, ExpertTensors]  # by the reference's names: "y", "dx", "dp", "dW1" and so on

_POPULARITY = 0.2  # The busiest experts get about twice the average number of tokens.
_LORA_SCALE = 0.3  # of B·A, as a share of the weight


class Case(Workload):
    """Each rank has its own experts and tokens. With LoRA, only the factors are trained."""

    def __init__(self, model: Model, lora_rank: int | None) -> None:
        self.rank = distributed.get_rank() if distributed.is_initialized() else 0
        shape, self.top_k = model.share(world_size())
        layout = model.options.layout or "per_expert"  # as in someone's own Megatron job
        super().__init__(shape, model.dtype, current_device(), model.options.fp8, layout, self.rank)
        tokens = shape.rows // self.top_k
        self.x, self.dy = self.x[:tokens].clone(), self.dy[:tokens].clone()
        self._draw_routing(tokens, self.top_k)
        self._draw_weights()
        self.weights = Weights(*(_trained(each, lora_rank) for each in self.weights))

    def reference(self, linear: Linear = F.linear) -> list[Piece]:
        """Compute in float64, and keep in fp32. Every rank must call this.

        A rank runs its experts on the tokens of all ranks, and the ranks add up their results.
        """
        x, probs, indices, dy = map(_of_all_ranks, (self.x, self.probs, self.indices, self.dy))
        batch = Batch(x, probs, Routing(indices - self.rank * self.shape.num_experts))
        pieces = []
        for name, expert, value in reference_step(
            batch, self.weights, dy, self.problem.activation, dtype=torch.float64, linear=linear
        ):
            if expert is None and world_size() > 1:
                distributed.all_reduce(value)
                value = value.chunk(world_size())[self.rank]
            pieces.append((name, expert, value.float()))
        return pieces

    def results_in_fp8(self) -> Results:
        """What the recipe gives if its rounding of the GEMMs' operands is the only error."""
        linear = functools.partial(_Fp8Linear.apply, Recipe.named(self.fp8))
        results: Any = defaultdict(tuple)
        for name, expert, value in self.reference(linear):
            results[name] = value if expert is None else (*results[name], value)
        return dict(results)

    def _draw_routing(self, tokens: int, top_k: int) -> None:
        experts = self.shape.num_experts * world_size()
        popularity = torch.randn(experts, generator=torch.Generator().manual_seed(0)) * _POPULARITY
        scores = torch.randn(tokens, experts) + popularity
        self.indices = scores.topk(top_k).indices.to(self.device)
        self.routing_map = torch.zeros(tokens, experts, dtype=torch.bool, device=self.device)
        self.routing_map.scatter_(1, self.indices, True)
        # Routers give these in fp32 or in the model's dtype, so both must be able to hold them.
        probs = torch.empty(tokens, top_k).uniform_(0.2, 1.8) / top_k
        self.probs = probs.to(self.device, self.dtype).float()

    def _draw_weights(self) -> None:
        """fc1's outputs are about 1, but for three that lie far beyond any clamp or cap.

        None may lie near a clamp. Rounding would decide whether it gets a gradient, and that noise
        would hide a wrong kernel.
        """
        activation, weights = self.problem.activation, cast(Any, self.weights)  # stacked tensors
        fc1, fc2 = weights
        spread = min((activation.clamp or 8) / 8, 1)
        for projection, scale in ((fc1, spread), (fc2, 1)):
            weight, bias = projection.parameters()
            weight.normal_(std=scale / weight.shape[2] ** 0.5)
            if bias is not None:
                bias.normal_(std=scale / 4)
        width = self.shape.ffn_hidden_size
        gate_limit = activation.gate_clamp or activation.gate_softcap
        up_limit = activation.clamp or activation.up_softcap
        if gate_limit:
            self.x[:, 0] = 1
            fc1.weight[:, 0, 0] = 2 * gate_limit
        if up_limit:
            fc1.weight[:, width + 1 % width, 0] = 2 * up_limit
            fc1.weight[:, width + 2 % width, 0] = -2 * up_limit


def _trained(projection: Any, lora_rank: int | None) -> Projection:
    weight, bias = projection.parameters()
    if lora_rank is None:
        return Projection(weight.requires_grad_(), bias if bias is None else bias.requires_grad_())
    experts, outputs, inputs = weight.shape
    typical = weight[0, :, -1].float().square().mean().sqrt().item()
    a = weight.new_empty(experts, lora_rank, inputs).normal_(std=typical)
    b = weight.new_empty(experts, outputs, lora_rank).normal_(std=_LORA_SCALE / lora_rank**0.5)
    return Projection(weight, bias, Factors(a.requires_grad_(), b.requires_grad_()))


def _of_all_ranks(own: Tensor) -> Tensor:
    if world_size() == 1:
        return own
    everyones = own.new_empty(world_size(), *own.shape)
    distributed.all_gather([*everyones], own)
    return everyones.flatten(0, 1)


class _Fp8Linear(torch.autograd.Function):
    """Scales are powers of two, so that FP8 only shortens each operand's mantissa."""

    @staticmethod
    def forward(context: Any, recipe: Recipe, rows: Tensor, weight: Tensor) -> Tensor:
        rows, weight = (_rounded(each, recipe.dtype_of(gradient=False)) for each in (rows, weight))
        context.save_for_backward(rows, weight)
        context.gradient_dtype = recipe.dtype_of(gradient=True)
        return rows @ weight.T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        rows, weight = context.saved_tensors
        gradient = _rounded(gradient, context.gradient_dtype)
        return None, gradient @ weight, gradient.T @ rows


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    mantissa, exponent = values.frexp()
    unit = torch.finfo(dtype).eps / 2
    return ((mantissa / unit).round() * unit).ldexp(exponent)
