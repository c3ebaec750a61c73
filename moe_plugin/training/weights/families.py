"""Each family's config.json, as keys of the `model` section, and back.

The tables may lose something either way. So a config is checked against what comes back from them,
and a model is exported only if it comes back unchanged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from moe_plugin.errors import SettingError
from moe_plugin.training.weights.architecture import Model, canonical, differences

Json = dict[str, Any]


class Family(NamedTuple):
    name: str  # its model_type
    model_class: str
    same: dict[str, str]  # their key for each of ours whose value is the same
    ours: Model  # what all its models have
    theirs: Json  # what we require of them
    to_model: Callable[[Json], Model]
    to_config: Callable[[Model], Json]  # from a canonical one


_SAME = {
    "vocab_size": "vocab_size",
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "layernorm_epsilon": "rms_norm_eps",
    "share_embeddings_and_output_weights": "tie_word_embeddings",
    "moe_router_topk": "num_experts_per_tok",
}
_GROUPED = _SAME | {"kv_channels": "head_dim", "num_moe_experts": "num_local_experts"}
_SWIGLU = {
    "normalization": "RMSNorm",
    "activation_func": "silu",
    "gated_linear_unit": True,
    "add_bias_linear": False,
}
_YARN = {
    "yarn_rotary_scaling_factor": "factor",
    "yarn_original_max_position_embeddings": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_correction_range_round_to_int": "truncate",
}
_MSCALES = {"yarn_mscale": "mscale", "yarn_mscale_all_dim": "mscale_all_dim"}
_ROPE_CHECKED = ("rope_type", "attention_factor", "mscale_all_dim")
# What transformers takes for keys that `_to_config` may leave out.
_DEFAULTS = {"decoder_sparse_step": 1, "swiglu_limit": 7.0}


def _window(config: Json) -> Model:
    """transformers counts the current token, and Megatron does not."""
    return {"window_size": [size - 1, 0]} if (size := config.get("sliding_window")) else {}


def _sliding_window(model: Model) -> int | None:
    return model["window_size"] and model["window_size"][0] + 1


def _qwen3_model(config: Json) -> Model:
    step, dense = config["decoder_sparse_step"], config["mlp_only_layers"] or ()
    layers = range(config["num_hidden_layers"])
    return _window(config) | {
        "moe_layer_freq": [int(n not in dense and (n + 1) % step == 0) for n in layers],
        "moe_router_pre_softmax": not config["norm_topk_prob"],
    }


def _qwen3_config(model: Model) -> Json:
    return {
        "mlp_only_layers": [n for n, sparse in enumerate(model["moe_layer_freq"]) if not sparse],
        "norm_topk_prob": not model["moe_router_pre_softmax"],
        "use_sliding_window": bool(model["window_size"]),
        "sliding_window": _sliding_window(model),
    }


def _gpt_oss_model(config: Json) -> Model:
    windowed = [int(kind == "sliding_attention") for kind in config["layer_types"]]
    return _window(config) | {"window_attn_skip_freq": windowed}


def _gpt_oss_config(model: Model) -> Json:
    windowed = model["window_attn_skip_freq"] or [0] * model["num_layers"]
    kinds = ["sliding_attention" if each else "full_attention" for each in windowed]
    return {"layer_types": kinds, "sliding_window": _sliding_window(model) or 128}


def _deepseek_model(config: Json) -> Model:
    topk, groups, chosen = (config[key] for key in ("num_experts_per_tok", "n_group", "topk_group"))
    model = {
        "moe_layer_freq": [
            int(n >= config["first_k_dense_replace"]) for n in range(config["num_hidden_layers"])
        ],
        "moe_shared_expert_intermediate_size": config["moe_intermediate_size"]
        * config["n_shared_experts"],
    }
    # transformers ranks a group by its two best experts, and Megatron by topk // chosen of them.
    if groups != chosen and topk // chosen == 2:
        model |= {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}
    return model


def _deepseek_config(model: Model) -> Json:
    shared = model["moe_shared_expert_intermediate_size"] or 0
    return {
        "first_k_dense_replace": model["moe_layer_freq"].count(0),
        "n_shared_experts": max(1, shared // model["moe_ffn_hidden_size"]),
        "n_group": model["moe_router_num_groups"] or 1,
        "topk_group": model["moe_router_group_topk"] or 1,
        "norm_topk_prob": model["moe_router_topk"] > 1,  # as Megatron decides
        "num_nextn_predict_layers": 0,
    }


_WIDTHS = {"ffn_hidden_size": "intermediate_size", "moe_ffn_hidden_size": "moe_intermediate_size"}
FAMILIES = {
    family.name: family
    for family in (
        Family(
            "qwen3_moe",
            "Qwen3MoeForCausalLM",
            same=_GROUPED | _WIDTHS,
            ours=_SWIGLU | {"qk_layernorm": True},
            theirs={"hidden_act": "silu", "attention_bias": False},
            to_model=_qwen3_model,
            to_config=_qwen3_config,
        ),
        Family(
            "mixtral",
            "MixtralForCausalLM",
            same=_GROUPED | {"moe_ffn_hidden_size": "intermediate_size"},
            ours=_SWIGLU,
            theirs={"hidden_act": "silu"},
            to_model=_window,
            to_config=lambda model: {"sliding_window": _sliding_window(model)},
        ),
        Family(
            "gpt_oss",
            "GptOssForCausalLM",
            same=_GROUPED
            | {
                "moe_ffn_hidden_size": "intermediate_size",
                "activation_func_clamp_value": "swiglu_limit",
            },
            ours=_SWIGLU
            | {
                "activation_func": "quick_gelu",
                "glu_linear_offset": 1.0,
                "add_bias_linear": True,
                "softmax_type": "learnable",
            },
            theirs={"attention_bias": True, "swiglu_alpha": 1.702},
            to_model=_gpt_oss_model,
            to_config=_gpt_oss_config,
        ),
        Family(
            "deepseek_v3",
            "DeepseekV3ForCausalLM",
            same=_SAME
            | _WIDTHS
            | {
                "num_moe_experts": "n_routed_experts",
                "moe_router_topk_scaling_factor": "routed_scaling_factor",
                "q_lora_rank": "q_lora_rank",
                "kv_lora_rank": "kv_lora_rank",
                "qk_head_dim": "qk_nope_head_dim",
                "qk_pos_emb_head_dim": "qk_rope_head_dim",
                "v_head_dim": "v_head_dim",
            },
            ours=_SWIGLU
            | {
                "multi_latent_attention": True,
                "qk_layernorm": True,
                "attention_latent_norm_epsilon": 1e-6,
                "moe_router_score_function": "sigmoid",
                "moe_router_enable_expert_bias": True,
            },
            theirs={"hidden_act": "silu", "attention_bias": False, "rope_interleave": True},
            to_model=_deepseek_model,
            to_config=_deepseek_config,
        ),
    )
}


def family_named(name: Any, where: str) -> Family:
    if name not in FAMILIES:
        raise SettingError(
            f"{where} has model_type={name!r}, whose weights this trainer cannot map; use a model "
            f"of {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def model_of(family: Family, config: Json, where: str) -> Model:
    """`config` is complete, as transformers has read it."""
    model = _to_model(family, config)
    back, rope = _to_config(family, model), config["rope_parameters"]
    found = [(key, config.get(key, needed), needed) for key, needed in family.theirs.items()]
    found += [(key, rope.get(key), back["rope_parameters"].get(key)) for key in _ROPE_CHECKED]
    found += [("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)]
    if "n_group" in back:
        found += [("norm_topk_prob", config["norm_topk_prob"], back["norm_topk_prob"])]
        found += [("q_lora_rank", config["q_lora_rank"], config["q_lora_rank"] or "a rank")]
        if back["n_group"] == 1:
            found += [("topk_group", config["topk_group"], config["n_group"])]
    for key, value, needed in found:
        if (value or None) != (needed or None):
            raise SettingError(
                f"{where} has {key}={value!r}, which Megatron cannot compute for this model; it "
                f"needs {needed!r}."
            )
    return model


def config_of(model: Model) -> tuple[Family, Json]:
    """The family that computes just what this model does."""
    misfits = {}
    for family in FAMILIES.values():
        config = _to_config(family, model)
        misfits[family.name] = differences(model, _to_model(family, _DEFAULTS | config))
        if not misfits[family.name]:
            return family, config
    # Each family's objections would be too many to read.
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    settings = "".join(
        f"\n  model.{key} is {value}, and {nearest} needs {needed}"
        for key, (value, needed) in misfits[nearest].items()
    )
    raise SettingError(
        f"None of {', '.join(FAMILIES)} can express this model. The nearest is {nearest}:{settings}"
        "\nOnly a model that was trained with such settings can be exported."
    )


def _to_model(family: Family, config: Json) -> Model:
    model: Model = {ours: config.get(theirs) for ours, theirs in family.same.items()}
    rope = config["rope_parameters"]
    model["rotary_base"] = rope["rope_theta"]
    if rope["rope_type"] == "yarn":
        model["position_embedding_type"] = "yarn"
        # transformers heeds the two scales only together.
        keys = _YARN | (_MSCALES if all(map(rope.get, _MSCALES.values())) else {})
        model |= {
            ours: rope[theirs] for ours, theirs in keys.items() if rope.get(theirs) is not None
        }
        if rope.get("factor") is None:
            stretch = config["max_position_embeddings"] / rope["original_max_position_embeddings"]
            model["yarn_rotary_scaling_factor"] = stretch
    model |= family.ours | family.to_model(config)
    if all(model.get("moe_layer_freq", [0])):
        model["moe_layer_freq"] = 1  # a list of ones has other checkpoint keys
    return model


def _to_config(family: Family, section: Model) -> Json:
    model = canonical(section)
    config = {
        theirs: model[ours] for ours, theirs in family.same.items() if model[ours] is not None
    }
    config.setdefault(
        "intermediate_size", section.get("ffn_hidden_size") or model["moe_ffn_hidden_size"]
    )
    rope = {"rope_type": "default", "rope_theta": float(model["rotary_base"])}
    if model["position_embedding_type"] == "yarn":
        keys = _YARN | (_MSCALES if model["yarn_mscale_all_dim"] else {})
        rope |= {"rope_type": "yarn"} | {theirs: model[ours] for ours, theirs in keys.items()}
    return config | {"rope_parameters": rope} | family.theirs | family.to_config(model)
