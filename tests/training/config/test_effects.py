"""Each field of Megatron's three configs takes effect, or is refused."""

import os
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from moe_plugin.errors import SettingError
from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.training.config import load_config
from moe_plugin.training.config.effects import NEEDS
from moe_plugin.training.config.megatron_config import MODEL_OPTIONS
from moe_plugin.training.config.saved_runs import megatron_config_of_run
from moe_plugin.training.config.sections import TrainingSection
from moe_plugin.training.stack import find_stack
from tests.support.fields import ALSO, COMPANY, FIELDS, other_values, outcome
from tests.support.ranks import on_ranks
from tests.support.training import PP, TINY

pytestmark = pytest.mark.smoke
_LISTED = yaml.safe_load(Path(__file__).with_name("refused_fields.yaml").read_text())
REFUSED = {f"{section}.{name}" for section, names in _LISTED.items() for name in names.split()}


def built(*overrides):
    return megatron_config_of_run(load_config(TINY, overrides))


def test_every_field_has_been_looked_at():
    assert not FIELDS.keys() - NEEDS.keys() - REFUSED, "list it in effects.py, or as refused"
    assert not NEEDS.keys() & REFUSED


@pytest.mark.skipif(not megatron_at_least("0.21"), reason="needs the latest release's fields")
def test_no_field_is_misspelt():
    own = {f"model.{field.name}" for schema in MODEL_OPTIONS for field in fields(schema)}
    own |= {f"training.{field.name}" for field in fields(TrainingSection)}
    gone = {"model.moe_use_legacy_grouped_gemm"}
    assert NEEDS.keys() - FIELDS.keys() - own == gone


def test_a_switch_with_no_effect_is_refused_unless_it_has_its_default():
    switches = {key: FIELDS[key].default for key in sorted(REFUSED & FIELDS.keys())}
    switches = {key: default for key, default in switches.items() if isinstance(default, bool)}
    assert "model.apply_residual_connection_post_layernorm" in switches
    built(*(f"{key}={default}" for key, default in switches.items()))
    for key, default in list(switches.items())[::8]:
        with pytest.raises(SettingError, match=f"{key}={not default} is not supp.* use {default}"):
            built(f"{key}={not default}")


def test_an_idle_setting_of_speed_alone_draws_a_warning(caplog):
    built("ddp.bucket_size=4", "ddp.overlap_grad_reduce=true")
    assert not caplog.messages
    built("ddp.bucket_size=4")
    assert caplog.messages == ["ddp.bucket_size has no effect without ddp.overlap_grad_reduce"]


@pytest.mark.parametrize(
    ("setting", "feature"),
    [
        ("model.yarn_rotary_scaling_factor=4", "model.position_embedding_type=YaRN"),
        ("model.kv_lora_rank=32", "model.multi_latent_attention=true"),
        ("model.window_attn_skip_freq=2", "model.window_size=[3,0]"),
        ("model.moe_router_num_groups=2", "model.moe_router_group_topk=1"),
        ("model.moe_shared_expert_gate=true", "model.moe_shared_expert_intermediate_size=32"),
        ("model.moe_token_drop_policy=position", "model.moe_expert_capacity_factor=1"),
        ("model.first_last_layers_bf16=true", "experts.fp8=blockwise"),
        ("optimizer.hysteresis=4", "optimizer.params_dtype=float16"),
        ("optimizer.loss_scale=4", "model.bf16=true"),
        ("ddp.reduce_scatter_with_fp32_accumulation=1", "optimizer.use_distributed_optimizer=1"),
        (
            "training.lr_wsd_decay_style=cosine",
            "training.lr_decay_style=WSD training.lr_wsd_decay_steps=5",
        ),
    ],
)
def test_a_numerics_setting_is_refused_without_its_feature(setting, feature):
    key = setting.partition("=")[0]
    assert built(setting, *feature.split()).ignored == {}
    with pytest.raises(SettingError, match=f"{key} has no effect without .* or remove {key}"):
        built(setting)


@pytest.mark.parametrize(
    ("key", "value", "switch"),
    [
        ("model.rotary_base", 500, "model.position_embedding_type=none"),
        ("model.moe_aux_loss_coeff", 0.1, "model.moe_router_load_balancing_type=none"),
        ("model.glu_linear_offset", 1, "model.gated_linear_unit=false"),
    ],
)
def test_only_a_later_override_may_turn_a_settings_feature_off(key, value, switch):
    assert [*built(f"{key}={value}", switch).ignored] == [key]
    for overrides in ((switch, f"{key}={value}"), (f"{key}={value}", switch, f"{key}={value}")):
        with pytest.raises(SettingError, match=f"{key} has no effect without"):
            built(*overrides)


@pytest.mark.parametrize("impl", [(), ("model.transformer_impl=local",)])
def test_fp8_for_the_whole_model_is_refused_without_transformer_engines_layers(impl):
    if not (impl or find_stack().no_te):
        pytest.skip("Transformer Engine's layers run here")
    with pytest.raises(SettingError, match=r"use experts\.fp8=blockwise_hybrid in place of model"):
        built("model.fp8=hybrid", "model.fp8_recipe=blockwise", *impl)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{PP} model.pipeline_dtype=bfloat16", "is not the torch.float32 that stages pass on"),
        ("model.bf16=true model.fp32_residual_connection=true", "needs Transformer Engine's"),
    ],
)
def test_what_would_crash_in_the_first_step_is_refused(overrides, message):
    with pytest.raises(SettingError, match=message):
        built(*overrides.split())


# These act without being read in the tiny model's step.
_UNREAD = {
    "Megatron turns it into another field": """ffn_hidden_size init_method_std moe_layer_recompute
        embedding_init_method_std""",
    "add_bias_linear implies it": "add_qkv_bias",
    "the fused experts always do it": "bias_activation_fusion use_fused_weighted_squared_relu",
}
# These take effect only with what a CPU lacks.
_REFUSED_HERE = {
    "Transformer Engine": """transformer_impl=transformer_engine cpu_offloading moe_latent_size
        fine_grained_activation_offloading fp32_residual_connection layernorm_zero_centered_gamma
        fp8 fp8_wgrad moe_router_padding_for_quantization moe_router_padding_for_fp8
        moe_single_grouped_weight moe_single_grouped_bias moe_use_norm_before_up_proj
        use_precision_aware_optimizer optimizer_cpu_offload""",
    "Apex": "defer_embedding_wgrad_compute memory_efficient_layer_norm",
    "DeepEP": "moe_token_dispatcher_type=flex moe_enable_deepep",
}


def _listed(names, table):
    return not set(names).isdisjoint(" ".join(table.values()).split())


def outcome_in(folder, *arguments):
    os.chdir(folder)  # for the fields that name a folder to write
    return outcome(folder, *arguments)


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", [k for k in FIELDS if k in NEEDS and NEEDS[k] in COMPANY])
def test_a_field_that_is_accepted_is_read_and_trains(tmp_path_factory, key):
    name = key.partition(".")[2]
    for value in other_values(key):
        names = (name, f"{name}={value}")
        company = " ".join([COMPANY[NEEDS[key]], *(ALSO.get(each, "") for each in names)]).split()
        company += [] if "fp16" in f"{key} {company}" else ["model.bf16=true"]
        overrides = [*company, f"{key}={value}"]
        ranks = 2 if "parallel_size=" in " ".join(overrides) else 1
        found = on_ranks(ranks, outcome_in, tmp_path_factory.mktemp("run"), key, *overrides)
        if _listed(names, _REFUSED_HERE):
            wanted = "refused"
        else:
            wanted = "ignored" if _listed(names, _UNREAD) else "read"
        assert {each.partition(":")[0] for each in found} == {wanted}, (value, found)
