"""`with_fused_experts` on each of Megatron-Bridge's MoE families, against Megatron's experts."""

import functools
import inspect
import re
from unittest import mock

import pytest
import torch
import transformers
from megatron.core.transformer.moe.moe_layer import MoELayer

from moe_plugin.errors import SettingError
from moe_plugin.megatron import with_fused_experts
from tests.support.bridge import ON_THE_CPU, built, import_bridge
from tests.support.ranks import on_ranks
from tests.support.te_source import run_tes_own_layers

import_bridge()
from megatron.bridge import AutoBridge  # noqa: E402
from megatron.bridge.models.conversion.model_bridge import ModelConfigNotSupportedError  # noqa: E402

LAYERS, HIDDEN = 4, 64
# Patterns of the keys in transformers' configs, which every family spells its own way.
SIZES = {
    "num_hidden_layers|depth": LAYERS,
    "(out_|text_)?hidden_size": HIDDEN,
    r"\w*intermediate_size\w*|moe_latent_size|\w+_lora_rank": 32,
    "(n|num|moe_num)_(local_|routed_)?experts": 8,
    "num_experts_per_tok(en)?|moe_k|top_k_experts|moe_topk": 2,
    "num_(attention_|key_value_)?heads|num_attention_groups": 4,
    "n_group|topk_group|first_k_dense_replace": 1,
    "vocab_size(_per_layer_input)?": 256,
    "pad_token_id": 0,
}
IN_FP32 = {"params_dtype": torch.float32, "bf16": False, "fp16": False, "init_method_std": 0.2}
# These need kernels or streams that a CPU lacks, and change no result.
IN_FP32 |= dict.fromkeys(["moe_permute_fusion", "moe_router_fusion", "apply_rope_fusion"], False)
IN_FP32 |= {"moe_token_dispatcher_type": "alltoall"}


def shrunk(fields):
    layers, small = fields.get("num_hidden_layers"), {}
    for key, value in fields.items():
        if key == "per_layer_config":
            value = {LAYERS - 1: shrunk([*value.values()][-1])} if value else value
        elif isinstance(value, dict):
            value = shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            value = value[:1] + value[1 - LAYERS :]
        elif type(value) is int:
            value = next((n for keys, n in SIZES.items() if re.fullmatch(keys, key)), value)
        small[key] = value
    return small


def merged(fields, changes):
    return fields | {
        key: merged(fields.get(key) or {}, value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def build(model_type, architecture, changes, wrap):
    """Through the family's builder, or its provider if it has none."""
    kind = transformers.CONFIG_MAPPING[model_type]
    fields = merged(shrunk(kind().to_dict()), changes | {"architectures": [architecture]})
    by_provider = fields.pop("by_provider", False)
    published = kind.from_dict(fields)
    if "rope_theta" in changes:  # transformers moves it, and Bridge reads it where it was.
        published.rope_theta = changes["rope_theta"]
    bridge = AutoBridge.from_hf_config(published)
    try:
        config = None if by_provider else bridge.get_model_config()
    except ModelConfigNotSupportedError:
        config = None
    config = config or bridge.to_megatron_provider(load_weights=False)
    for name, value in (ON_THE_CPU | IN_FP32).items():
        setattr(config, name, value)
    if hasattr(config, "provide"):
        return built(wrap(config))[0]
    with mock.patch("torch.cuda.is_available", return_value=True):
        return bridge.get_model(wrap(config), load_weights=False, wrap_with_ddp=False)[0]


def stand_in_for_the_linear_attentions():
    """They need mamba-ssm and flash-linear-attention, and only the MoE layers are called."""
    from megatron.core.ssm import gated_delta_net, mamba_mixer

    def init(self, config, *_, **__):
        torch.nn.Module.__init__(self)
        self.config = config

    for kind in (mamba_mixer.MambaMixer, *vars(gated_delta_net).values()):
        if isinstance(kind, type) and issubclass(kind, torch.nn.Module):
            kind.__init__ = init


def parameters(layer):
    """By `TEGroupedMLP`'s names."""
    return {
        re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name): parameter
        for name, parameter in layer.named_parameters()
    }


def outcome(layer):
    torch.manual_seed(0)
    for _, parameter in sorted(parameters(layer).items()):
        parameter.data.normal_(0, 0.3)
    # Large enough to meet the clamps.
    tokens = torch.randn(24, 1, layer.config.hidden_size).mul(2).requires_grad_()
    takes_ids = "input_ids" in inspect.signature(layer.forward).parameters  # For hash routing.
    output, _ = layer(tokens, **{"input_ids": torch.arange(24)[None]} if takes_ids else {})
    output.backward(torch.randn_like(output))
    gradients = {name: each.grad for name, each in parameters(layer).items()}
    return {"output": output, "tokens": tokens.grad} | gradients


def compare(*family):
    run_tes_own_layers()
    stand_in_for_the_linear_attentions()
    try:
        fused = build(*family, functools.partial(with_fused_experts, backend="torch"))
    except SettingError as error:
        return str(error)
    models = build(*family, lambda config: config), fused
    layers = [[each for each in model.modules() if isinstance(each, MoELayer)] for model in models]
    assert layers[0]
    for theirs, ours in zip(*layers, strict=True):
        assert type(theirs.experts).__name__ in ("TEGroupedMLP", "SequentialMLP")
        assert ours.experts.backend_name == "torch"
        wanted, actual = outcome(theirs), outcome(ours)
        assert actual.keys() == wanted.keys()
        for name, value in wanted.items():
            if value is not None and value.any():
                assert (actual[name] - value).norm() <= 1e-4 * value.norm(), name
            else:
                assert actual[name] is None or not actual[name].any(), name
    return "matches"


def family(model_type, architecture, verdict="matches", in_ci=False, **changes):
    case = (model_type, architecture, changes), verdict
    return pytest.param(*case, id=architecture, marks=() if in_ci else pytest.mark.exhaustive)


YARN = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
YARN |= {"beta_fast": 32, "beta_slow": 1}
GEMMA = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
GEMMA |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
SIGMOID = {"scoring_func": "sigmoid"}
KDA = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
MIMO = {
    "rope_theta": 1e4,
    "swa_rope_theta": 1e4,
    "sliding_window_size": 8,
    "layernorm_epsilon": 1e-5,
}
MIMO |= {
    "hybrid_layer_pattern": [0, 1, 1, 0],
    "moe_layer_freq": [0, 1, 1, 1],
    "swa_num_key_value_heads": 4,
}
SARVAM = {"rope_theta": 1e4, "first_k_dense_replace": 1, "num_shared_experts": 1, "num_experts": 8}


@pytest.mark.parametrize(
    ("family", "verdict"),
    [
        family(
            "deepseek_v4",
            "DeepseekV4ForCausalLM",
            in_ci=True,
            o_groups=2,
            rope_parameters={"compress": YARN},
        ),
        family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", in_ci=True),
        family("nemotron_h", "NemotronHForCausalLM", in_ci=True),
        family("gemma4_text", "Gemma4ForCausalLM", in_ci=True, **GEMMA),
        family("bailing_moe_v2", "BailingMoeV2ForCausalLM"),
        family("beam", "BeamForCausalLM"),
        family("deepseek_v3", "DeepseekV3ForCausalLM"),
        family("diffusion_gemma", "DiffusionGemmaForBlockDiffusion", text_config=GEMMA),
        family("ernie4_5_moe", "Ernie4_5_MoeForCausalLM"),
        family("ernie4_5_vl_moe", "Ernie4_5_VLMoeForConditionalGeneration"),
        family("exaone_moe", "ExaoneMoeForCausalLM"),
        family(
            "gemma4",
            "Gemma4ForConditionalGeneration",
            text_config=GEMMA,
            vision_config={"num_hidden_layers": 1},
        ),
        family("glm4_moe", "Glm4MoeForCausalLM"),
        family("glm4_moe_lite", "Glm4MoeLiteForCausalLM"),
        family(
            "glm4v_moe",
            "Glm4vMoeForConditionalGeneration",
            text_config={"head_dim": 16, "use_qk_norm": False},
        ),
        family(
            "glm5_next",
            "Glm5NextForConditionalGeneration",
            text_config={"linear_attn_config": KDA} | SIGMOID,
        ),
        family("glm_moe_dsa", "GlmMoeDsaForCausalLM", indexer_rope_interleave=True),
        family("gpt_oss", "GptOssForCausalLM"),
        family("hy_v3", "HYV3ForCausalLM"),
        family("deepseek_v3", "KimiK2ForCausalLM", **SIGMOID),
        family("mimo_v2_flash", "MiMoV2FlashForCausalLM", **MIMO | SIGMOID),
        family("minimax_m2", "MiniMaxM2ForCausalLM"),
        family("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration"),
        family("muse_spark_text", "MuseSparkForCausalLM", "its experts are .*MuseSparkExperts"),
        family(
            "nemotron_h_omni",
            "NemotronH_Omni_Reasoning_V3",
            text_config={"num_nextn_predict_layers": 1},
        ),
        family("olmoe", "OlmoeForCausalLM"),
        family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
        family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", by_provider=True),
        family("qwen3_moe", "Qwen3MoeForCausalLM"),
        family("qwen3_next", "Qwen3NextForCausalLM"),
        family("qwen3_omni_moe", "Qwen3OmniMoeForConditionalGeneration"),
        family("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"),
        family("qwen4_exp_text", "Qwen4ExpForCausalLM"),
        family("sarvam_mla", "SarvamMLAForCausalLM", **SARVAM),
        family("sarvam_moe", "SarvamMoEForCausalLM", **SARVAM),
        family("step3p5", "Step3p5ForCausalLM", swiglu_limits=[0.0, 0.0, 1.0, 2.0]),
    ],
)
def test_a_familys_layers_match_megatrons_or_are_refused(family, verdict):
    [actual] = on_ranks(1, compare, *family)
    assert re.search(verdict, actual), actual
