# Mixtral-8x7B, sized for 32 GPUs or a multiple. Source: "Mixtral of Experts", arXiv 2401.04088.
#
# Differences from the published model and its training:
# - Sequences have 4,096 tokens instead of 32,768.
# - The balancing loss, batch size, optimizer and schedule come from base.yaml, because the paper
#   does not give them.

base: base.yaml

model:
  vocab_size: 32000
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  num_query_groups: 8
  rotary_base: 1_000_000

  num_moe_experts: 8
  moe_ffn_hidden_size: 14336
  moe_router_topk: 2

  expert_model_parallel_size: 8
  pipeline_model_parallel_size: 4

training:
  output_dir: runs/mixtral-8x7b
