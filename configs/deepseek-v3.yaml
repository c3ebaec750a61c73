# DeepSeek-V3 (github.com/deepseek-ai/DeepSeek-V3), for 512 GPUs or a multiple: deepseek-style with
# its latent attention and its YaRN.
#
# Where it departs:
# - There is no multi-token prediction.
# - Only the routed experts compute in FP8.
# - Sequences have 4,096 tokens, the batch is constant, the learning rate follows one cosine, and
#   the pipeline is Megatron's.

base: deepseek-style.yaml

model:
  multi_latent_attention: true
  num_query_groups: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_head_dim: 128
  qk_pos_emb_head_dim: 64
  v_head_dim: 128
  qk_layernorm: true # of the two latents

  position_embedding_type: yarn
  yarn_rotary_scaling_factor: 40
  yarn_mscale_all_dim: 1.0

training:
  output_dir: runs/deepseek-v3
