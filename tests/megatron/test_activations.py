"""A real MoELayer with the activations of Megatron's config, against Megatron's own experts."""

import pytest
import torch
from megatron.core.activations import fast_gelu
from megatron.core.transformer import TransformerConfig

from tests.support.moe_layer import moe_layer, outcome
from tests.support.ranks import on_ranks

CAP = "activation_func_tanh_clamp_scale"
CASES = {"tanh_geglu": {"activation_func": fast_gelu}}
CASES["tanh_gelu"] = CASES["tanh_geglu"] | {"gated_linear_unit": False}
if CAP in TransformerConfig.__dataclass_fields__:
    CASES["situ_glu"] = {CAP: 0.7, f"{CAP}_linear": 1.5}
    CASES["situ_glu with one cap"] = {CAP: 0.7, "glu_linear_offset": 0.5}


def compare():
    for name, settings in CASES.items():
        outcomes = []
        for stock in (True, False):
            with moe_layer({"backend": "torch"}, stock, **settings) as layer:
                outcomes.append(outcome(layer))
        assert (layer.experts.backend_name, layer.experts._activation.name) == (
            "torch",
            name.split()[0],
        )
        torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)


@pytest.mark.smoke
def test_outputs_and_gradients_match():
    on_ranks(1, compare)
