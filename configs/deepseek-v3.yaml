# DeepSeek-V3, sized for 512 GPUs or a multiple. It has latent attention, a shared expert, grouped
# sigmoid routing, load balancing by an expert bias, and FP8.
# Sources: github.com/deepseek-ai/DeepSeek-V3 and arXiv 2412.19437.
#
# Differences from the published model and its training:
# - There is no multi-token prediction.
# - Only the routed experts compute in FP8.
# - Sequences have 4,096 tokens, the batch size is constant, and the learning rate follows a single
#   cosine.
# - The pipeline schedule is Megatron's.

base: base.yaml

experts:
  fp8: blockwise

model:
  vocab_size: 129280
  num_layers: 61
  hidden_size: 7168
  layernorm_epsilon: 1.0e-6
  init_method_std: 0.006

  multi_latent_attention: true
  num_attention_heads: 128
  num_query_groups: 128
  kv_channels: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_head_dim: 128
  qk_pos_emb_head_dim: 64
  v_head_dim: 128
  qk_layernorm: true # Normalises the query and key-value latents.

  position_embedding_type: yarn
  yarn_rotary_scaling_factor: 40
  yarn_mscale_all_dim: 1.0

  # The first three layers are dense, and the other 58 have experts.
  ffn_hidden_size: 18432
  moe_layer_freq: [
    0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
    1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
  ]
  num_moe_experts: 256
  moe_ffn_hidden_size: 2048
  moe_shared_expert_intermediate_size: 2048
  moe_router_topk: 8
  moe_router_num_groups: 8
  moe_router_group_topk: 4
  moe_router_score_function: sigmoid
  moe_router_topk_scaling_factor: 2.5
  moe_router_enable_expert_bias: true
  moe_router_load_balancing_type: seq_aux_loss
  moe_aux_loss_coeff: 1.0e-4

  expert_model_parallel_size: 64
  pipeline_model_parallel_size: 8
  num_layers_in_last_pipeline_stage: 5
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1

optimizer:
  lr: 2.2e-4
  min_lr: 2.2e-5

training:
  steps: 235_000 # 14.8 T tokens
  output_dir: runs/deepseek-v3
  global_batch_size: 15360
