# A model with 0.5 B parameters, sized for one GPU with 24 GB. Its vocabulary covers GPT-2's
# tokenizer. It does not reproduce any published model.

base: base.yaml

model:
  vocab_size: 50304
  share_embeddings_and_output_weights: true
  num_layers: 12
  hidden_size: 768
  num_attention_heads: 12

  num_moe_experts: 32
  moe_ffn_hidden_size: 512
  moe_router_topk: 4

optimizer:
  lr: 6.0e-4
  min_lr: 6.0e-5

data:
  sequence_length: 1024

training:
  steps: 10_000
  output_dir: runs/small
  micro_batch_size: 4 # Small enough for unfused attention, without Transformer Engine.
  global_batch_size: 256
  lr_warmup_steps: 500
  eval_interval: 250
