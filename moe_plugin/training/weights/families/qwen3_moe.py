"""Qwen3-MoE: a norm on each head's queries and keys, and optional dense layers."""

from typing import Literal

from pydantic import NonNegativeFloat

from moe_plugin.training.weights.architecture import Json, Model
from moe_plugin.training.weights.families import values
from moe_plugin.training.weights.families.family import Family


class Qwen3Moe(Family):
    name, model_class = "qwen3_moe", "Qwen3MoeForCausalLM"
    keys = Family.keys | {
        "ffn_hidden_size": "intermediate_size",
        "moe_ffn_hidden_size": "moe_intermediate_size",
        "num_moe_experts": "num_experts",
    }
    fixed_model = Family.fixed_model | {"qk_layernorm": True}
    fixed_config = Family.fixed_config | {"attention_bias": False}
    types = Family.types | {
        "num_experts": values.Count,
        "moe_intermediate_size": values.Width,
        "decoder_sparse_step": values.Count,
        "mlp_only_layers": list[values.Index] | None,
        "norm_topk_prob": bool,
        "use_sliding_window": bool,
        "sliding_window": values.Length | None,
        "router_aux_loss_coef": NonNegativeFloat,
        # Qwen3-Coder spells out what every model of the family has.
        "qkv_bias": Literal[False],
        "use_qk_norm": Literal[True],
        "shared_expert_intermediate_size": Literal[0],
    }
    synonyms = {"num_local_experts": "num_experts"}
    ignored = {"max_window_layers"}
    defaults = {"decoder_sparse_step": 1}
    attention = Family.attention | {
        "self_attention.q_layernorm": "self_attn.q_norm",
        "self_attention.k_layernorm": "self_attn.k_norm",
    }

    def read_settings(self, config: Json) -> Model:
        step, dense = config["decoder_sparse_step"], config["mlp_only_layers"] or ()
        layers = range(config["num_hidden_layers"])
        return super().read_settings(config) | {
            "moe_layer_freq": [int(n not in dense and (n + 1) % step == 0) for n in layers],
            "moe_router_pre_softmax": not config["norm_topk_prob"],
        }

    def write_settings(self, model: Model) -> Json:
        return super().write_settings(model) | {
            "mlp_only_layers": [n for n, moe in enumerate(model["moe_layer_freq"]) if not moe],
            "norm_topk_prob": not model["moe_router_pre_softmax"],
            "use_sliding_window": bool(model["window_size"]),
        }
