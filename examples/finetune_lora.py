"""Fine-tunes the experts of a transformers model with LoRA, which runs inside the fused kernels.

Usage: python examples/finetune_lora.py MODEL TEXT_FILE OUTPUT_FOLDER [STEPS]

It needs `pip install 'transformers>=5' peft`. Each line of the file is one sample.
"""

import sys
from pathlib import Path

import peft
import transformers

import moe_plugin.transformers


def main(name: str, text: str, output: str, steps: str = "100") -> None:
    moe_plugin.transformers.register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, experts_implementation="moe_plugin"
    )
    # The experts' weights are parameters, not linear modules, so `target_modules` misses them.
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=targets)
    model = peft.get_peft_model(model, lora)

    lines = filter(None, Path(text).read_text(encoding="utf-8-sig").splitlines())
    arguments = transformers.TrainingArguments(
        output,
        max_steps=int(steps),
        learning_rate=1e-3,
        logging_steps=1,
        gradient_checkpointing=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(line, truncation=True, max_length=1024) for line in lines],
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main(*sys.argv[1:])
