# Qwen3-30B-A3B, sized for 16 GPUs or a multiple. Source: huggingface.co/Qwen/Qwen3-30B-A3B.
#
# Differences from the published model and its training:
# - Sequences have 4,096 tokens throughout. The released model was extended to 32,768.
# - The batch size, optimizer and schedule come from base.yaml.

base: base.yaml

model:
  vocab_size: 151936
  num_layers: 48
  hidden_size: 2048
  num_attention_heads: 32
  num_query_groups: 4
  kv_channels: 128
  qk_layernorm: true
  layernorm_epsilon: 1.0e-6
  rotary_base: 1_000_000

  num_moe_experts: 128
  moe_ffn_hidden_size: 768
  moe_router_topk: 8
  moe_router_load_balancing_type: global_aux_loss
  moe_aux_loss_coeff: 0.001

  expert_model_parallel_size: 8
  pipeline_model_parallel_size: 2

training:
  output_dir: runs/qwen3-30b-a3b
