# The settings that the recipes share. This file defines no model. To use it, write `base: base`
# in your own config, and add the model's sizes.

model:
  bf16: true
  normalization: RMSNorm
  activation_func: silu
  gated_linear_unit: true
  add_bias_linear: false
  hidden_dropout: 0.0
  attention_dropout: 0.0

  moe_token_dispatcher_type: alltoall
  moe_router_dtype: fp32
  moe_router_load_balancing_type: aux_loss
  moe_aux_loss_coeff: 0.01

optimizer:
  lr: 3.0e-4
  min_lr: 3.0e-5
  adam_beta2: 0.95
  weight_decay: 0.1
  clip_grad: 1.0

ddp:
  use_distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true

data:
  blend: null # Required: the prefix of your data, such as one from `moe-plugin prepare`.
  validation: 0.01
  sequence_length: 4096

training:
  steps: 100_000
  micro_batch_size: 1
  global_batch_size: 1024
  lr_warmup_steps: 2000
  save_interval: 1000
  keep_checkpoints: 3
  eval_interval: 1000
  eval_batches: 4
