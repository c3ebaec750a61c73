"""DeepSeek-V3: latent attention, shared experts, and sigmoid routing in groups, with a bias."""

from collections.abc import Collection, Iterator
from typing import Any

from pydantic import PositiveFloat

from moe_plugin.training.weights.architecture import Json, Model
from moe_plugin.training.weights.families import values
from moe_plugin.training.weights.families.family import Family


class DeepseekV3(Family):
    name, model_class = "deepseek_v3", "DeepseekV3ForCausalLM"
    keys = {ours: theirs for ours, theirs in Family.keys.items() if theirs != "head_dim"} | {
        "ffn_hidden_size": "intermediate_size",
        "moe_ffn_hidden_size": "moe_intermediate_size",
        "num_moe_experts": "n_routed_experts",
        "moe_router_topk_scaling_factor": "routed_scaling_factor",
        "q_lora_rank": "q_lora_rank",
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
    }
    fixed_model = Family.fixed_model | {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "attention_latent_norm_epsilon": 1e-6,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    }
    fixed_config = Family.fixed_config | {
        "attention_bias": False,
        "rope_interleave": True,
        # transformers assumes these three, and DeepSeek's own code reads them.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }
    types = Family.types | {
        **dict.fromkeys(("n_routed_experts", "n_shared_experts"), values.Count),
        **dict.fromkeys(("n_group", "topk_group"), values.Count),
        **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), values.Count),
        **dict.fromkeys(("moe_intermediate_size", "kv_lora_rank", "qk_head_dim"), values.Width),
        **dict.fromkeys(("first_k_dense_replace", "num_nextn_predict_layers"), values.Index),
        "q_lora_rank": values.Width | None,
        "routed_scaling_factor": PositiveFloat,
        "norm_topk_prob": bool,
    }
    synonyms = {
        "num_local_experts": "n_routed_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    }
    ignored = {"aux_loss_alpha", "router_aux_loss_coef", "seq_aux", "ep_size"}
    exported_config = {"num_nextn_predict_layers": 0}
    attention = {
        "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
        "self_attention.q_layernorm": "self_attn.q_a_layernorm",
        "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
        "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
        "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
        "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
        "self_attention.linear_proj": "self_attn.o_proj",
    }
    moe = Family.moe | {
        "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
        "mlp.shared_experts.linear_fc1": "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
        "mlp.shared_experts.linear_fc2": "mlp.shared_experts.down_proj",
    }

    def read_settings(self, config: Json) -> Model:
        dense, layers = config["first_k_dense_replace"], range(config["num_hidden_layers"])
        model = {
            "moe_layer_freq": [int(layer >= dense) for layer in layers],
            "moe_shared_expert_intermediate_size": config["moe_intermediate_size"]
            * config["n_shared_experts"],
        }
        # transformers ranks a group by its two best experts, and Megatron by its topk // chosen.
        groups, chosen = config["n_group"], config["topk_group"]
        if groups != chosen and config["num_experts_per_tok"] // chosen == 2:
            model |= {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}
        return model

    def write_settings(self, model: Model) -> Json:
        shared = model["moe_shared_expert_intermediate_size"] or 0
        return {
            "first_k_dense_replace": model["moe_layer_freq"].count(0),
            "n_shared_experts": max(1, shared // model["moe_ffn_hidden_size"]),
            "n_group": model["moe_router_num_groups"] or 1,
            "topk_group": model["moe_router_group_topk"] or 1,
            "norm_topk_prob": model["moe_router_topk"] > 1,  # as Megatron decides
        }

    def training_defaults(self, config: Json) -> Model:
        return {"moe_router_bias_update_rate": 0.0}  # transformers keeps the bias fixed

    def requirements(self, config: Json, ours: Json) -> Iterator[tuple[str, Any, Any]]:
        yield from super().requirements(config, ours)
        yield "norm_topk_prob", config["norm_topk_prob"], ours["norm_topk_prob"]
        yield "q_lora_rank", config["q_lora_rank"], config["q_lora_rank"] or "a rank"
        if ours["n_group"] == 1:
            yield "topk_group", config["topk_group"], config["n_group"]
        # transformers derives these two, unless the file states them.
        plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        yield "head_dim", config["head_dim"], rotary
        yield "qk_head_dim", config["qk_head_dim"], plain + rotary

    def prediction_layers(self, names: Collection[str]) -> tuple[str, ...]:
        marker = "eh_proj.weight"  # joins a token's embedding to the hidden state before it
        return tuple(name.removesuffix(marker) for name in names if name.endswith(f".{marker}"))
