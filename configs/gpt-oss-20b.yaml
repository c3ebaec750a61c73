# gpt-oss-20b (github.com/openai/gpt-oss), for 16 GPUs or a multiple: gpt-oss-style with its YaRN.
#
# Where it departs:
# - Sequences have 4,096 tokens, not 131,072.
# - The experts are bf16, not MXFP4.
# - The balancing loss, the batch, the optimizer and the schedule are the base file's.

base: gpt-oss-style.yaml

model:
  position_embedding_type: yarn
  yarn_rotary_scaling_factor: 32
  yarn_correction_range_round_to_int: false

training:
  output_dir: runs/gpt-oss-20b
