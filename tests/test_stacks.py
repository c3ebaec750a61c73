"""Other people's stacks for fine-tuning and reinforcement learning, with the plugin in them."""

import os
import re
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.support.ranks import on_ranks
from tests.support.stacks import OFFLINE, folder_of, save_chat_model, use_stack
from tests.support.te_source import BLACKWELL, check_under
from tests.support.training import ROOT


@pytest.mark.current
def test_trls_command_fine_tunes_on_the_example_with_no_python(tmp_path):
    trl = folder_of("trl")
    save_chat_model(tmp_path)
    command = [sys.executable, "-m", "moe_plugin", "run", f"{trl}/bin/trl", "sft"]
    command += ["--config", "examples/trl_sft.yaml"]
    command += ["--model_name_or_path", tmp_path, "--output_dir", tmp_path / "out"]
    environment = {"PYTHONPATH": f"{ROOT}{os.pathsep}{trl}", "HF_HOME": str(tmp_path / "cache")}
    environment |= OFFLINE | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    [report] = re.findall("moe_plugin runs .*", done.stdout + done.stderr)
    assert report == "moe_plugin runs 2 of the model's 2 MoE layers, on the torch backend."
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", done.stdout)]
    assert len(losses) == 10
    assert losses[-1] < losses[0]
    adapters = load_file(tmp_path / "out" / "adapter_model.safetensors")
    trained = [each.any() for name, each in adapters.items() if re.search("experts.*lora_B", name)]
    assert trained == [True] * 4


def load_with_axolotl(folder, model):
    import torch

    import moe_plugin

    moe_plugin.enable()
    use_stack(folder)
    from axolotl.loaders import ModelLoader, load_tokenizer
    from axolotl.utils.dict import DictDefault

    from moe_plugin.transformers import coverage

    config = DictDefault(
        base_model=model,
        base_model_config=model,
        tokenizer_config=model,
        model_config_type="qwen3_moe",
        torch_dtype=torch.float32,
        device_map="cpu",
        sequence_len=16,
        tensor_parallel_size=1,
        context_parallel_size=1,
        experts_implementation="moe_plugin",
    )
    loaded, _ = ModelLoader(config, load_tokenizer(config)).load()
    text = torch.arange(8)[None]
    loaded(text, labels=text).loss.backward()
    return coverage.has_reported, bool(loaded.model.layers[0].mlp.experts.down_proj.grad.any())


@pytest.mark.exhaustive
def test_axolotls_loader_switches_to_the_plugin(tmp_path):
    folder = folder_of("axolotl")
    save_chat_model(tmp_path)
    assert on_ranks(1, load_with_axolotl, folder, str(tmp_path), cpu_mode=False) == [(True, True)]


@pytest.mark.exhaustive
def test_the_stacks_on_megatron():
    folder_of("verl")
    check_under(BLACKWELL, ["tests/megatron/on_te/test_stacks.py"])
