"""Which stock layer `compare` holds the plugin against. tests/cli/test_compare.py runs kernels."""

import math

import pytest
import torch

from moe_plugin.bench.compare.verdict import MEGATRON, TRANSFORMERS, Row, problems


def row(framework, y, dx, **more):
    errors = {"y": y, "dx": dx}
    return Row(framework, "a layer", errors=errors, worst_errors=errors, **more)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([row(MEGATRON, 0.004, 0.007)], None),
        ([row(MEGATRON, 0.004, 0.005)], "The input gradient"),
        ([row(MEGATRON, 0.004, 0.005), row(TRANSFORMERS, 0.004, 0.2)], "The input gradient"),
        ([row(MEGATRON, 0.004, math.inf)], "The input gradient"),
        ([row(MEGATRON, 0.004, 0.007), Row(TRANSFORMERS, "broken", failure="lost")], None),
        ([row(MEGATRON, 0.004, 0.007), row(MEGATRON, 0.5, 0.5)], None),
        ([row(MEGATRON, 0.004, 0.007), row(TRANSFORMERS, 0.5, 0.5)], "this model's function"),
        ([row(MEGATRON, 0.5, 0.5)], "No stock layer"),
        ([row(MEGATRON, 0.06, 0.06, fp8=True)], "No stock layer"),
    ],
)
def test_the_best_stock_layer_of_the_same_precision_counts(others, message):
    found = problems([row(MEGATRON, 0.003, 0.01, backend="cuda"), *others], torch.bfloat16)
    assert [message in each for each in found] == [True] * bool(message)
