# Continues the pre-training of a published model on plain text. This file defines no model, so name
# one with training.init_from. Split it over your GPUs with model.expert_model_parallel_size and
# model.pipeline_model_parallel_size, and use --dry-run to estimate the memory.

optimizer:
  lr: 2.0e-5
  min_lr: 2.0e-6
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
  mask_documents: true

training:
  output_dir: runs/finetune
  steps: 1000
  global_batch_size: 128
  lr_warmup_steps: 50
  save_interval: 250
  keep_checkpoints: 3
  eval_interval: 50
  eval_batches: 4
