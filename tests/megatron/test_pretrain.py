"""Megatron's own `pretrain`, on two ranks, under `--spec` and under `moe-plugin run`."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from moe_plugin.megatron import gpt_spec
from moe_plugin.megatron.versions import megatron_at_least
from tests.support import te_source
from tests.support.moe_layer import SETTINGS
from tests.support.training import ROOT, assert_same_curve

pytestmark = [
    pytest.mark.smoke,
    pytest.mark.skipif(
        not megatron_at_least("0.19"),
        reason="pretrain takes a callable --spec from megatron-core 0.19",
    ),
]

TORCHRUN = """-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d
    --rdzv-endpoint 127.0.0.1:0 --rdzv-conf is_host=1 --local-addr 127.0.0.1"""
JOB = """--num-layers 2 --hidden-size 32 --num-attention-heads 2 --num-experts 4
    --moe-ffn-hidden-size 16 --swiglu --moe-token-dispatcher-type alltoall
    --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 8
    --train-iters 6 --lr 1e-2 --lr-decay-style constant --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer --vocab-size 127 --dataloader-type external
    --eval-iters 0 --eval-interval 100 --save-interval 2 --distributed-backend gloo
    --transformer-impl local --no-gradient-accumulation-fusion --no-persist-layer-norm
    --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --expert-model-parallel-size 2 --use-distributed-optimizer --overlap-grad-reduce"""
SPEC = "--spec moe_plugin.megatron gpt_spec"
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"


def pretrain(flags, options="", under=()):
    job = f"{TORCHRUN} -m tests.support.pretrain_gpt {JOB} {flags}"
    command = [*under, sys.executable, *job.split()]
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "MOE_PLUGIN_OPTIONS": options,
    }
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def curve(flags, options="", experts="FusedExperts", delayed=False, under=()):
    done = pretrain(flags, options, under)
    assert done.returncode == 0, done.stderr[-5000:]
    steps = [json.loads(line) for line in re.findall(r"STEP (\{.*?\})", done.stdout)]
    assert {(step["experts"], step["delayed"]) for step in steps} == {(experts, delayed)}
    reports = re.findall("moe_plugin runs .* on the (.*) backend", done.stdout + done.stderr)
    assert reports == ["torch"] * (experts == "FusedExperts")
    return steps


def loaded_by_megatron(model):
    from megatron.training.models.base import ModelConfig

    return ModelConfig.from_dict(model)


def assert_opens_with_no_plugin(run_config):
    from megatron.training.config.instantiate_utils import instantiate

    model = yaml.safe_load(run_config.read_text())["model"]
    assert "moe_plugin" not in yaml.safe_dump(model)
    assert instantiate(model).transformer_layer_spec is None
    if megatron_at_least("0.21"):  # 0.20's fails on a stock job's enums too
        assert loaded_by_megatron(model).transformer_layer_spec is None


@pytest.mark.skipif(not megatron_at_least("0.21"), reason="older releases save no callable")
def test_a_config_that_names_the_first_releases_spec_loads_once_that_is_allowed(monkeypatch):
    from megatron.core.transformer import TransformerConfig
    from megatron.training.config.instantiate_utils import target_allowlist
    from megatron.training.models.gpt import GPTModelConfig

    name = "moe_plugin.megatron.spec.gpt_spec"
    model = GPTModelConfig(transformer=TransformerConfig(**SETTINGS)).as_dict()
    model["transformer_layer_spec"] = {"_target_": name, "_call_": False}
    monkeypatch.setattr(target_allowlist, "_allowed_exact", set())
    target_allowlist.add_exact(name)
    assert loaded_by_megatron(model).transformer_layer_spec is gpt_spec


def test_one_flag_continues_a_stock_job_and_dropping_it_goes_back(tmp_path):
    stock, fused = tmp_path / "stock", tmp_path / "fused"
    wanted = curve(f"{RESHARDABLE} --save {stock}", experts="SequentialMLP")
    flags = f"{RESHARDABLE} {SPEC} --load {stock} --ckpt-step 2 --save {fused}"
    assert_same_curve(curve(flags, "delay_wgrad=true", delayed=True), wanted[2:])
    for saved in fused.glob("iter_*/run_config.yaml"):
        assert_opens_with_no_plugin(saved)
    assert not megatron_at_least("0.21") or list(fused.glob("iter_*/run_config.yaml"))
    back = curve(f"{RESHARDABLE} --load {fused} --ckpt-step 4", experts="SequentialMLP")
    assert_same_curve(back, wanted[4:])


@pytest.mark.exhaustive
@pytest.mark.skipif(not megatron_at_least("0.21"), reason="it is written for megatron-core 0.21")
def test_a_hybrid_job_goes_on_under_its_flag_and_under_the_command(tmp_path, monkeypatch):
    te_source.folders_of(te_source.BLACKWELL.release)
    monkeypatch.setenv(te_source.SETUP_VARIABLE, json.dumps(te_source.BLACKWELL))
    hybrid = "--hybrid-layer-pattern E- --transformer-impl transformer_engine --moe-grouped-gemm"
    hybrid += " --normalization RMSNorm --disable-bias-linear --position-embedding-type none"
    wanted = curve(f"{hybrid} --save {tmp_path}", experts="TEGroupedMLP")
    resumed, options = f"{hybrid} --load {tmp_path} --ckpt-step 2", "backend=torch"
    flag = curve(f"{resumed} --spec moe_plugin.megatron hybrid_spec", options)
    assert_same_curve(flag, wanted[2:])
    run = sys.executable, "-m", "moe_plugin", "run"
    assert_same_curve(curve(resumed, options, under=run), wanted[2:])


def test_stacked_experts_refuse_the_default_optimizer_format_before_training():
    done = pretrain(SPEC, "layout=stacked")
    assert "STEP" not in done.stdout
    assert re.search(f"SettingError: .*dp_reshardable.*{RESHARDABLE}", done.stderr)
