"""Layers that a release pickled must load. Add to `old_pickles`, and never remake one.

Each file holds layers by name, with an input and what that release made of it.
"""

import pickle
from pathlib import Path

import pytest
import torch

from moe_plugin import GroupedMLP

RELEASES = sorted(Path(__file__).with_name("old_pickles").glob("*.pt"))


@pytest.mark.parametrize("name", ["plain", "delayed", "fp8"])
@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.stem)
def test_an_old_layer_computes_what_it_did_then(path, name):
    then = torch.load(path, weights_only=False)[name]
    for layer in (then["layer"], pickle.loads(pickle.dumps(then["layer"]))):
        assert vars(layer).keys() == vars(GroupedMLP(2, 8, 8)).keys()
        assert vars(layer.linear_fc1).keys() == vars(GroupedMLP(2, 8, 8).linear_fc1).keys()
        assert repr(layer) == then["repr"]
        assert layer.need_backward_dw() == (name == "delayed")
        y = layer(then["x"], [3, 4], then["probs"])
        y.sum().backward()
        layer.backward_dw()
        torch.testing.assert_close(y, then["y"])
        torch.testing.assert_close({n: p.grad for n, p in layer.named_parameters()}, then["grads"])


def test_a_layer_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("moe_plugin.layer.grouped_mlp.PICKLE_FORMAT", 99)
        data = pickle.dumps(GroupedMLP(2, 8, 8))
    with pytest.raises(pickle.UnpicklingError, match="newer format 99; upgrade moe_plugin"):
        pickle.loads(data)
