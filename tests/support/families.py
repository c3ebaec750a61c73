"""Tiny random models from transformers itself, with what is particular to each family turned on."""

import copy

import torch
import transformers

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 256}
_SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "intermediate_size": 64}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 16}
    | {"norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 5}
    | {"rope_parameters": _YARN | {"truncate": False, "rope_theta": 150.0}}
    | {"max_position_embeddings": 512},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    | {"n_group": 2, "topk_group": 1, "num_key_value_heads": 4, "q_lora_rank": 24}
    | {"kv_lora_rank": 16, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 12}
    | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0, "rope_theta": 100.0}}
    | {"max_position_embeddings": 512},
}


def tiny_config(family, **changes):
    return transformers.AutoConfig.for_model(
        family, **copy.deepcopy(_SIZES | FAMILIES[family] | changes)
    )


def tiny_model(family, experts_implementation="eager", dtype=torch.float32, **changes):
    """Its weights are large enough that no wrong mapping hides in the loss."""
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=experts_implementation, dtype=dtype
    )
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape).mul(0.3).add("norm" in name).to(dtype))
    return model


def loss_of(model, tokens, labels):
    with torch.no_grad():
        return float(torch.nn.functional.cross_entropy(model(tokens).logits.mT.float(), labels))
