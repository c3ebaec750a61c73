"""The keys of `model` for YaRN and for latent attention, which `TransformerConfig` lacks."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from megatron.core.transformer import MLATransformerConfig
from pydantic import Field, NonNegativeFloat, PositiveFloat

from moe_plugin.errors import SettingError
from moe_plugin.training.config.megatron_fields import Size


@dataclass(frozen=True)
class Yarn:
    """Named as `GPTModel` reads them off its config."""

    yarn_rotary_scaling_factor: Annotated[float, Field(ge=1)] = 1.0
    yarn_original_max_position_embeddings: Size = 4096
    yarn_beta_fast: PositiveFloat = 32.0
    yarn_beta_slow: PositiveFloat = 1.0
    yarn_mscale: NonNegativeFloat = 1.0
    yarn_mscale_all_dim: NonNegativeFloat = 0.0
    yarn_correction_range_round_to_int: bool = True


@dataclass(frozen=True)
class Latent:
    """Fields of `MLATransformerConfig`."""

    q_lora_rank: Size = 512  # not None, for which Megatron's releases build different models
    kv_lora_rank: Size = 512
    qk_head_dim: Size = 128
    qk_pos_emb_head_dim: Annotated[Size, Field(multiple_of=2)] = 64
    v_head_dim: Size = 128
    attention_latent_norm_epsilon: PositiveFloat | None = None


def latent_fields(model: dict[str, Any], gpt: Any, latent: Latent, yarn: Yarn) -> dict[str, Any]:
    """What `MLATransformerConfig` takes beside `model`. It has other names for YaRN's keys."""
    given = model | asdict(gpt) | asdict(yarn)
    is_yarn = gpt.position_embedding_type == "yarn"
    # Megatron's latent attention would ignore any other value.
    only = {
        "position_embedding_type": "yarn" if is_yarn else "rope",
        "num_query_groups": model["num_attention_heads"],
        "kv_channels": latent.v_head_dim,
        "rotary_percent": 1.0,
        "yarn_correction_range_round_to_int": True,
        **dict.fromkeys(("softmax_scale", "no_rope_freq")),
        **dict.fromkeys(("add_qkv_bias", "rotary_interleaved", "fused_single_qkv_rope"), False),
    }
    for key, value in only.items():
        if given.get(key) not in (None, value):
            raise SettingError(
                f"model.{key}={given[key]} is not supported with latent attention; use {value}."
            )
    fields = asdict(latent)
    if not hasattr(MLATransformerConfig, key := "attention_latent_norm_epsilon"):
        epsilon = model.get("layernorm_epsilon", MLATransformerConfig.layernorm_epsilon)
        if (own := fields.pop(key)) not in (None, epsilon):
            raise SettingError(
                f"model.{key}={own} differs from model.layernorm_epsilon={epsilon}, which needs "
                "megatron-core 0.21; upgrade it."
            )
    return fields | {
        "kv_channels": latent.v_head_dim,
        "rope_type": gpt.position_embedding_type,
        "rotary_base": gpt.rotary_base,
        "rotary_scaling_factor": yarn.yarn_rotary_scaling_factor if is_yarn else 1.0,
        "original_max_position_embeddings": yarn.yarn_original_max_position_embeddings,
        "beta_fast": yarn.yarn_beta_fast,
        "beta_slow": yarn.yarn_beta_slow,
        "mscale": yarn.yarn_mscale,
        "mscale_all_dim": yarn.yarn_mscale_all_dim,
    }
