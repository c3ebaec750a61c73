"""Records a run's settings in its checkpoints, and says what it means when they have changed."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from moe_plugin.errors import SettingError
from moe_plugin.megatron.settings import ACTIVATION_FUNCS
from moe_plugin.training.config import Config
from moe_plugin.training.config.layout import has_experts
from moe_plugin.training.config.megatron_config import MegatronConfig
from moe_plugin.training.data.corpus import Corpus
from moe_plugin.training.fixes import changes

logger = logging.getLogger(__name__)

# The values by key, for each kind of setting. Checkpoints hold these names, so they cannot change.
Record = dict[str, dict[str, Any]]

# These fields of `model` decide which weights there are. Some exist only in later Megatrons.
_SHAPES = """
    vocab_size share_embeddings_and_output_weights num_layers hidden_size ffn_hidden_size
    normalization add_bias_linear gated_linear_unit
    num_attention_heads num_query_groups kv_channels add_qkv_bias qk_layernorm
    attention_output_gate softmax_type
    multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
    num_moe_experts moe_layer_freq moe_ffn_hidden_size moe_latent_size
    moe_shared_expert_intermediate_size moe_shared_expert_gate moe_router_enable_expert_bias
    moe_use_norm_before_up_proj hetereogenous_dist_checkpoint
"""
# These change what the same weights compute. Megatron would load across them silently.
_NUMERICS = """
    activation_func activation_func_clamp_value glu_linear_offset
    activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
    layernorm_epsilon layernorm_zero_centered_gamma
    position_embedding_type rotary_base rotary_percent rotary_interleaved no_rope_freq
    yarn_rotary_scaling_factor yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow
    yarn_mscale yarn_mscale_all_dim yarn_correction_range_round_to_int
    attention_latent_norm_epsilon softmax_scale qk_l2_norm attn_logit_softcapping
    window_size window_attn_skip_freq
    moe_router_topk moe_router_score_function moe_router_pre_softmax moe_router_topk_scaling_factor
    moe_router_num_groups moe_router_group_topk moe_apply_probs_on_input
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size
"""
ARCHITECTURE = (*_SHAPES.split(), *_NUMERICS.split())
# Checkpoints from before these keys existed do not hold them, and had these values.
_ONCE_FIXED = {"model.multi_latent_attention": False, "data.mask_documents": False}
# These are meant to differ from one start to the next.
_NOT_RECORDED = ("steps", "output_dir", "load_optimizer")


def record(config: Config, megatron: MegatronConfig, corpus: Corpus, batch_size: int) -> Record:
    """Records the model as Megatron resolved it, so that spelling out a default is no change."""
    model = vars(megatron.transformer) | asdict(megatron.gpt)
    activations = {function: name for name, function in ACTIVATION_FUNCS.items()}
    model["activation_func"] = activations[model["activation_func"]]
    if config.experts.backend != "megatron" and "moe_mlp_glu_interleave_size" in model:
        model["moe_mlp_glu_interleave_size"] = None  # Our experts always save gate rows first.
    if model["moe_layer_freq"] != 1:  # 1 gives other checkpoint keys than a list of ones does.
        model["moe_layer_freq"] = [int(layer) for layer in has_experts(megatron.transformer)]
    shapes, numerics = (
        {f"model.{name}": model[name] for name in names.split() if name in model}
        for names in (_SHAPES, _NUMERICS)
    )
    if megatron.gpt.position_embedding_type == "learned_absolute":
        shapes["data.sequence_length"] = config.data.sequence_length
    numerics["data.mask_documents"] = config.data.mask_documents
    order = {
        "training.seed": config.training.seed,
        "data.sequence_length": config.data.sequence_length,
        "data.blend": corpus.contents,
        "data.validation": config.data.validation if corpus.part != (0, 1) else None,
    }
    written = {
        f"{section}.{key}": value
        for section in ("experts", "model", "optimizer", "training")
        for key, value in asdict(config)[section].items()
        if key not in _NOT_RECORDED
    } | {"training.global_batch_size": batch_size}
    kinds = {"shapes": shapes, "mathematics": numerics, "order": order, "written": written}
    kinds["repairs"] = changes(megatron.transformer, megatron.per_token_loss)
    kinds["ignored"] = megatron.ignored
    return json.loads(json.dumps(kinds, default=str))


def check(folder: Path, saved: Record, now: Record, own: bool, with_state: bool) -> None:
    """Refuse changes that would spoil the run, and log the rest.

    `own` says that the checkpoint is this run's, and `with_state` that its optimizer is loaded.
    """
    shapes, numerics, order = (
        _changes(_ONCE_FIXED | saved.get(kind, {}), now[kind])
        for kind in ("shapes", "mathematics", "order")
    )
    branch = f"in a new training.output_dir, with training.load={folder}"
    if shapes:
        raise SettingError(
            f"{folder} holds another model:{_listed(shapes | numerics)}\n"
            "Restore those settings, or train afresh in a new training.output_dir."
        )
    if numerics and with_state:
        raise SettingError(
            f"{folder} holds a model that computes something else:{_listed(numerics)}\n"
            f"Restore those settings, or go on from the weights alone {branch} and "
            "training.load_optimizer=false."
        )
    if order and own:
        raise SettingError(
            f"{folder} was trained on other data, or in another order:{_listed(order)}\n"
            f"Restore those settings, or go on {branch}."
        )
    for name, change in now["repairs"].items():
        if change and name not in saved.get("repairs", {}) and with_state:
            logger.warning(
                "The way this run trains changes here. Up to %s, %s.", folder.name, change
            )
    if before := saved.get("written"):
        # Megatron's sections list only the keys that were set. Ours list all that a release had.
        keys = (key for key in before | now["written"] if key.startswith(("model.", "optimizer.")))
        unset = dict.fromkeys(keys, "unset")
        changed = _changes(unset | before, unset | now["written"]) | numerics | order
        changed.pop("training.load", None)
        if changed:
            logger.info("changed since that checkpoint:%s", _listed(changed))


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    return {
        key: f"was {saved[key]}, is now {value}"
        for key, value in now.items()
        if key in saved and saved[key] != value
    }


def _listed(changes: dict[str, str]) -> str:
    return "".join(f"\n  {key} {change}" for key, change in changes.items())
