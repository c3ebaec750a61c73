"""The arithmetic that a model needs, counted as for model FLOP utilisation."""

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention

from moe_plugin.training.config.layout import has_experts


def flops_per_token(model: TransformerConfig, vocab_size: int, sequence_length: int) -> float:
    """Matrix products, forward and backward, without recomputed or masked ones."""
    products = model.hidden_size * vocab_size + sum(
        _attention(model, number, sequence_length) + _mlp(model, sparse)
        for number, sparse in enumerate(has_experts(model), start=1)
    )
    return 6 * products  # each is a multiply and an add, once forward and twice backward


def _attention(model: TransformerConfig, layer_number: int, length: int) -> float:
    queries = model.num_attention_heads * model.kv_channels
    keys = model.num_query_groups * model.kv_channels
    projections = (3 if model.attention_output_gate else 2) * queries + 2 * keys
    products, scored = model.hidden_size * projections, 2 * queries
    if model.multi_latent_attention:
        heads, turned = model.num_attention_heads, model.qk_pos_emb_head_dim
        queries, values = heads * (model.qk_head_dim + turned), heads * model.v_head_dim
        products, scored = (model.hidden_size + queries) * model.q_lora_rank, queries + values
        products += model.hidden_size * (model.kv_lora_rank + turned + values)
        products += model.kv_lora_rank * (heads * model.qk_head_dim + values)
    reach = length
    if is_layer_window_attention(model.window_size, model.window_attn_skip_freq, layer_number):
        reach = min(length, model.window_size[0] + 1) if model.window_size[0] >= 0 else length
    attended = reach - reach * (reach - 1) / (2 * length)  # by the mean token: early ones see fewer
    return products + scored * attended


def _mlp(model: TransformerConfig, sparse: bool) -> int:
    matrices, hidden = 3 if model.gated_linear_unit else 2, model.hidden_size
    if not sparse:
        return matrices * hidden * model.ffn_hidden_size
    latent = model.moe_latent_size or 0
    routed = model.moe_router_topk * (latent or hidden) * model.moe_ffn_hidden_size
    shared = hidden * (model.moe_shared_expert_intermediate_size or 0)
    return matrices * (routed + shared) + hidden * (model.num_moe_experts + 2 * latent)
