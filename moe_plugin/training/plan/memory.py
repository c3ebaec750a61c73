"""Estimates the bytes that one rank holds at the height of a step."""

import math
from typing import NamedTuple

from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from moe_plugin.backends.fp8 import BLOCK, BLOCKWISE, blocks_in
from moe_plugin.layer.grouped_mlp import GroupedMLP
from moe_plugin.megatron import once_per_rank
from moe_plugin.training.config import Config, layout
from moe_plugin.training.config.megatron_config import MegatronConfig
from moe_plugin.training.config.sections import ExpertsSection

_FP32 = 4


class State(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    fp8_cache: int


def state_bytes(chunks: list[GPTModel], megatron: MegatronConfig, ranks: int) -> State:
    model = megatron.transformer
    width = model.params_dtype.itemsize
    count = updated = 0
    for parameter in (each for chunk in chunks for each in chunk.parameters()):
        sharers = (
            layout.replicas if getattr(parameter, "allreduce", True) else layout.expert_replicas
        )
        shards = sharers(model, ranks) if megatron.ddp.use_distributed_optimizer else 1
        count += parameter.numel()
        updated += parameter.numel() // shards
    gradient_width = _FP32 if megatron.ddp.grad_reduce_in_fp32 else width
    # Adam's two moments, and an fp32 copy of each weight and gradient that is narrower.
    copies = 2 + (width < _FP32) + (gradient_width < _FP32)
    cache = 0
    if not model.disable_parameter_transpose_cache:
        cache = sum(_cache_bytes(module) for chunk in chunks for module in chunk.modules())
    return State(count * width, count * gradient_width, updated * copies * _FP32, cache)


def _cache_bytes(experts: object) -> int:
    """Each weight in both orientations, in whole blocks with a scale each."""
    if not (isinstance(experts, GroupedMLP) and experts._fp8 in BLOCKWISE):
        return 0
    matrices = experts.num_experts * (experts._activation.halves + 1)
    blocks = matrices * blocks_in(experts.hidden_size) * blocks_in(experts.ffn_hidden_size)
    return 2 * blocks * (BLOCK**2 + _FP32)


def activation_bytes(
    chunks: list[GPTModel], config: Config, stage: int, micro_batches: int, fused_attention: bool
) -> int:
    """What the forward passes in flight keep for backward, if the router is balanced."""
    model = chunks[0].config
    has_experts = layout.has_experts(model)
    scores = 0 if fused_attention else config.data.sequence_length
    kept, recomputed = 0.0, 0.0
    if "core_attn" in _recomputed_modules(model):  # One layer's scores exist at a time.
        recomputed = _score_bytes(model, scores)
    for chunk in chunks:
        numbers = [layer.layer_number for layer in chunk.decoder.layers]
        layers = [_layer_bytes(model, has_experts[n - 1], scores, config.experts) for n in numbers]
        groups = _recomputed_groups(model, layers)
        later_layers = sum(layers) - sum(groups)  # freed before any group is recomputed
        kept += later_layers + len(groups) * model.hidden_size * model.params_dtype.itemsize
        recomputed = max(recomputed, max(groups, default=0) - later_layers)
    # The final norm and the loss's softmax, which are also freed by then.
    head = 2 * model.hidden_size * model.params_dtype.itemsize + chunks[-1].vocab_size * _FP32
    per_token = kept / len(chunks) * _chunks_in_flight(model, stage, micro_batches)
    per_token += max(recomputed, head if chunks[-1].post_process else 0)
    tokens = config.training.micro_batch_size * config.data.sequence_length
    return math.ceil(per_token * tokens / model.tensor_model_parallel_size)


def _layer_bytes(
    model: TransformerConfig, has_experts: bool, scores: int, experts: ExpertsSection
) -> float:
    """For one token, which attends with this many stored scores in each head."""
    width, hidden = model.params_dtype.itemsize, model.hidden_size
    dropped = _recomputed_modules(model)
    queries = model.num_attention_heads * model.kv_channels
    keys = model.num_query_groups * model.kv_channels
    halves = 2 if model.gated_linear_unit else 1

    elements = 4 * hidden  # into and out of both norms
    elements += 2 * queries + 2 * keys  # Q, K, V and the output
    if model.multi_latent_attention:
        wider = model.qk_head_dim + model.qk_pos_emb_head_dim - model.v_head_dim
        elements += 2 * model.num_attention_heads * wider  # Q and K
        elements += 2 * (model.q_lora_rank + model.kv_lora_rank)  # around their norms
    else:
        elements += queries + keys  # V is a view, and so keeps Q and K as they were before RoPE
    in_fp32 = 0
    if not has_experts:
        elements += 0 if "mlp" in dropped else 2 * halves * model.ffn_hidden_size
    elif "moe" not in dropped:
        # Under expert tensor parallelism, each rank keeps a row's whole input.
        row = (model.moe_latent_size or hidden) * model.expert_tensor_parallel_size
        copies = model.moe_router_topk
        fused_experts = experts.backend != "megatron"
        on_one_rank = model.expert_model_parallel_size == model.expert_tensor_parallel_size == 1
        if fused_experts and experts.fused_routing and on_one_rank:
            copies = 0  # the experts keep the tokens, as the router does
        elif fused_experts and experts.fused_routing and _arrives_once(model):
            copies = once_per_rank.ranks_per_token(model)
        inner = (1 if fused_experts else 3) * halves * model.moe_ffn_hidden_size
        elements += copies * row + model.moe_router_topk * inner
        in_fp32 += 2 * model.num_moe_experts  # the router's logits and scores
        if "shared_experts" not in dropped:
            elements += 2 * halves * (model.moe_shared_expert_intermediate_size or 0)
    attention = 0 if "core_attn" in dropped else _score_bytes(model, scores)
    return elements * width + in_fp32 * _FP32 + attention


def _arrives_once(model: TransformerConfig) -> bool:
    """Whether a rank gets one copy of a token for all of its experts."""
    is_all_to_all = model.moe_token_dispatcher_type == "alltoall"
    saves = is_all_to_all and once_per_rank.moves_fewer_bytes(model)
    return saves and not once_per_rank.obstacle(model)


def _score_bytes(model: TransformerConfig, scores: int) -> int:
    """What attention keeps for one token only because it is not fused."""
    if not scores:
        return 0
    width, heads = model.params_dtype.itemsize, model.num_attention_heads
    repeated = 2 * (heads - model.num_query_groups) * model.kv_channels  # K and V, for each head
    return repeated * width + heads * scores * (_FP32 + (width if width < _FP32 else 0))


def _recomputed_modules(model: TransformerConfig) -> list[str]:
    return model.recompute_modules if model.recompute_granularity == "selective" else []


def _recomputed_groups(model: TransformerConfig, layers: list[float]) -> list[float]:
    """The bytes of each run of layers that keeps its input alone."""
    if model.recompute_granularity != "full":
        return []
    count = model.recompute_num_layers
    if model.recompute_method == "block":
        return layers[:count]
    return [sum(layers[start : start + count]) for start in range(0, len(layers), count)]


def _chunks_in_flight(model: TransformerConfig, stage: int, micro_batches: int) -> int:
    """The forward passes that Megatron's schedules run before the first backward pass."""
    later_stages = model.pipeline_model_parallel_size - stage - 1
    if not (chunks := model.virtual_pipeline_model_parallel_size):
        return min(later_stages + 1, micro_batches)
    warm_up = 2 * later_stages + (chunks - 1) * model.microbatch_group_size_per_vp_stage
    return min(warm_up + 1, micro_batches * chunks)
