# Goes on training a published model. It is no model: name one as training.init_from, and split it
# over your GPUs with model.expert_model_parallel_size and the like. --dry-run says whether it fits.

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
  blend: null # required: the files that `moe-plugin prepare` wrote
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
