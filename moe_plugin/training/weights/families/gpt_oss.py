"""gpt-oss: biases, attention sinks, a clamped GLU, and windows layer by layer."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from moe_plugin.training.weights.architecture import Json, Model
from moe_plugin.training.weights.families import values
from moe_plugin.training.weights.families.family import Family
from moe_plugin.training.weights.tensors import FC1, FC2, Rule


class GptOss(Family):
    name, model_class = "gpt_oss", "GptOssForCausalLM"
    keys = Family.keys | {"activation_func_clamp_value": "swiglu_limit"}
    fixed_model = Family.fixed_model | {
        "activation_func": "quick_gelu",
        "glu_linear_offset": 1.0,
        "add_bias_linear": True,
        "softmax_type": "learnable",
    }
    fixed_config = {"attention_bias": True, "swiglu_alpha": 1.702}
    types = Family.types | {
        "num_local_experts": values.Count,
        "sliding_window": values.Length | None,
        "layer_types": list[Literal["sliding_attention", "full_attention"]] | None,
        "swiglu_limit": PositiveFloat,
        "router_aux_loss_coef": NonNegativeFloat,
        "quantization_config": values.Mxfp4 | None,
    }
    synonyms = Family.synonyms | {"experts_per_token": "num_experts_per_tok"}
    ignored = {"hidden_act", "initial_context_length"}
    defaults = {"swiglu_limit": 7.0}  # transformers 5.17 has it in its code, not in the config
    attention = Family.attention | {
        "self_attention.core_attention.softmax_offset": "self_attn.sinks"
    }
    moe = stacked_moe = Family.stacked_moe | {
        "mlp.router": "mlp.router",
        f"{FC1}.bias": "mlp.experts.gate_up_proj_bias",
        f"{FC2}.bias": "mlp.experts.down_proj_bias",
    }

    def read_settings(self, config: Json) -> Model:
        windowed = [int(kind == "sliding_attention") for kind in config["layer_types"]]
        window = super().read_settings(config)
        return window | {"window_attn_skip_freq": windowed} if window else {}

    def write_settings(self, model: Model) -> Json:
        windowed = model["window_attn_skip_freq"] or [0] * model["num_layers"]
        return {
            "layer_types": ["sliding_attention" if each else "full_attention" for each in windowed],
            "sliding_window": super().write_settings(model)["sliding_window"] or 128,
        }

    def requirements(self, config: Json, ours: Json) -> Iterator[tuple[str, Any, Any]]:
        yield from super().requirements(config, ours)
        if "sliding_attention" in config["layer_types"]:
            yield "sliding_window", config["sliding_window"], config["sliding_window"] or "a size"

    def expert_rule(self, ours: str, names: tuple[str, ...], expert: int) -> Rule:
        is_weight, is_gated = ours.endswith("weight"), ours.startswith(FC1)
        return Rule(names, expert, transposed=is_weight, alternating=is_gated)
