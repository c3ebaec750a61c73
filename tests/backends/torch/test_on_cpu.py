"""The `torch` backend at sizes where a CPU works in blocks, with and without oneDNN."""

from unittest import mock

import pytest
import torch

from moe_plugin import GroupedMLP
from moe_plugin.backends.torch import onednn
from tests.support import oracle
from tests.support.cases import TOLERANCE

COUNTS = [0, 3, 64, 555, 49]  # none, too few for oneDNN, whole steps, two pieces, and padded
SURPLUS = 5


@pytest.mark.parametrize("with_onednn", [False, True])
@pytest.mark.parametrize("main_grad", [False, True])
def test_large_experts(with_onednn, main_grad, monkeypatch):
    if with_onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(onednn, "_outruns_mkl", lambda: with_onednn)
    monkeypatch.setattr(onednn, "_linear", product := mock.Mock(wraps=onednn._linear))
    torch.manual_seed(0)
    layer = GroupedMLP(len(COUNTS), 136, 130, bias=True, backend="torch")
    fc1, fc2 = layer.linear_fc1, layer.linear_fc2
    weights = {"w1": fc1.weight, "b1": fc1.bias, "w2": fc2.weight, "b2": fc2.bias}
    for parameter in weights.values() if main_grad else ():
        parameter.main_grad = torch.ones_like(parameter)
    rows = sum(COUNTS) + SURPLUS
    x, probs, dy = torch.randn(rows, 136), torch.rand(rows), torch.randn(rows, 136)
    expected = oracle.step(x, COUNTS, probs, dy, weights)

    x[-SURPLUS:] = dy[-SURPLUS:] = torch.nan
    y = layer(x.requires_grad_(), COUNTS, probs.requires_grad_())
    with torch.autocast("cpu"):  # which must not reach into a layer that ran in fp32
        y.backward(dy)
    grads = {name: p.main_grad - 1 if main_grad else p.grad for name, p in weights.items()}
    for name, actual in {"y": y, "x": x.grad, "probs": probs.grad, **grads}.items():
        error = (actual - expected[name]).norm() / expected[name].norm()
        assert error < TOLERANCE[torch.float32], name
    assert product.called == with_onednn
