"""`moe-plugin train` as one rank, on the GPU if there is one."""

import subprocess
import sys

import pytest
import torch

from moe_plugin.backends import Needs
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.gpu.limits import chip_of
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.te import gate
from tests.support.cases import DEVICE
from tests.support.training import ROOT, SMALL, TINY, assert_same_curve, checkpoint, read_metrics
from tests.training.test_document_mask import write_documents
from tests.training.weights.support import CONFIG, export, load, publish, start

AUTO = "triton" if torch.cuda.is_available() else "torch"
AUTO_IN_BF16 = "cuda" if DEVICE.type == "cuda" and chip_of(DEVICE)[0] == "sm_90" else AUTO


@pytest.fixture(autouse=True)
def with_the_self_check(monkeypatch, tmp_path):
    monkeypatch.delenv("MOE_PLUGIN_SELF_CHECK")
    monkeypatch.setenv("MOE_PLUGIN_CACHE", str(tmp_path / "cache"))


def train_alone(folder, *overrides, config=TINY):
    command = [sys.executable, "-m", "moe_plugin", "train", config, f"training.output_dir={folder}"]
    done = subprocess.run([*command, *SMALL, *overrides], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow
def test_half_precision_with_delayed_wgrad_learns(tmp_path):
    options = ("model.bf16=true", "experts.delay_wgrad=true", "ddp.overlap_grad_reduce=true")
    problem = Problem(8, 64, 64, Activation.named("swiglu"), torch.bfloat16, DEVICE)
    reasons, _ = gate.judge(problem, Needs(bias=True, delay_wgrad=True))
    backend = AUTO_IN_BF16 if reasons or AUTO_IN_BF16 == "cuda" else "te"
    assert f"experts run on the {backend} backend" in train_alone(
        tmp_path / "run", "training.steps=15", *options
    )
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["loss"] < first["loss"] - 1.5


@pytest.mark.gpu
def test_fp32_follows_stock_experts(tmp_path):
    local = "model.transformer_impl=local"  # TE's layers would compute in TF32
    options = ("training.steps=11", "training.save_interval=1", local)
    assert f"experts run on the {AUTO} backend" in train_alone(tmp_path / "fused", *options)
    load = f"training.load={checkpoint(tmp_path / 'fused', 1)}"
    train_alone(tmp_path / "stock", "training.steps=11", load, "experts.backend=megatron", local)
    assert_same_curve(read_metrics(tmp_path / "fused")[1:], read_metrics(tmp_path / "stock"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_published_weights_and_masked_documents_follow_the_cpu(tmp_path, family):
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}  # as fused
    publish(tmp_path / "in", family, **heads if family == "deepseek_v3" else {"head_dim": 64})
    settings = (*write_documents(tmp_path / "data"), "model.bf16=true")
    [(wanted, *_)] = start(1, tmp_path / "cpu", tmp_path / "in", *settings)
    train_alone(tmp_path / "gpu", f"training.init_from={tmp_path / 'in'}", *settings, config=CONFIG)
    [actual] = read_metrics(tmp_path / "gpu")
    assert actual["loss"] == pytest.approx(wanted["loss"], abs=0.02)
    assert load(export(tmp_path / "gpu", tmp_path / "out")).dtype == torch.bfloat16
