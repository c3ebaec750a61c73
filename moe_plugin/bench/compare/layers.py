"""The layers that are compared: ours and the stock ones, in Megatron and in transformers."""

import abc
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.backends.interface import Factors
from moe_plugin.backends.interleaving import gate_first, interleaved
from moe_plugin.bench import families, footprint
from moe_plugin.bench.compare.case import Case, Results
from moe_plugin.bench.contestants import stock
from moe_plugin.bench.timing import Mark, unmarked
from moe_plugin.transformers.coverage import NAME
from moe_plugin.transformers.packed import weight_names

_RESULT_NAMES = {
    "linear_fc1.weight": "dW1",
    "linear_fc1.bias": "db1",
    "linear_fc2.weight": "dW2",
    "linear_fc2.bias": "db2",
}


class Layer(abc.ABC):
    """Routing is given, so that no tie in a router can set two layers apart."""

    def __init__(self, case: Case, probs: Tensor) -> None:
        self.case, self.probs = case, probs
        self.leaves: dict[str, Tensor] = {}  # whose gradients come through autograd

    @abc.abstractmethod
    def forward(self, x: Tensor, probs: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def results(self) -> Results:
        """The output and every gradient, in the reference's order."""

    def step(self, mark: Mark) -> dict[str, Any]:
        x, probs = self._inputs()
        y = self.forward(x, probs)
        mark("forward")
        results = self._backward(x, probs, y)
        mark("backward")
        return results

    def kept_bytes(self) -> int:
        """What forward leaves allocated. The output stands for the tokens, which are as large."""
        (x, probs), outputs = self._inputs(), []
        found = footprint.allocated(lambda: outputs.append(self.forward(x, probs)), x.device)
        self._backward(x, probs, *outputs)  # Until then, TE's cached FP8 weights are unusable.
        return found.held

    def _inputs(self) -> tuple[Tensor, Tensor]:
        return self.case.x.detach().requires_grad_(), self.probs.detach().requires_grad_()

    def _backward(self, x: Tensor, probs: Tensor, y: Tensor) -> dict[str, Any]:
        y.backward(self.case.dy)
        results: dict[str, Any] = {"y": y.detach()}
        for name, leaf in {"dx": x, "dp": probs, **self.leaves}.items():
            results[name], leaf.grad = leaf.grad, None
        return results


class InMegatron(Layer):
    """A `MoELayer` with its dispatcher. Weight gradients are added to fp32, as under DDP."""

    def __init__(self, case: Case, contestant: str) -> None:
        super().__init__(case, case.probs)
        self.module = stock.moe_layer(contestant, case)

    def forward(self, x: Tensor, probs: Tensor) -> Tensor:
        from megatron.core.fp8_utils import get_fp8_context

        routing_map = self.case.routing_map
        dense = probs.new_zeros(routing_map.shape).scatter(1, self.case.indices, probs)
        self.module.router.forward = lambda *_, **__: (dense, routing_map)
        with get_fp8_context(self.module.config):
            return self.module(x[:, None])[0].squeeze(1)

    def results(self) -> Results:
        """Of two steps, because a kernel must add to a gradient and not overwrite it."""
        self.case.zero_grads()
        self.step(unmarked)
        results = self.step(unmarked)
        sums = self.case.main_grads.items()
        return results | {_RESULT_NAMES[name]: gradient.div_(2) for name, gradient in sums}


class TransformersWeights:
    """A case's weights as a family stores them: perhaps transposed, or gate and up in turns."""

    def __init__(self, case: Case, experts: Any) -> None:
        self.experts, self._is_interleaved = experts, families.activation_of(experts).interleaved
        self.parameters: dict[str, nn.Parameter] = {}  # by the family's names
        self.factors: dict[str, Factors] = {}
        self.leaves: dict[str, Tensor] = {}  # by the reference's names for their gradients
        projections = zip(weight_names(experts), case.weights, strict=True)
        for number, (name, (weight, bias, factors)) in enumerate(projections, 1):
            self.parameters[name] = self._stored(f"dW{number}", weight)
            if bias is not None:
                self.parameters[f"{name}_bias"] = self._stored(f"db{number}", bias)
            if factors is not None:
                a, b = f"dA{number}", f"dB{number}"
                self.factors[name] = Factors(self._stored(a, factors.a), self._stored(b, factors.b))

    def in_our_order(self, name: str, gradient: Tensor) -> Tensor:
        gradient = gradient.mT if self._is_transposed(name) else gradient
        return gate_first(gradient, 1, axis=1) if self._alternates(name) else gradient

    def _stored(self, name: str, ours: Any) -> nn.Parameter:
        value = interleaved(ours.detach(), 1, axis=1) if self._alternates(name) else ours.detach()
        value = value.mT.contiguous() if self._is_transposed(name) else value
        parameter = nn.Parameter(value, ours.requires_grad)
        if ours.requires_grad:
            self.leaves[name] = parameter
        return parameter

    def _is_transposed(self, name: str) -> bool:
        return self.experts.is_transposed and name in ("dW1", "dW2")

    def _alternates(self, name: str) -> bool:
        return self._is_interleaved and name in ("dW1", "db1", "dB1")


class InTransformers(Layer):
    """The family's own module, under one of the registry's implementations."""

    def __init__(self, case: Case, weights: TransformersWeights, implementation: str) -> None:
        super().__init__(case, case.probs.to(case.dtype))
        self.weights, self.leaves = weights, weights.leaves
        self.module = families.switched(weights.experts, implementation)
        self.module.num_experts = case.shape.num_experts
        for name, parameter in weights.parameters.items():
            setattr(self.module, name, parameter)
        self._is_ours = implementation == NAME

    def forward(self, x: Tensor, probs: Tensor) -> Tensor:
        """LoRA's factors go where peft puts them: to our kernels, or into a copy of the weight."""
        batch, factors = (x, self.case.indices, probs), self.weights.factors
        if not factors:
            return self.module(*batch)
        if self._is_ours:
            return self.module(*batch, lora=factors)
        merged = {}
        for name, (a, b) in factors.items():
            product = (a.mT, b.mT) if self.module.is_transposed else (b, a)
            merged[name] = self.weights.parameters[name].baddbmm(*product)
        return torch.func.functional_call(self.module, merged, batch)

    def results(self) -> Results:
        results = self.step(unmarked).items()
        return {name: self.weights.in_our_order(name, value) for name, value in results}
