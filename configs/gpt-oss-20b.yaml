# gpt-oss-20b, sized for 16 GPUs or a multiple. It has biases, a clamped GLU, attention sinks, a
# sliding window and YaRN. Source: github.com/openai/gpt-oss.
#
# Differences from the published model and its training:
# - Sequences have 4,096 tokens instead of 131,072.
# - The experts are stored in bf16 instead of MXFP4, and their gate and up rows are not interleaved.
# - The balancing loss, batch size, optimizer and schedule come from base.yaml.

base: base.yaml

experts:
  delay_wgrad: true # Overlaps the experts' weight gradients with communication.

model:
  vocab_size: 201088
  num_layers: 24
  hidden_size: 2880
  num_attention_heads: 64
  num_query_groups: 8
  kv_channels: 64
  softmax_type: learnable # Each head has an attention sink.
  window_size: [127, 0] # The window has 128 tokens, including the current one.
  window_attn_skip_freq: 2 # Every second layer has full attention.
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
