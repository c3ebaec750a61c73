"""Batches for `routed`, and their results by the oracle."""

import os
from dataclasses import dataclass
from unittest import mock

import torch

from moe_plugin.backends.rows import Routing
from tests.support import oracle
from tests.support.cases import DEVICE, assert_matches, dtype_of, grads, stacked


def gathering(fused):
    """For backends that are loaded inside."""
    return mock.patch.dict(os.environ, MOE_PLUGIN_FUSED_GATHER=str(int(fused)))


@dataclass
class Routes:
    tokens: torch.Tensor
    indices: torch.Tensor
    weights: torch.Tensor
    dy: torch.Tensor

    def forward(self, layer):
        return layer.routed(self.tokens, self.indices, self.weights)

    def results(self, layer, read=grads):
        self.tokens.grad = self.weights.grad = None
        layer.zero_grad()
        y = self.forward(layer)
        y.backward(self.dy)
        layer.backward_dw()
        return {"y": y.detach(), "x": self.tokens.grad, "probs": self.weights.grad, **read(layer)}


def make_routes(layer, indices=None, tokens=37, top_k=3, seed=0):
    """Random unless given, with experts repeated and slots dropped. What is unused is NaN."""
    generator = torch.Generator().manual_seed(seed)
    if indices is None:
        indices = torch.randint(-1, layer.num_experts, (tokens, top_k), generator=generator)
        indices[1:2] = -1
    indices = torch.as_tensor(indices)
    x, dy = torch.randn(2, len(indices), layer.hidden_size, generator=generator)
    weights = 0.1 + torch.rand(indices.shape, generator=generator)
    weights[indices < 0] = x[(indices < 0).all(1)] = dy[(indices < 0).all(1)] = torch.nan
    return Routes(
        x.to(DEVICE, dtype_of(layer), copy=True).requires_grad_(),
        indices.to(DEVICE),
        weights.to(DEVICE).requires_grad_(),
        dy.to(DEVICE, dtype_of(layer), copy=True),
    )


def as_map(layer, routes):
    """The routing and the probabilities with a column for each expert, as Megatron has them."""
    experts, indices = layer.num_experts, routes.indices
    blank, columns = routes.weights.new_zeros(len(indices), experts + 1), indices % (experts + 1)
    routing = Routing(
        blank.bool().scatter(1, columns, True)[:, :-1].contiguous(), top_k=indices.shape[1]
    )
    return routing, blank.scatter(1, columns, routes.weights)[:, :-1].contiguous()


def expected_routed(layer, routes):
    leaves = {"x": routes.tokens, "probs": routes.weights, **stacked(layer)}
    leaves = {name: value.detach().double().requires_grad_() for name, value in leaves.items()}
    y = oracle.routed(indices=routes.indices, **leaves, **layer.oracle_options)
    y.backward(routes.dy.double())
    return {"y": y.detach(), **{name: leaf.grad for name, leaf in leaves.items()}}


def check_routed(layer, routes):
    actual = routes.results(layer)
    assert_matches(actual, expected_routed(layer, routes), dtype_of(layer))
    dropped = routes.indices < 0
    assert not actual["probs"][dropped].any()
    assert not torch.stack([actual["y"], actual["x"]])[:, dropped.all(1)].any()
    return actual
