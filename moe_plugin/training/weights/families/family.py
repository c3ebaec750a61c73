"""What the model families share. Each one's own file states only how it differs."""

from collections.abc import Collection, Iterator
from typing import Any, Literal

from pydantic import PositiveFloat

from moe_plugin.training.weights.architecture import Json, Model, canonical
from moe_plugin.training.weights.families import values
from moe_plugin.training.weights.tensors import (
    EMBEDDING,
    FC1,
    FC2,
    FINAL_NORM,
    OUTPUT_LAYER,
    Address,
    Rule,
)

# Each table maps Megatron's name to transformers'.
_YARN = {
    "yarn_rotary_scaling_factor": "factor",
    "yarn_original_max_position_embeddings": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_correction_range_round_to_int": "truncate",
}
_MSCALES = {"yarn_mscale": "mscale", "yarn_mscale_all_dim": "mscale_all_dim"}
_NORMS = {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"}
_DENSE = {"mlp.linear_fc1": "mlp.gate_proj mlp.up_proj", "mlp.linear_fc2": "mlp.down_proj"}


class Family:
    """Maps a config.json to the `model` section and back, and names the tensors."""

    name: str  # transformers' model_type
    model_class: str
    # Settings whose value is the same on both sides, by Megatron's name.
    keys = {
        "vocab_size": "vocab_size",
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_query_groups": "num_key_value_heads",
        "kv_channels": "head_dim",
        "layernorm_epsilon": "rms_norm_eps",
        "share_embeddings_and_output_weights": "tie_word_embeddings",
        "num_moe_experts": "num_local_experts",
        "moe_ffn_hidden_size": "intermediate_size",
        "moe_router_topk": "num_experts_per_tok",
    }
    # What every model of the family has, and what its config.json must therefore say.
    fixed_model: Model = {
        "normalization": "RMSNorm",
        "activation_func": "silu",
        "gated_linear_unit": True,
        "add_bias_linear": False,
    }
    fixed_config: Json = {"hidden_act": "silu"}
    # The other keys that are understood, with the values that each may have.
    types: dict[str, object] = {
        "vocab_size": values.Width,
        "num_hidden_layers": values.Count,
        "hidden_size": values.Width,
        "intermediate_size": values.Width,
        "num_attention_heads": values.Count,
        "num_key_value_heads": values.Count | None,
        "head_dim": values.Count | None,
        "num_experts_per_tok": values.Count,
        "rms_norm_eps": PositiveFloat,
        "tie_word_embeddings": bool,
        "max_position_embeddings": values.Length,
        "rope_theta": PositiveFloat,
        "rope_scaling": values.Rope | None,
        "rope_parameters": values.Rope | None,
        "partial_rotary_factor": float | None,
        "attention_dropout": values.Share | None,
        "output_router_logits": bool,
        "auto_map": dict[str, str | list[str | None]] | None,
        "quantization_config": values.BlockFp8 | None,
        **dict.fromkeys(("dtype", "torch_dtype"), values.Dtype),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), values.TokenIds),
        **dict.fromkeys(("is_encoder_decoder", "add_cross_attention"), Literal[False]),
    }
    synonyms = {"num_experts": "num_local_experts"}  # from another spelling to the usual one
    ignored: set[str] = set()  # published keys that transformers does not read
    defaults: Json = {}  # for keys that some releases of transformers do not complete
    exported_config: Json = {}  # what every export says, whatever its source said
    # A layer's tensors. A module's name stands for its weight and, if the model has them, its bias.
    attention = {
        "self_attention.linear_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "self_attention.linear_proj": "self_attn.o_proj",
    }
    moe = {
        "mlp.router": "mlp.gate",
        FC1: "mlp.experts.{}.gate_proj mlp.experts.{}.up_proj",
        FC2: "mlp.experts.{}.down_proj",
    }
    # These take precedence if transformers has saved all experts in one tensor.
    stacked_moe = {
        "mlp.router": "mlp.gate",
        f"{FC1}.weight": "mlp.experts.gate_up_proj",
        f"{FC2}.weight": "mlp.experts.down_proj",
    }

    def to_model(self, config: Json) -> Model:
        model: Model = {ours: config.get(theirs) for ours, theirs in self.keys.items()}
        model |= _read_rope(config) | self.fixed_model | self.read_settings(config)
        if all(model.get("moe_layer_freq", [0])):
            model["moe_layer_freq"] = 1  # a list of ones has other checkpoint keys
        return model

    def to_config(self, section: Model) -> Json:
        model = canonical(section)
        config = {theirs: model[k] for k, theirs in self.keys.items() if model[k] is not None}
        width = section.get("ffn_hidden_size") or model["moe_ffn_hidden_size"]
        config = {"intermediate_size": width, "rope_parameters": _write_rope(model)} | config
        return config | self.fixed_config | self.write_settings(model)

    def read_settings(self, config: Json) -> Model:
        """The settings that `keys` cannot express."""
        size = config.get("sliding_window")  # counts the current token, which Megatron does not
        return {"window_size": [size - 1, 0]} if size else {}

    def write_settings(self, model: Model) -> Json:
        """The inverse of `read_settings`, for a canonical model."""
        return {"sliding_window": model["window_size"] and model["window_size"][0] + 1}

    def training_defaults(self, config: Json) -> Model:
        """The family's own settings for training as transformers would."""
        return {}

    def requirements(self, config: Json, ours: Json) -> Iterator[tuple[str, Any, Any]]:
        """Each key, its value and the value needed. `ours` describes what Megatron would run."""
        yield from ((key, config.get(key, need), need) for key, need in self.fixed_config.items())
        rope = config["rope_parameters"]
        for key in ("attention_factor", "mscale_all_dim"):
            yield key, rope.get(key), ours["rope_parameters"].get(key)
        yield "partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1

    def prediction_layers(self, names: Collection[str]) -> tuple[str, ...]:
        """The prefixes of the layers for multi-token prediction, among these tensors."""
        return ()

    def rules(self, model: Model, stacked: bool = False) -> Iterator[tuple[Address, Rule]]:
        """Where each of a canonical model's tensors is in transformers' files."""
        yield EMBEDDING, Rule(("model.embed_tokens.weight",))
        yield FINAL_NORM, Rule(("model.norm.weight",))
        if not model["share_embeddings_and_output_weights"]:
            yield OUTPUT_LAYER, Rule(("lm_head.weight",))
        moe = self.moe | (self.stacked_moe if stacked else {})
        for layer, has_experts in enumerate(model["moe_layer_freq"]):
            table = _NORMS | self.attention | (moe if has_experts else _DENSE)
            for ours, theirs in dict(_parameters(table, model["add_bias_linear"])).items():
                names = tuple(f"model.layers.{layer}.{name}" for name in theirs)
                if ours.startswith((FC1, FC2)):
                    for expert in range(model["num_moe_experts"]):
                        yield Address(ours, layer, expert), self.expert_rule(ours, names, expert)
                else:
                    groups = model["num_query_groups"] if len(names) == 3 else 1
                    yield Address(ours, layer), Rule(names, groups=groups)

    def expert_rule(self, ours: str, names: tuple[str, ...], expert: int) -> Rule:
        index = None if "{}" in names[0] else expert
        return Rule(tuple(name.format(expert) for name in names), index)


def _parameters(table: dict[str, str], has_bias: bool) -> Iterator[tuple[str, list[str]]]:
    for ours, theirs in table.items():
        endings = [".weight", ".bias"] if has_bias and not ours.endswith("norm") else [".weight"]
        for ending in [""] if ours.endswith(("weight", "bias", "offset")) else endings:
            yield ours + ending, [name + ending for name in theirs.split()]


def _read_rope(config: Json) -> Model:
    rope = config["rope_parameters"]
    model = {"rotary_base": rope["rope_theta"]}
    if rope["rope_type"] == "yarn":
        model["position_embedding_type"] = "yarn"
        # transformers heeds the two scales only together.
        keys = _YARN | (_MSCALES if all(map(rope.get, _MSCALES.values())) else {})
        model |= {k: rope[theirs] for k, theirs in keys.items() if rope.get(theirs) is not None}
        if rope.get("factor") is None:
            stretch = config["max_position_embeddings"] / rope["original_max_position_embeddings"]
            model["yarn_rotary_scaling_factor"] = stretch
    return model


def _write_rope(model: Model) -> Json:
    rope = {"rope_type": "default", "rope_theta": float(model["rotary_base"])}
    if model["position_embedding_type"] == "yarn":
        keys = _YARN | (_MSCALES if model["yarn_mscale_all_dim"] else {})
        rope |= {"rope_type": "yarn"} | {theirs: model[ours] for ours, theirs in keys.items()}
    return rope
