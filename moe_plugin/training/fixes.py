"""What the trainer's fixes change in a run, for the warning when an older checkpoint resumes."""

from megatron.core.transformer import TransformerConfig

from moe_plugin.megatron.versions import megatron_at_least


def changes(config: TransformerConfig, per_token_loss: bool) -> dict[str, str | None]:
    """What went wrong in this model before each fix, if anything. Checkpoints hold the keys."""
    is_global = "global_aux_loss" in config.moe_router_load_balancing_type
    counts_for_bias = config.moe_router_enable_expert_bias and not megatron_at_least("0.21")
    has_losses = config.moe_aux_loss_coeff or config.moe_z_loss_coeff
    split = config.tensor_model_parallel_size > 1
    experts_apart = config.expert_model_parallel_size > 1 or (
        config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    )
    fixes = {
        "global_aux_loss": (
            is_global,
            "global_aux_loss was divided by the number of data-parallel replicas; to go on as "
            "before, divide model.moe_aux_loss_coeff by it",
        ),
        "per_token_loss": (
            per_token_loss and has_losses,
            "calculate_per_token_loss could weaken the auxiliary losses, by the tensor-parallel "
            "size and the micro-batch size",
        ),
        "chunks": (
            getattr(config, "mlp_chunks_for_training", 1) > 1 and has_losses,
            "mlp_chunks_for_training multiplied the auxiliary losses",
        ),
        "counters": (
            (config.bf16 or config.fp16) and (is_global or counts_for_bias),
            "the routers counted tokens in 16 bits, and lost some",
        ),
        "loss_scale": (
            config.fp16 and experts_apart,
            "the experts' loss scale could part from the others', and their gradients with it",
        ),
        "sinks": (
            split and config.softmax_type == "learnable" and not megatron_at_least("0.21"),
            "the gradient norm could miss the attention sinks of all but one tensor-parallel rank",
        ),
    }
    return {name: text if applies else None for name, (applies, text) in fixes.items()}
