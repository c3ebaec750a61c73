# OLMoE-1B-7B, sized for 8 GPUs or a multiple. The model's sizes, loss coefficients, batch size and
# schedule come from github.com/allenai/OLMoE and arXiv 2409.02060.
#
# Differences from the published model and its training:
# - Megatron normalises queries and keys per head, whereas OLMoE normalises across all heads.
# - Megatron sums the layers' router losses and OLMoE averages them, so they are stronger here.
# - The initial weights are not truncated, and the output projections start smaller.
# - Norms have no weight decay, and there is no annealing phase.

base: base.yaml

model:
  vocab_size: 50304
  num_layers: 16
  hidden_size: 2048
  num_attention_heads: 16
  qk_layernorm: true

  num_moe_experts: 64
  moe_ffn_hidden_size: 1024
  moe_router_topk: 8
  moe_router_pre_softmax: true # The top-k probabilities are not renormalised.
  moe_aux_loss_coeff: 0.01
  moe_z_loss_coeff: 0.001

  expert_model_parallel_size: 8

optimizer:
  lr: 4.0e-4
  min_lr: 4.0e-5

training:
  steps: 1_192_093 # 5 T tokens
  output_dir: runs/olmoe-1b-7b
  micro_batch_size: 2
  lr_warmup_steps: 2500
