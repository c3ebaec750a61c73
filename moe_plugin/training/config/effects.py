"""Which fields of Megatron's three configs take effect in this trainer, and when.

Any other is refused unless it has its default, so a field that is new in Megatron is never ignored.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from moe_plugin.training.config.validation import is_null

_ALWAYS = {
    "model": """
        num_layers hidden_size ffn_hidden_size normalization layernorm_epsilon
        layernorm_zero_centered_gamma add_bias_linear hidden_dropout
        activation_func gated_linear_unit
        activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
        init_method_std embedding_init_method_std use_cpu_initialization
        bf16 fp16 params_dtype fp8 deterministic_mode transformer_impl

        num_attention_heads num_query_groups kv_channels add_qkv_bias attention_dropout
        softmax_scale softmax_type attn_logit_softcapping attention_output_gate window_size
        qk_layernorm qk_l2_norm multi_latent_attention
        apply_query_key_layer_scaling attention_softmax_in_fp32

        num_moe_experts moe_layer_freq moe_ffn_hidden_size moe_latent_size moe_apply_probs_on_input
        moe_shared_expert_intermediate_size moe_grouped_gemm moe_use_legacy_grouped_gemm
        moe_single_grouped_weight moe_single_grouped_bias moe_mlp_glu_interleave_size
        moe_router_topk moe_router_score_function moe_router_pre_softmax moe_router_dtype
        moe_router_topk_scaling_factor moe_router_group_topk
        moe_router_load_balancing_type moe_router_enable_expert_bias moe_z_loss_coeff
        moe_router_force_load_balancing moe_router_force_biased moe_input_jitter_eps
        moe_token_dispatcher_type moe_enable_deepep moe_expert_capacity_factor
        moe_router_padding_for_quantization moe_router_padding_for_fp8

        tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size
        virtual_pipeline_model_parallel_size expert_tensor_parallel_size sequence_parallel
        num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
        pipeline_model_parallel_layout account_for_embedding_in_pipeline_split
        account_for_loss_in_pipeline_split overlap_p2p_comm overlap_moe_expert_parallel_comm
        delay_wgrad_compute overlap_dispatch_backward_with_experts_wgrad
        defer_embedding_wgrad_compute

        recompute_granularity moe_layer_recompute cpu_offloading fine_grained_activation_offloading
        gradient_accumulation_fusion bias_activation_fusion bias_dropout_fusion apply_rope_fusion
        masked_softmax_fusion cross_entropy_loss_fusion moe_permute_fusion moe_router_fusion
        moe_router_aux_loss_fusion fused_single_qkv_rope use_fused_weighted_squared_relu
        persist_layer_norm memory_efficient_layer_norm
        mlp_chunks_for_training calculate_per_token_loss hetereogenous_dist_checkpoint
        config_logger_dir test_mode
    """,
    "optimizer": """
        lr min_lr weight_decay decoupled_weight_decay apply_wd_to_qk_layernorm
        rmsnorm_weight_decay_mult adam_beta1 adam_beta2 adam_eps clip_grad grad_norm_skip_threshold
        bf16 fp16 params_dtype use_distributed_optimizer overlap_param_gather config_logger_dir
        use_precision_aware_optimizer optimizer_cpu_offload
    """,
    "ddp": """
        grad_reduce_in_fp32 overlap_grad_reduce overlap_param_gather use_distributed_optimizer
        average_in_collective check_for_nan_in_grad param_name_patterns_for_fp32_local_accumulation
    """,
}

# The next two tables list settings under what they need, in the notation that `is_met` reads.
# A setting with no section is of `model`. These change what a run computes, so each is refused
# when its need is not met.
_NUMERICS = {
    "model.position_embedding_type=rope|yarn": """rotary_base rotary_percent rotary_interleaved
        no_rope_freq""",
    "model.position_embedding_type=yarn": """yarn_rotary_scaling_factor yarn_beta_fast
        yarn_beta_slow yarn_original_max_position_embeddings yarn_mscale yarn_mscale_all_dim
        yarn_correction_range_round_to_int""",
    "model.multi_latent_attention": """q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim
        v_head_dim attention_latent_norm_epsilon""",
    "model.window_size": "window_attn_skip_freq",
    "model.gated_linear_unit": "glu_linear_offset activation_func_clamp_value",
    "model.moe_router_group_topk": "moe_router_num_groups",
    "model.moe_latent_size": "moe_use_norm_before_up_proj",
    "model.moe_shared_expert_intermediate_size": "moe_shared_expert_gate",
    "model.moe_router_load_balancing_type=aux_loss|seq_aux_loss|global_aux_loss": """
        moe_aux_loss_coeff""",
    "model.moe_router_load_balancing_type=aux_loss": "moe_aux_loss_across_layers",
    "model.moe_router_load_balancing_type=quantile_balancing": """moe_router_quantile_balancing_ema
        moe_router_quantile_balancing_estimation_scope""",
    "model.moe_router_quantile_balancing_estimation_scope=global_batch": "moe_router_qb_num_bins",
    "model.moe_router_enable_expert_bias": "moe_router_bias_update_rate",
    "model.moe_expert_capacity_factor": "moe_pad_expert_input_to_capacity moe_token_drop_policy",
    "model.moe_token_dispatcher_type=flex": "moe_expert_rank_capacity_factor",
    "model.fp8 or experts.fp8": "fp8_wgrad first_last_layers_bf16",
    "model.first_last_layers_bf16": "num_layers_at_start_in_bf16 num_layers_at_end_in_bf16",
    "model.fp8": """fp8_recipe fp8_dot_product_attention fp8_multi_head_attention tp_only_amax_red
        fp8_output_proj cross_entropy_mxfp8_grad moe_shared_expert_glu_interleave_size""",
    "a GPU": "enable_autocast",
    "model.enable_autocast": "autocast_dtype",
    "model.fp16": """optimizer.initial_loss_scale optimizer.min_loss_scale optimizer.hysteresis
        optimizer.loss_scale_window""",
    "model.fp16 or model.bf16": "optimizer.loss_scale",
    "optimizer.use_precision_aware_optimizer": """optimizer.main_params_dtype
        optimizer.exp_avg_dtype optimizer.exp_avg_sq_dtype""",
    "ddp.use_distributed_optimizer": "ddp.reduce_scatter_with_fp32_accumulation",
    "training.lr_decay_style=WSD": "training.lr_wsd_decay_style",
}
# A run that leaves one of these idle still computes what was asked for, so it only warns.
_TUNING = {
    "model.transformer_impl=transformer_engine": """attention_backend flash_attention_version
        fused_residual_rmsnorm use_te_activation_func use_transformer_engine_op_fuser rmsnorm_impl
        moe_use_grouped_tensor use_grouped_gemm_for_shared_expert ddp.delay_wgrad_compute""",
    "model.fp8 or experts.fp8": "disable_parameter_transpose_cache",
    "pipeline parallelism": """pipeline_dtype variable_seq_lengths batch_p2p_comm
        deallocate_pipeline_outputs overlap_p2p_comm_warmup_flush
        microbatch_group_size_per_vp_stage""",
    "model.batch_p2p_comm": "batch_p2p_sync",
    "model.defer_embedding_wgrad_compute": "wgrad_deferral_limit",
    "model.sequence_parallel": "clone_scatter_output_in_embedding",
    "model.overlap_moe_expert_parallel_comm": """ep_overlap_early_attn_memory_release
        high_priority_a2a_comm_stream""",
    "model.recompute_granularity=full": """recompute_method recompute_num_layers
        distribute_saved_activations""",
    "model.recompute_granularity=selective": "recompute_modules",
    "model.cpu_offloading": """cpu_offloading_num_layers cpu_offloading_activations
        cpu_offloading_weights cpu_offloading_double_buffering
        cpu_offloading_retain_pinned_cpu_buffers""",
    "model.fine_grained_activation_offloading": """offload_modules min_offloaded_tensor_size
        activation_offload_fraction delta_offload_bytes_across_pp_ranks
        fine_grained_offloading_max_inflight_offloads fine_grained_offloading_buffer_size_gib""",
    "model.cross_entropy_loss_fusion": "cross_entropy_fusion_impl",
    "model.moe_shared_expert_intermediate_size": "moe_shared_expert_overlap",
    "model.moe_token_dispatcher_type=flex": """moe_flex_dispatcher_backend moe_deepep_num_sms
        moe_flex_dispatcher_num_sms moe_hybridep_num_sms moe_hybridep_num_sms_preprocessing
        moe_hybridep_routing_map_mode moe_hybridep_num_blocks_permute
        moe_hybridep_num_blocks_unpermute moe_permute_fusion_into_hybridep
        moe_hybridep_pad_uneven_dispatch_inputs""",
    "model.fp16 or model.bf16": "fp32_residual_connection",
    "optimizer.use_precision_aware_optimizer": "optimizer.store_param_remainders",
    "optimizer.optimizer_cpu_offload": """optimizer.optimizer_offload_fraction
        optimizer.use_torch_optimizer_for_cpu_offload optimizer.overlap_cpu_optimizer_d2h_h2d
        optimizer.pin_cpu_grads optimizer.pin_cpu_params""",
    "ddp.overlap_grad_reduce": "ddp.bucket_size",
    "ddp.use_distributed_optimizer": "ddp.pad_buckets_for_high_nccl_busbw",
}
_ON_BY_DEFAULT = {
    "model.position_embedding_type": "rope",
    "model.moe_router_load_balancing_type": "aux_loss",
}


def _by_setting(table: dict[str, str]) -> dict[str, str]:
    return {
        key if "." in key else f"model.{key}": need
        for need, keys in table.items()
        for key in keys.split()
    }


# What each setting that can take effect needs, by `section.key`. Most need nothing.
NUMERICS = _by_setting(_NUMERICS)
NEEDS = {f"{section}.{key}": "" for section, keys in _ALWAYS.items() for key in keys.split()}
NEEDS |= NUMERICS | _by_setting(_TUNING)


def is_met(need: str, settings: Mapping[str, Any]) -> bool:
    """A need is `key`, which must be on, or `key=this|that`, or several of those with " or "."""
    for alternative in need.split(" or "):
        key, _, words = alternative.partition("=")
        value = settings.get(key)
        items = value if isinstance(value, list) else [value]
        if words and any(str(item).lower() in words.lower().split("|") for item in items):
            return True
        if not words and value and not is_null(value):
            return True
    return False


def turned_off(layers: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    """The settings whose feature a later file or override turns off. They are idle on purpose."""
    settings: dict[str, Any] = dict(_ON_BY_DEFAULT)
    once_active: set[str] = set()
    active: set[str] = set()
    for layer in layers:
        settings |= layer
        active = {key for key in settings.keys() & NUMERICS if is_met(NUMERICS[key], settings)}
        once_active = (once_active - layer.keys()) | active
    return frozenset(once_active - active)
