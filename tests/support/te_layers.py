"""Layers on whichever Transformer Engine this process has: a native one, or `te_source`'s."""

import pytest
import torch

from moe_plugin.backends import Needs
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.te import gate
from tests.support import cases


def reasons_against(activation="swiglu", clamp=None, linear_offset=0.0, dtype=None, **options):
    activation = Activation.named(activation, clamp, linear_offset, options.get("softcaps"))
    sizes = (options.get("size", 32), options.get("size", 24))
    dtype = dtype or torch.float32
    problem = Problem(4, *sizes, activation, dtype, cases.DEVICE, Recipe.named(options.get("fp8")))
    needs = Needs(options.get("bias", False), options.get("delay_wgrad", False))
    return gate.judge(problem, needs).reasons


def skip_module_without_te():
    if reasons := reasons_against():
        pytest.skip(f"{reasons[0]}; test_releases.py runs these", allow_module_level=True)


def make_layer(backend, *sizes, **options):
    """With a bias unless this release has none. `test_verdicts` shows that each skip is right."""
    options.setdefault("bias", not reasons_against(bias=True))
    if reasons := reasons_against(**options, size=128):
        pytest.skip(reasons[0])
    return cases.make_layer(backend, *sizes, **options)
