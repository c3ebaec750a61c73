"""Offsets beyond 32 bits, under the interpreter, in memory that is reserved but never touched."""

import dataclasses

import pytest
import torch

from tests.support.cases import (
    DEVICE,
    assert_matches,
    check_far_rows,
    engine_of,
    expected,
    main_grads,
    make_batch,
    make_layer,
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
    groups.offsets[:3] += skipped
    groups.row_tiles[2:7:3] += skipped
    check_far_rows(layer, batch, groups, skipped)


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
