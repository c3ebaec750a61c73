# gpt-oss-20b (github.com/openai/gpt-oss), for 16 GPUs or a multiple: biases, a clamped GLU,
# attention sinks, a sliding window and YaRN. The experts delay their weight gradients.
#
# Where it departs:
# - Sequences have 4,096 tokens, not 131,072.
# - The experts are bf16, not MXFP4, and keep gate and linear rows apart, not interleaved.
# - The balancing loss, the batch, the optimizer and the schedule are the base file's.

base: base.yaml

experts:
  delay_wgrad: true

model:
  vocab_size: 201088
  num_layers: 24
  hidden_size: 2880
  num_attention_heads: 64
  num_query_groups: 8
  kv_channels: 64
  softmax_type: learnable # a sink for each head
  window_size: [127, 0] # 128 tokens with the current one,
  window_attn_skip_freq: 2 # in every other layer
  add_bias_linear: true

  position_embedding_type: yarn
  rotary_base: 150_000
  yarn_rotary_scaling_factor: 32
  yarn_correction_range_round_to_int: false

  num_moe_experts: 32
  moe_ffn_hidden_size: 2880
  moe_router_topk: 4
  activation_func: quick_gelu
  activation_func_clamp_value: 7.0
  glu_linear_offset: 1.0

  expert_model_parallel_size: 8
  pipeline_model_parallel_size: 2

training:
  output_dir: runs/gpt-oss-20b
