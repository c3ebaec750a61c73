"""The commands of docs/weights.md, from a published model and a text file to generated text."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.planning import bytes_without_te, plan_here
from tests.support.ranks import on_ranks
from tests.support.training import ROOT, read_metrics
from tests.training.weights.support import command_here, publish, save_tokenizer

PAGE = (ROOT / "docs" / "weights.md").read_text()
BLOCK = re.search(r"```sh\n(moe-plugin prepare.*?)```", PAGE, re.DOTALL)[1]
PREPARE, TRAIN, EXPORT, GENERATE = BLOCK.replace("\\\n", "").splitlines()
# The pipeline samples, and one time in ten its first token would end the text.
GENERATE = GENERATE.replace('-c "', '-c "import torch; torch.manual_seed(0); ')
# A folder of this name takes the place of the model on the Hub.
MODEL = "Qwen/Qwen3-30B-A3B"
# The recipe's 500 million tokens would take a CPU days. Its data settings stay as they are.
BRIEF = "training.steps=2 training.lr_warmup_steps=0 training.eval_batches=1 optimizer.lr=1e-2"
ONE_RANK = "model.expert_model_parallel_size=1 model.pipeline_model_parallel_size=1"


@pytest.fixture
def folder(tmp_path):
    sizes = {"num_experts": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    publish(tmp_path / MODEL, max_position_embeddings=4096, **sizes)
    save_tokenizer(tmp_path / MODEL)
    (tmp_path / "corpus.txt").write_text("a b c d a b c d a b\n" * 35_000)
    assert (tmp_path / "corpus.txt").stat().st_size == 700_000
    return tmp_path


def assert_it_trained(folder, generated):
    first, last = read_metrics(folder / "runs" / "finetune")
    assert max(last["validation_loss"], last["loss"]) < first["loss"] - 0.01
    assert re.search(r"'generated_text': 'Once.+'", generated)


def command_in(folder, *arguments):
    os.chdir(folder)
    return command_here(*arguments)


@pytest.mark.smoke
@pytest.mark.slow
def test_the_commands_on_one_rank(folder, monkeypatch, capsys):
    train = f"{TRAIN} {BRIEF} {ONE_RANK} training.global_batch_size=1"
    for line in (PREPARE, train.replace("scripts/train.sh", "moe-plugin train"), EXPORT):
        [(status, said)] = on_ranks(1, command_in, folder, *shlex.split(line)[1:])
        assert status == 0, said
    monkeypatch.chdir(folder)
    _, _, program = shlex.split(GENERATE)
    exec(program)
    assert_it_trained(folder, capsys.readouterr().out)


@pytest.mark.exhaustive
def test_the_commands_in_a_shell_on_all_sixteen_ranks(folder):
    (folder / "scripts").symlink_to(ROOT / "scripts")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "NPROC_PER_NODE": "16",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    script = " && ".join(
        [PREPARE, f"{TRAIN} {BRIEF} training.global_batch_size=8", EXPORT, GENERATE]
    )
    done = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert_it_trained(folder, done.stdout)


def plan_in(folder, *arguments):
    os.chdir(folder)
    plan = plan_here(*arguments)
    return plan.ranks, plan.parameters.total, plan.stages


def test_the_real_model_fits_the_gpus_that_the_page_names(tmp_path):
    transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        dtype="bfloat16",
    ).save_pretrained(tmp_path / MODEL)
    [(ranks, parameters, stages)] = on_ranks(1, plan_in, tmp_path, *shlex.split(TRAIN)[1:])
    assert parameters == 30_532_122_624
    assert re.search(r"two nodes\S* of eight 80 GB GPUs", PAGE)
    assert ranks == 2 * 8
    # A quarter stays free for what the estimate leaves out.
    assert bytes_without_te(stages) < 0.75 * 80 * 2**30
