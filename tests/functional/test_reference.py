"""The package's plain reference, against the tests' own."""

import pytest
import torch

from moe_plugin.backends.activation import Activation
from moe_plugin.backends.interface import Projection, Weights
from moe_plugin.backends.step import Batch
from moe_plugin.functional.reference import differences, reference_step
from tests.support import oracle

NAMES = {"y": "y", "x": "dx", "probs": "dp", "w1": "dW1", "b1": "db1", "w2": "dW2", "b2": "db2"}


@pytest.mark.parametrize("name", oracle.ACTIVATIONS)
def test_it_agrees_with_the_float64_loop(name):
    torch.manual_seed(0)
    counts, is_gated = [3, 0, 5], name in oracle.GATED
    clamp, interleave = (0.8 if is_gated and name != "situ_glu" else None), 2 * is_gated or None
    width, offset = 4 * (1 + is_gated), float(is_gated)
    shapes = {"w1": (3, width, 6), "b1": (3, width), "w2": (3, 6, 4), "b2": (3, 6)}
    given = {key: torch.randn(shape, requires_grad=True) for key, shape in shapes.items()}
    x, dy, probs = torch.randn(10, 6), torch.randn(10, 6), torch.rand(10)
    options = {"activation": name, "clamp": clamp, "offset": offset, "interleave": interleave}
    wanted = oracle.step(x, counts, probs, dy, given, **options)

    w1, b1, w2, b2 = given.values()
    weights = Weights(Projection(w1, b1), Projection(w2.unbind(), b2.unbind()))
    batch, activation = Batch(x, probs, torch.tensor(counts)), Activation.named(name, clamp, offset)
    reference = reference_step(batch, weights, dy, activation, interleave)
    [found] = differences(reference, {NAMES[key]: value for key, value in wanted.items()})
    errors = {name: difference.overall for name, difference in found.items()}
    assert errors == pytest.approx(dict.fromkeys(NAMES.values(), 0), abs=1e-12)


def test_one_wrong_row_is_small_overall_and_large_as_a_part():
    wanted = torch.ones(100, 4)
    wrong = wanted.index_fill(0, torch.tensor(7), 0)
    [found] = differences([("y", None, wanted)], {"y": wrong})
    assert (found["y"].overall, found["y"].worst_part) == pytest.approx((0.1, 1))
