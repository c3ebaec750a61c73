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
from moe_plugin.training.config.megatron_config import MODEL_OPTIONS, build_megatron_config
from tests.support.fields import COMPANY, FIELDS, other_values, outcome
from tests.support.ranks import on_ranks
from tests.support.training import PP, TINY

pytestmark = pytest.mark.smoke
_LISTED = yaml.safe_load(Path(__file__).with_name("refused_fields.yaml").read_text())
REFUSED = {f"{section}.{name}" for section, names in _LISTED.items() for name in names.split()}


def built(*overrides):
    return build_megatron_config(load_config(TINY, overrides))


def test_every_field_has_been_looked_at():
    assert not FIELDS.keys() - NEEDS.keys() - REFUSED, "list it in effects.py, or as refused"
    assert not NEEDS.keys() & REFUSED


@pytest.mark.skipif(not megatron_at_least("0.21"), reason="needs the latest release's fields")
def test_no_field_is_misspelt():
    own = {f"model.{field.name}" for schema in MODEL_OPTIONS for field in fields(schema)}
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


def test_a_field_that_tunes_what_is_off_draws_a_warning(caplog):
    built("optimizer.hysteresis=4", "model.fp16=true")
    assert not caplog.messages
    built("optimizer.hysteresis=4")
    assert caplog.messages == ["optimizer.hysteresis has no effect without fp16"]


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


def outcome_in(folder, *arguments):
    os.chdir(folder)  # for the fields that name a folder to write
    return outcome(folder, *arguments)


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", [k for k in FIELDS if k in NEEDS and NEEDS[k] in COMPANY])
def test_a_field_that_is_accepted_is_read_and_trains(tmp_path_factory, key):
    company = COMPANY[NEEDS[key]].split()
    company += [] if "fp16" in f"{key} {company}" else ["model.bf16=true"]
    for value in other_values(key):
        overrides = [*company, f"{key}={value}"]
        ranks = 2 if "parallel_size=" in " ".join(overrides) else 1
        found = on_ranks(ranks, outcome_in, tmp_path_factory.mktemp("run"), key, *overrides)
        unread = key.partition(".")[2] in " ".join(_UNREAD.values()).split()
        assert set(found) != {"ignored"} or unread, value
