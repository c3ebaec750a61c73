"""Activations and their derivatives point by point, from near zero to far beyond any limit."""

import pytest
import torch

from tests.support import exhaustive
from tests.support.cases import DEVICE, dtype_of, expected, make_batch, make_layer, results

# bf16 holds each exactly. silu(z) passes 2 at 2.218, so 2.125 tells the two clamps apart.
SIZES = torch.tensor([2**-10, 2**-6, 0.125, 0.234375, 0.5, 1, 1.5, 2.125, 2.25, 2.75, 6, 40, 160])
GRID = torch.cartesian_prod(*[torch.cat([-SIZES, SIZES])] * 2)
RELATIVE = {torch.float32: 4e-6, torch.float16: 1e-3}


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "tanh_geglu"},
        {"activation": "post_clamp_swiglu", "clamp": 2.0},
        {"activation": "situ_glu"},
        exhaustive({"activation": "tanh_gelu"}),
        exhaustive({"activation": "situ_glu", "softcaps": (1.5, None), "linear_offset": 0.25}),
    ],
    ids=str,
)
def test_every_entry(backend, options):
    layer = make_layer(backend, experts=1, hidden=32, ffn=16, bias=False, **options)
    for linear in (layer.linear_fc1, layer.linear_fc2):  # So h is x, and y begins with act(h).
        torch.nn.init.eye_(linear.weight.data[0])
    gate, up = GRID[torch.arange(48 * 16) % len(GRID)].view(48, 16, 2).unbind(2)
    batch = make_batch(layer, [48])
    batch.x.data = torch.cat([gate, up], dim=1).to(DEVICE, dtype_of(layer))
    batch.probs.data.fill_(1)
    batch.dy.fill_(1)
    actual, wanted = results(layer, batch), expected(layer, batch)

    # Where a result can vanish by cancellation, the size of its factors is the scale.
    can_vanish = (gate < -0.5) | (gate > 3) | (up.abs() > 0.5)
    floor = (1e-6 * (1 + gate.abs()) * (1 + up.abs()) * can_vanish).repeat(1, 2).to(DEVICE)
    floor += 2**-24 * (backend == "cuda")  # fp16's smallest step
    for name in ("y", "x"):
        error = (actual[name] - wanted[name]).abs()
        assert (error <= RELATIVE[dtype_of(layer)] * wanted[name].abs() + floor).all(), name
