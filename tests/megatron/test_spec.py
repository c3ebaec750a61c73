"""`with_fused_experts` on specs."""

import pytest
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.multi_token_prediction import get_mtp_layer_spec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

import moe_plugin
from moe_plugin.errors import SettingError
from moe_plugin.layer.options import Options
from moe_plugin.megatron import with_fused_experts
from moe_plugin.megatron.moe_layer import FusedMoELayer, class_and_submodules
from moe_plugin.megatron.versions import megatron_at_least

pytestmark = pytest.mark.smoke


def is_fused(layer_spec):
    return issubclass(class_and_submodules(layer_spec.submodules.mlp)[0], FusedMoELayer)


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
    [field] = [name for name in vars(mtp.submodules) if name.endswith("_layer")]
    assert is_fused(getattr(with_fused_experts(mtp).submodules, field))
    assert not is_fused(getattr(mtp.submodules, field))


def test_a_spec_with_no_experts_is_an_error():
    dense = get_gpt_layer_local_spec()
    for spec in (dense, TransformerBlockSubmodules(layer_specs=[dense])):
        with pytest.raises(SettingError, match="has no MoE layer; build it with num_experts"):
            with_fused_experts(spec)


def test_options_are_checked_at_once():
    with pytest.raises(SettingError, match="backend='tritan' is not supported"):
        with_fused_experts(get_gpt_layer_local_spec(num_experts=4), backend="tritan")


def test_options_from_the_environment(monkeypatch):
    def parsed(text):
        monkeypatch.setenv("MOE_PLUGIN_OPTIONS", text)
        return Options.from_environment()

    assert parsed("backend=Triton, delay_wgrad = True layout=None") == Options("triton", None, True)
    assert parsed("") == Options()
    with pytest.raises(SettingError, match="MOE_PLUGIN_OPTIONS holds 'delay=1'; write key=value"):
        parsed("delay=1")


def test_the_last_wrapping_gives_the_options():
    twice = with_fused_experts(with_fused_experts(get_gpt_layer_local_spec(num_experts=4)), "torch")
    assert class_and_submodules(twice.submodules.mlp)[0].options == Options("torch")


@pytest.mark.skipif(not megatron_at_least("0.21"), reason="older releases save no callable")
def test_a_fused_spec_is_saved_as_the_original():
    from megatron.training.config.utils import serialize_value

    spec = get_gpt_layer_local_spec(num_experts=4)
    assert "mlp" in serialize_value(spec)["submodules"]
    assert serialize_value(with_fused_experts(spec)) == serialize_value(spec)
