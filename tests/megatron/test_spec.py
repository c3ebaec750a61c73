"""`with_fused_experts` on specs."""

import pytest
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.multi_token_prediction import get_mtp_layer_spec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

import moe_plugin
from moe_plugin.errors import SettingError
from moe_plugin.megatron import with_fused_experts
from moe_plugin.megatron.experts import FusedExperts
from moe_plugin.megatron.spec import parse_options

pytestmark = pytest.mark.smoke


def experts_entry(layer_spec):
    mlp = layer_spec.submodules.mlp
    return (mlp.keywords["submodules"] if hasattr(mlp, "keywords") else mlp.submodules).experts


def is_fused(layer_spec):
    entry = experts_entry(layer_spec)
    return repr(FusedExperts) in repr(entry)


def test_a_layer_spec_is_copied():
    spec = get_gpt_layer_local_spec(num_experts=4)
    fused = moe_plugin.megatron.with_fused_experts(spec)
    assert is_fused(fused)
    assert not is_fused(spec)


def test_a_block_keeps_its_dense_layers():
    dense, sparse = get_gpt_layer_local_spec(), get_gpt_layer_local_spec(num_experts=4)
    block = TransformerBlockSubmodules(layer_specs=[dense, sparse, sparse])
    first, *others = with_fused_experts(block).layer_specs
    assert first == dense
    assert [is_fused(layer) for layer in (*others, *block.layer_specs[1:])] == [
        True,
        True,
        False,
        False,
    ]


def test_multi_token_prediction_and_hybrid_specs():
    try:
        from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec as hybrid
    except ImportError:  # before 0.18
        from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec as hybrid
    assert is_fused(with_fused_experts(hybrid).submodules.moe_layer)
    assert not is_fused(hybrid.submodules.moe_layer)

    mtp = get_mtp_layer_spec(get_gpt_layer_local_spec(num_experts=4), use_transformer_engine=False)
    assert "FusedExperts" in repr(with_fused_experts(mtp))
    assert "FusedExperts" not in repr(mtp)


def test_a_spec_with_no_experts_is_an_error():
    dense = get_gpt_layer_local_spec()
    for spec in (dense, TransformerBlockSubmodules(layer_specs=[dense])):
        with pytest.raises(SettingError, match="has no MoE layer; build it with num_experts"):
            with_fused_experts(spec)


def test_options_are_checked_at_once():
    with pytest.raises(SettingError, match="backend='tritan' is not supported"):
        with_fused_experts(get_gpt_layer_local_spec(num_experts=4), backend="tritan")


def test_options_from_the_environment():
    wanted = {"backend": "triton", "delay_wgrad": True, "layout": None}
    assert parse_options("backend=Triton, delay_wgrad = True layout=None") == wanted
    assert parse_options("") == {}
    with pytest.raises(SettingError, match="MOE_PLUGIN_OPTIONS holds 'delay=1'; write key=value"):
        parse_options("delay=1")
