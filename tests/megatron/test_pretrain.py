"""Megatron's own `pretrain`, on two ranks, with `--spec moe_plugin.megatron gpt_spec`."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from moe_plugin.megatron import gpt_spec
from moe_plugin.megatron.versions import megatron_at_least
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


def pretrain(flags, options=""):
    script = ROOT / "tests" / "support" / "pretrain_gpt.py"
    command = [sys.executable, *TORCHRUN.split(), script, *JOB.split(), *flags.split()]
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "MOE_PLUGIN_OPTIONS": options,
    }
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def curve(flags, options="", experts="FusedExperts", delayed=False):
    done = pretrain(flags, options)
    assert done.returncode == 0, done.stderr[-5000:]
    steps = [json.loads(line) for line in re.findall(r"STEP (\{.*?\})", done.stdout)]
    assert {(step["experts"], step["delayed"]) for step in steps} == {(experts, delayed)}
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


def test_stacked_experts_refuse_the_default_optimizer_format_before_training():
    done = pretrain(SPEC, "layout=stacked")
    assert "STEP" not in done.stdout
    assert re.search(f"SettingError: .*dp_reshardable.*{RESHARDABLE}", done.stderr)
