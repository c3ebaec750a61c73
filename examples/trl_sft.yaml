# Fine-tunes the experts of an MoE model on chat data with TRL and LoRA, on the fused kernels.
#
#   pip install 'transformers>=5' trl peft
#   moe-plugin run trl sft --config examples/trl_sft.yaml
#
# Any key can be given on the command line too, as in --model_name_or_path FOLDER.

# A tiny model with random weights, to try the set-up. Name your own here.
model_name_or_path: trl-internal-testing/tiny-Qwen3MoeForCausalLM
model_init_kwargs:
  experts_implementation: moe_plugin

# Each line of the file is {"messages": [{"role": "user", "content": "..."}, ...]}.
datasets:
  - path: json
    data_files: examples/chat.jsonl

use_peft: true
lora_target_modules: [q_proj, v_proj]
lora_target_parameters: [experts.gate_up_proj, experts.down_proj]
lora_dropout: 0 # peft has no dropout for lora_target_parameters.

learning_rate: 1.0e-3
max_steps: 10
logging_steps: 1
report_to: none
output_dir: runs/trl_sft
# Delete this line on a GPU, where TRL then trains in bf16.
bf16: false
