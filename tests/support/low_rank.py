"""Gives a layer LoRA's factors, and compares a step with the oracle on the merged weights."""

import torch

from moe_plugin import routed_experts
from moe_plugin.backends.interface import Factors
from tests.support import oracle
from tests.support.cases import DEVICE, assert_matches, dtype_of, stacked


def make_factors(layer, ranks, shared=(), dtype=torch.float32):
    """By name. Each update is as large as its weight, so that a wrong one cannot hide."""
    generator, factors = torch.Generator().manual_seed(1), {}
    for index, rank in enumerate(ranks, start=1):
        experts, out, in_ = stacked(layer)[f"w{index}"].shape
        for name, shape in ((f"A{index}", (rank, in_)), (f"B{index}", (out, rank))) if rank else ():
            stack = () if name in shared else (experts,)
            values = torch.randn(*stack, *shape, generator=generator) / (2 * shape[1]) ** 0.5
            factors[name] = values.to(DEVICE, dtype).requires_grad_()
    return factors


def pairs(factors):
    return tuple(
        Factors(factors[f"A{i}"], factors[f"B{i}"]) if f"A{i}" in factors else None for i in (1, 2)
    )


def adapt(layer, factors):
    """As the wrappers of peft and of Megatron-Bridge do."""
    for linear, pair in zip((layer.linear_fc1, layer.linear_fc2), pairs(factors), strict=True):
        linear.register_forward_hook(lambda _, __, out, pair=pair: out._replace(factors=pair))


def merged_results(layer, factors, x, probs, dy, **assignment):
    leaves = {"x": x, "probs": probs, **stacked(layer), **factors}
    leaves = {name: value.detach().double().requires_grad_() for name, value in leaves.items()}
    merged = {name: value for name, value in leaves.items() if name not in factors}
    for index, pair in enumerate(pairs(leaves), start=1):
        if pair:
            merged[f"w{index}"] = merged[f"w{index}"] + pair.b @ pair.a
    loop = oracle.routed if "indices" in assignment else oracle.experts
    y = loop(**assignment, **merged, **layer.oracle_options)
    y.backward(dy.double())
    return {"y": y.detach(), **{name: leaf.grad for name, leaf in leaves.items()}}


def check(layer, factors, inputs, forward, read=lambda layer: {}):
    x, choices, probs, dy = vars(inputs).values()
    y = forward()
    y.backward(dy)
    layer.backward_dw()
    leaves = {"x": x, "probs": probs, **factors}
    actual = {name: leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}
    actual |= {"y": y.detach(), **read(layer)}
    assignment = {"indices": choices} if choices.dim() == 2 else {"counts": choices.tolist()}
    wanted = merged_results(layer, factors, x, probs, dy, **assignment)
    assert_matches(actual, {name: wanted[name] for name in actual}, dtype_of(layer))
    return actual


def through_function(layer, factors, routes, backend="torch"):
    weights = stacked(layer, lambda parameter: parameter)
    arguments = routes.tokens, routes.indices, routes.weights
    return lambda: routed_experts(*arguments, **weights, lora=pairs(factors), backend=backend)
