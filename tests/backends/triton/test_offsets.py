"""Offsets beyond 32 bits, under the interpreter, in memory that is reserved but never touched."""

import dataclasses

import pytest
import torch

from moe_plugin.backends.interface import Destination, Projection
from tests.support.cases import (
    DEVICE,
    assert_matches,
    engine_of,
    expected,
    main_grads,
    make_batch,
    make_layer,
    stacked,
    variant_selected,
)

pytestmark = [
    pytest.mark.skipif(DEVICE.type == "cuda", reason="test_real_sizes.py runs the real sizes"),
    pytest.mark.parametrize("variant", ["triton_descriptors", "triton_pointers"]),
]
BF16 = torch.bfloat16


@pytest.fixture
def layer(variant):
    with variant_selected(variant) as backend:
        yield make_layer(backend, experts=2, hidden=16, ffn=16, bias=False, dtype=BF16)


def test_rows_beyond_32_bits(layer):
    """Interpreting every row would take days, so the plan is shifted to the last 20."""
    skipped = 2**31 // 16
    batch = make_batch(layer, [9, 11])
    kernels = engine_of(layer).kernels
    groups = dataclasses.replace(kernels.group(batch.counts, 20), num_rows=skipped + 20)
    groups.offsets.add_(skipped)
    groups.row_tiles[2:7:3] += skipped

    def far(rows):
        buffer = rows.new_empty(skipped + 20, *rows.shape[1:])
        buffer[skipped:] = rows
        return buffer

    with torch.no_grad():
        x, probs, dy = map(far, (batch.x, batch.probs, batch.dy))
        fc1, fc2 = (Projection(weight, None) for weight in stacked(layer).values())
        h, a = kernels.fc1_forward(groups, x, probs, fc1)
        y = kernels.fc2_forward(groups, a, probs, fc2)
        dh, a, dp = kernels.fc2_dgrad(groups, dy, h, probs, fc2)
        dx = kernels.fc1_dgrad(groups, dh, fc1)
        w1, w2 = torch.empty_like(fc1.weight), torch.empty_like(fc2.weight)
        kernels.wgrad(groups, dh, x, None, Destination(w1, accumulate=False), None)
        kernels.wgrad(groups, dy, a, probs, Destination(w2, accumulate=False), None)
    actual = {"y": y[skipped:], "x": dx[skipped:], "probs": dp[skipped:], "w1": w1, "w2": w2}
    assert_matches(actual, expected(layer, batch), BF16)


def test_experts_beyond_32_bits(layer):
    def spread(tensor):
        strides = (2**31 + 64, *tensor.stride()[1:])
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)

    for parameter in layer.parameters():
        parameter.data = spread(parameter.data)
        parameter.main_grad = spread(torch.zeros_like(parameter))
    batch = make_batch(layer, [3, 16])
    actual = {"y": batch.step(layer), "x": batch.x.grad, "probs": batch.probs.grad}
    assert_matches(actual | main_grads(layer), expected(layer, batch), BF16)
