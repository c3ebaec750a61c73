"""`enable()`, and what keeps the plugin from being off in silence."""

import copy
import dataclasses
import inspect
import logging
import os
import pickle
from unittest import mock

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

import moe_plugin
from moe_plugin.errors import SettingError
from moe_plugin.megatron import with_fused_experts
from moe_plugin.megatron.compat import Scope, apply_patches
from moe_plugin.training import ranks
from tests.megatron.test_moe_layer import DoublingLayer, OtherExperts, spec_with
from tests.support.gpt_job import LENGTH, MODEL, VOCABULARY, experts_of
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.smoke
CONFIG = MODEL | {"transformer_impl": "local", "normalization": "LayerNorm"}


def in_a_job(test, *arguments):
    apply_patches(Scope.CRASHES)
    with ranks.model_parallel(config := TransformerConfig(**CONFIG)):
        ranks.seed_step(0, 0)
        return test(config, *arguments)


def build(config, spec=None):
    spec = spec or get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return GPTModel(config, spec, VOCABULARY, LENGTH)


def call(model):
    return model(torch.arange(LENGTH)[None], torch.arange(LENGTH)[None], None)


def kinds(model):
    return {type(experts).__name__ for experts in experts_of(model)}


def enable_twice(config):
    before, signature = build(config), inspect.signature(MoELayer)
    os.environ["MOE_PLUGIN_OPTIONS"] = "layout=stacked,delay_wgrad=true"
    moe_plugin.enable("torch")
    moe_plugin.enable(delay_wgrad=False)
    assert inspect.signature(MoELayer) == signature

    family = build(config, spec_with(DoublingLayer))
    assert (kinds(before), kinds(family)) == ({"SequentialMLP"}, {"FusedExperts"})
    layer = family.decoder.layers[0].mlp
    assert isinstance(layer, DoublingLayer)
    assert layer.factor == 2
    assert vars(layer.options) == {
        "backend": "auto",
        "layout": "stacked",
        "delay_wgrad": False,
        "fp8": None,
        "fused_routing": True,
        "verify": 0,
    }
    assert type(copy.copy(before.decoder.layers[0].mlp)) is MoELayer
    for wrapped in (
        build(config, with_fused_experts(spec_with())),
        build(with_fused_experts(config)),
    ):
        assert not experts_of(wrapped)[0].linear_fc1.stacked  # The nearer request wins.
    with pytest.raises(SettingError, match=r"its experts are .*\.OtherExperts"):
        build(config, spec_with(experts=OtherExperts))


def test_enable_reaches_every_layer_that_is_built_afterwards():
    on_ranks(1, in_a_job, enable_twice)


def test_a_mistake_in_enable_is_an_error_at_once():
    with pytest.raises(SettingError, match="backend='tritan' is not supported"):
        moe_plugin.enable("tritan")
    with pytest.raises(TypeError, match="'delay'"):
        moe_plugin.enable(delay=True)


def build_from_a_pickle(config, pickled):
    return kinds(build(pickle.loads(pickled))), kinds(build(config))


def test_a_wrapped_config_reaches_its_own_layers_in_another_process():
    pickled = pickle.dumps(with_fused_experts(TransformerConfig(**CONFIG)))
    assert on_ranks(1, in_a_job, build_from_a_pickle, pickled) == [
        ({"FusedExperts"}, {"SequentialMLP"})
    ]


def drop_the_spec(config):
    with_fused_experts(spec := spec_with())
    return build(config, spec)


def rebuild_the_config(config):
    return build(dataclasses.replace(with_fused_experts(config)))


def enable_too_late(config):
    model = build(config)
    moe_plugin.enable()
    return model


def expect_an_error(config, mistake):
    model = mistake(config)
    for entry in (model, model.build_schedule_plan):
        with pytest.raises(SettingError, match="none of the 2 MoE layers of this GPTModel has the"):
            call(entry)


@pytest.mark.parametrize("mistake", [drop_the_spec, rebuild_the_config, enable_too_late])
def test_a_model_that_the_plugin_did_not_reach_is_an_error(mistake):
    on_ranks(1, in_a_job, expect_an_error, mistake)


def call_unfit_models(config):
    replaced, quantised = (build(with_fused_experts(config)) for _ in range(2))
    for layer in replaced.decoder.layers:
        layer.mlp.experts = torch.nn.Identity()
    with pytest.raises(SettingError, match=r"none of the 2 MoE layers .* they have Identity"):
        call(replaced)
    quantised.output_layer.weight_quantizer = torch.nn.Identity()
    with pytest.raises(SettingError, match="ModelOpt's quantisers"):
        call(quantised)
    dense = TransformerConfig(**CONFIG | {"num_moe_experts": None, "moe_ffn_hidden_size": None})
    with pytest.raises(SettingError, match="has no MoE layer; set num_moe_experts"):
        call(build(with_fused_experts(dense)))


def test_a_wrapped_configs_model_is_checked_even_beside_a_fused_one():
    on_ranks(1, in_a_job, call_unfit_models)


def call_a_teacher_and_a_student(config):
    student, teacher = build(with_fused_experts(config)), build(config)
    build(with_fused_experts(config))  # A model that was dropped does not count.
    with mock.patch.object(logging.getLogger("moe_plugin.megatron.coverage"), "handle") as log:
        for model in (teacher, student, student):
            call(model)
    return [each.args[0].getMessage() for each in log.call_args_list]


def test_the_job_is_told_once_how_many_layers_are_ours():
    assert on_ranks(2, in_a_job, call_a_teacher_and_a_student) == [
        ["moe_plugin runs 2 of the 4 MoE layers on rank 0, on the torch backend."],
        [],
    ]
