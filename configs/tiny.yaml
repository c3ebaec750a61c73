# A tiny mixture-of-experts model that trains on a CPU. It learns Python's language reference,
# with one byte per token, so it needs no data or tokenizer.

experts:
  backend: auto
  delay_wgrad: false
  fp8: null
  layout: stacked

model:
  vocab_size: 256
  num_layers: 2
  hidden_size: 64
  num_attention_heads: 4
  normalization: RMSNorm
  hidden_dropout: 0.0
  attention_dropout: 0.0

  num_moe_experts: 8
  moe_ffn_hidden_size: 64
  activation_func: silu
  gated_linear_unit: true
  add_bias_linear: true
  moe_router_topk: 2
  moe_router_load_balancing_type: seq_aux_loss
  moe_aux_loss_coeff: 0.01
  moe_token_dispatcher_type: alltoall
  expert_model_parallel_size: 1

optimizer:
  lr: 5.0e-3
  min_lr: 5.0e-4
  adam_beta2: 0.95
  weight_decay: 0.1
  clip_grad: 1.0

ddp:
  overlap_grad_reduce: false

data:
  blend: sample-text
  sequence_length: 64

training:
  steps: 300
  output_dir: runs/tiny
  save_interval: 500
  seed: 1234
  micro_batch_size: 8
  global_batch_size: 32
  lr_warmup_steps: 10
  lr_decay_steps: 300
