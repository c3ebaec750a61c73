"""Megatron-Bridge's real code: its providers, weight mappings and config files."""

import dataclasses
import functools
import os
from unittest import mock

import pytest
import torch
from megatron.core.transformer import TransformerConfig

from moe_plugin.backends.activation import Activation
from moe_plugin.errors import SettingError
from moe_plugin.megatron import gpt_spec, with_fused_experts
from moe_plugin.training import ranks
from tests.support.bridge import ON_THE_CPU, built, import_bridge, stand_in_for
from tests.support.gpt_job import experts_of
from tests.support.moe_layer import SETTINGS, moe_layer, outcome
from tests.support.ranks import on_ranks
from tests.support.te_source import run_tes_own_layers

import_bridge()
from megatron.bridge import AutoBridge  # noqa: E402
from megatron.bridge.training.model_load_save import load_model_config  # noqa: E402
from megatron.bridge.training.utils.config_utils import _ConfigContainerBase  # noqa: E402

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 128}
SIZES |= {"num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 16},
}


def compare_situ_modules():
    stand_in_for("fla", "fla.modules")  # Only Kimi's attention calls it.
    from megatron.bridge.models.inkling.modeling_inkling2 import spec as inkling
    from megatron.bridge.models.kimi import kimi_k3_spec as kimi
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.process_groups_config import ProcessGroupCollection

    run_tes_own_layers()
    settings = {"use_te_activation_func": True, "add_bias_linear": False}
    with moe_layer(**settings, **ON_THE_CPU, moe_grouped_gemm=True) as plain:
        config, groups = plain.config, ProcessGroupCollection.use_mpu_process_groups()
        config.inkling2_mlp_gate_softcap, config.inkling2_mlp_up_softcap = 0.7, 1.5
        config.inkling2_compile_ops = False
        config.moe_latent_size = config.moe_shared_expert_intermediate_size = 16  # Kimi needs both.
        for family, caps in ((kimi, (4, 25)), (inkling, (0.7, 1.5))):
            spec = family._with_situ_activation(get_moe_module_spec(num_experts=4))
            specs = spec, with_fused_experts(spec, backend="torch")
            with mock.patch("torch.cuda.is_available", return_value=True):
                theirs, ours = (
                    each(config=config, pg_collection=groups, layer_number=1) for each in specs
                )
            assert ours.experts._activation == Activation.named("situ_glu", softcaps=caps)
            outcomes = map(outcome, (ours, theirs))
            torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)


def test_kimi_k3s_and_inklings_own_activations():
    on_ranks(1, compare_situ_modules)


def published(folder, family):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(folder)
    return model


def load_and_export(folder, settings):
    run_tes_own_layers()
    bridge, results = AutoBridge.from_hf_pretrained(folder), {}
    for fused in (False, True):
        provider = bridge.to_megatron_provider(load_weights=False)
        vars(provider).update(settings, **ON_THE_CPU)
        [model] = built(with_fused_experts(provider) if fused else provider)
        bridge.load_hf_weights([model])
        [experts] = experts_of(model)
        exported = dict(bridge.export_hf_weights([model], show_progress=False))
        results[type(experts).__name__] = dict(experts.named_parameters()), exported
    torch.testing.assert_close(results["FusedExperts"], results["TEGroupedMLP"], rtol=0, atol=0)
    return {name: value.float().numpy() for name, value in exported.items() if "experts" in name}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"expert_model_parallel_size": 2, "moe_mlp_glu_interleave_size": 4}),
        ("qwen3_moe", {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 2}),
        ("gpt_oss", {"expert_model_parallel_size": 2}),
    ],
    ids=str,
)
def test_published_weights_load_and_export_as_with_megatrons_experts(tmp_path, family, settings):
    from safetensors.torch import load_file

    published(tmp_path, family)
    exported, _ = on_ranks(2, load_and_export, str(tmp_path), settings)
    wanted = {k: v for k, v in load_file(tmp_path / "model.safetensors").items() if "experts" in k}
    assert wanted
    actual = {name: torch.tensor(value).bfloat16() for name, value in exported.items()}
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


@dataclasses.dataclass
class RunConfig(_ConfigContainerBase):
    model: object


def model_config(folder, kind, spec):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    bridge = AutoBridge.from_hf_pretrained(folder)
    config = bridge.to_megatron_provider(False) if kind == "provider" else bridge.get_model_config()
    for name, value in ON_THE_CPU.items():
        setattr(config, name, value)
    if spec == "a family's":
        config.transformer_layer_spec = functools.partial(
            get_gpt_decoder_block_spec, use_transformer_engine=True
        )
    return bridge, config


def kind_of_experts(bridge, config):
    if hasattr(config, "provide"):
        model = built(config)
    else:
        with mock.patch("torch.cuda.is_available", return_value=True):
            model = bridge.get_model(config, load_weights=False, wrap_with_ddp=False)
    [experts] = experts_of(model[0])
    return type(experts).__name__, getattr(experts, "need_backward_dw", bool)()


def build_save_and_build_again(folder, kind, spec):
    from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

    run_tes_own_layers()
    bridge, config = model_config(folder, kind, spec)
    run = RunConfig(config)
    if spec == "the flag's":
        config.transformer_layer_spec, os.environ["MOE_PLUGIN_OPTIONS"] = gpt_spec, "delay_wgrad=1"
    else:
        run.model = with_fused_experts(run.model, delay_wgrad=True)
    run = process_config_with_overrides(run, cli_overrides=["model.seq_length=64"])
    run.to_yaml(str(folder / "run_config.yaml"))
    assert "moe_plugin" not in (folder / "run_config.yaml").read_text()
    return [
        kind_of_experts(bridge, each) for each in (run.model, load_model_config(str(folder))[0])
    ]


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("provider", "the default"),
        ("provider", "a family's"),
        ("builder", "the default"),
        ("builder", "a family's"),
        ("builder", "the flag's"),
    ],
)
def test_one_line_adds_the_experts_and_the_saved_config_needs_no_plugin(tmp_path, kind, spec):
    published(tmp_path, "qwen3_moe")
    [kinds] = on_ranks(1, build_save_and_build_again, tmp_path, kind, spec)
    assert kinds == [("FusedExperts", True), ("TEGroupedMLP", False)]


def build_the_hybrid_spec_and_what_it_saves():
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.spec_utils import import_module
    from megatron.training.models.hybrid import HybridModelBuilder, HybridModelConfig

    run_tes_own_layers()
    config = HybridModelConfig(
        transformer=TransformerConfig(**SETTINGS | ON_THE_CPU),
        hybrid_stack_spec=import_module(("moe_plugin.megatron", "hybrid_spec")),
        hybrid_layer_pattern="E",
        vocab_size=32,
    )
    saved = config.as_dict()
    assert "moe_plugin" not in str(saved)
    with (
        ranks.model_parallel(config.transformer),
        mock.patch("torch.cuda.is_available", return_value=True),
    ):
        groups = ProcessGroupCollection.use_mpu_process_groups()
        configs = config, HybridModelConfig.from_dict(saved)
        models = [HybridModelBuilder(each).build_model(groups) for each in configs]
    return [type(experts).__name__ for model in models for experts in experts_of(model)]


def test_a_saved_hybrid_spec_has_megatrons_own_moe_layer():
    kinds = on_ranks(1, build_the_hybrid_spec_and_what_it_saves)
    assert kinds == [["FusedExperts", "TEGroupedMLP"]]


def test_the_flags_spec_does_not_replace_a_providers_layers(tmp_path):
    published(tmp_path, "qwen3_moe")
    with pytest.raises(SettingError, match=r"write cfg.model = with_fused_experts\(cfg.model\)"):
        gpt_spec(model_config(tmp_path, "provider", None)[1])
