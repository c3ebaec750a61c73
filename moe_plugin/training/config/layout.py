"""Whether a model and its batch divide over the ranks. Needs no process group."""

import math

from megatron.core.transformer import TransformerConfig

from moe_plugin.errors import SettingError
from moe_plugin.training.config.sections import TrainingSection

# The ranks form two grids, one for the dense layers and one for the experts. Data parallelism
# takes what each leaves.
_DENSE_GRID = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
_EXPERT_GRID = (
    "expert_tensor_parallel_size",
    "expert_model_parallel_size",
    "pipeline_model_parallel_size",
)
# Any of these shares the layers out by rules that Megatron checks itself.
UNEVEN_PIPELINE = (
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def check_splits(model: TransformerConfig, sequence_length: int) -> None:
    """Refuse a layout that no number of ranks can run."""

    def split(name: str, *over: str, size: int | None = None) -> None:
        size = size or getattr(model, name.removeprefix("model."))
        if size and size % _product(model, over):
            raise SettingError(
                f"{name}={size} is not a multiple of {_named(model, over)}; change one."
            )

    tensor = "tensor_model_parallel_size"
    split("model.num_attention_heads", "num_query_groups")
    split("model.num_moe_experts", "expert_model_parallel_size")
    split("model.moe_ffn_hidden_size", "expert_tensor_parallel_size")
    split("model.moe_shared_expert_intermediate_size", tensor)
    if model.multi_latent_attention:  # the local spec cuts both projections down
        split("model.q_lora_rank", tensor)
        split("model.kv_lora_rank", tensor)
        split("model.qk_pos_emb_head_dim", tensor)
    split("data.sequence_length", tensor, size=sequence_length)
    if not all(has_experts(model)):
        split("model.ffn_hidden_size", tensor)
    if not any(getattr(model, name) for name in UNEVEN_PIPELINE):
        stages = ("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size")
        split("model.num_layers", *stages)
    if model.tensor_model_parallel_size > 1 and not model.sequence_parallel:
        raise SettingError(
            f"model.{tensor}={model.tensor_model_parallel_size} needs "
            "model.sequence_parallel=true in a model with experts; set it."
        )
    if model.moe_token_dispatcher_type == "flex" and _product(model, _EXPERT_GRID[:2]) == 1:
        raise SettingError(
            "model.moe_token_dispatcher_type=flex needs model.expert_model_parallel_size above 1; "
            "raise it, or use alltoall."
        )
    _check_pipeline(model)


def check_ranks(model: TransformerConfig, ranks: int) -> None:
    for grid in (_DENSE_GRID, _EXPERT_GRID):
        if ranks % (needed := _product(model, grid)):
            raise SettingError(
                f"{_named(model, grid)} needs a multiple of {needed} ranks, but there are {ranks}; "
                f"launch a multiple of {fewest_ranks(model)} (NPROC_PER_NODE on each node), "
                "or lower it."
            )


def global_batch_size(model: TransformerConfig, training: TrainingSection, ranks: int) -> int:
    """The samples in a step, once they are known to divide into micro-batches on these ranks."""
    copies = replicas(model, ranks)
    unit = training.micro_batch_size * copies
    size = training.global_batch_size or unit
    if size % unit:
        raise SettingError(
            f"training.global_batch_size={size} must be a multiple of {unit} "
            f"(training.micro_batch_size={training.micro_batch_size} on {copies} data-parallel "
            "ranks); change one of them."
        )
    group, count = model.microbatch_group_size_per_vp_stage, size // unit
    if model.virtual_pipeline_model_parallel_size and (
        count < group or 0 < count % group < model.pipeline_model_parallel_size
    ):
        raise SettingError(
            f"training.global_batch_size={size} gives each replica {count} micro-batches, but an "
            f"interleaved pipeline takes them in groups of {group}; use a multiple of "
            f"{unit * group}."
        )
    return size


def fewest_ranks(model: TransformerConfig) -> int:
    return math.lcm(_product(model, _DENSE_GRID), _product(model, _EXPERT_GRID))


def replicas(model: TransformerConfig, ranks: int) -> int:
    return ranks // _product(model, _DENSE_GRID)


def expert_replicas(model: TransformerConfig, ranks: int) -> int:
    return ranks // _product(model, _EXPERT_GRID)


def has_experts(model: TransformerConfig) -> list[bool]:
    """For each layer."""
    if isinstance(pattern := model.moe_layer_freq, int):
        return [layer % pattern == 0 for layer in range(model.num_layers)]
    return [bool(entry) for entry in pattern]


def _check_pipeline(model: TransformerConfig) -> None:
    """Megatron would find these only once the ranks have met, or in the first step."""
    stages, chunks = model.pipeline_model_parallel_size, model.virtual_pipeline_model_parallel_size
    if chunks and 1 in (stages, chunks):
        raise SettingError(
            f"model.virtual_pipeline_model_parallel_size={chunks} interleaves nothing with "
            f"model.pipeline_model_parallel_size={stages}; put both above 1, or unset the first."
        )
    if chunks and (group := model.microbatch_group_size_per_vp_stage) < stages:
        raise SettingError(
            f"model.microbatch_group_size_per_vp_stage={group} is below "
            f"model.pipeline_model_parallel_size={stages}; raise it."
        )
    if model.overlap_p2p_comm and stages > 1 and (model.batch_p2p_comm or not chunks):
        raise SettingError(
            "model.overlap_p2p_comm=True needs model.virtual_pipeline_model_parallel_size and "
            "model.batch_p2p_comm=false; set both, or unset it."
        )


def _product(model: TransformerConfig, names: tuple[str, ...]) -> int:
    return math.prod(getattr(model, name) or 1 for name in names)


def _named(model: TransformerConfig, names: tuple[str, ...]) -> str:
    sizes = {name: getattr(model, name) or 1 for name in names}
    return " times ".join(f"model.{name}={size}" for name, size in sizes.items() if size > 1)
