"""The trainer with, without and between Transformer Engine and Apex, and on an unusable GPU."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from moe_plugin.cli import main
from moe_plugin.training import stack
from tests.support.ranks import on_ranks
from tests.support.te_source import folders_of
from tests.support.training import (
    ROOT,
    SMALL,
    TINY,
    assert_same_curve,
    checkpoint,
    read_metrics,
    train,
    train_here,
)

# TE's permutation kernels are interpreted, one program for each token and expert.
FEW = ("data.sequence_length=4", "training.global_batch_size=2", "model.moe_layer_freq=2")
UNFUSED = "model.moe_permute_fusion=false"
KINDS = {
    "replicated": FEW,
    "distributed": (*FEW, UNFUSED, "ddp.use_distributed_optimizer=true"),
    "mixed": (*FEW, UNFUSED, "model.bf16=true", "model.attention_softmax_in_fp32=true"),
}


def python(*arguments, **environment):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} | environment
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done


def adam_steps_after(folder, *overrides):
    runs = []
    train_here(folder, *overrides, prepare=runs.append)
    [member] = runs[0].optimizer.chained_optimizers
    return {int(state["step"]) for state in member.optimizer.state.values()}


@pytest.mark.current
def test_a_run_passes_to_tes_layers_and_adam_and_back(tmp_path):
    folders_of(release := "2.17.0")
    on_te = []
    for kind, settings in KINDS.items():
        train(1, tmp_path / kind, *settings, "training.steps=6", "training.save_interval=2")
        load = f"training.load={checkpoint(tmp_path / kind, 2)}"
        options = ("experts.backend=te", "model.attention_backend=unfused", "training.steps=4")
        on_te.append([str(tmp_path / f"{kind}-moved"), *settings, load, *options])

    printed = python("-m", "tests.support.te_training", release, json.dumps(on_te)).stdout
    for name in ("FusedAdam", "TELayerNormColumnParallelLinear", "experts on te"):
        assert printed.count(name) == len(KINDS)

    for kind, settings in KINDS.items():
        moved = tmp_path / f"{kind}-moved"
        assert on_ranks(1, adam_steps_after, moved, *settings, "training.steps=6") == [{6}]
        if kind != "mixed":  # where the two stacks round differently
            assert_same_curve(read_metrics(moved), read_metrics(tmp_path / kind)[2:])


def train_and_diagnose(folder, path, absent=()):
    commands = [["train", str(TINY), f"training.output_dir={folder}", "training.steps=2", *SMALL]]
    commands += [["doctor", str(TINY), "--json"]]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    code += f"from moe_plugin.cli import main; assert not any(map(main, {commands}))"
    paths = [str(path), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = python("-c", code, PYTHONPATH=os.pathsep.join(paths))
    assert "experts run on the torch backend" in done.stderr
    assert len(read_metrics(folder)) == 2
    return done.stderr, json.loads(done.stdout[done.stdout.index("{") :])


@pytest.mark.slow
def test_the_trainer_runs_with_no_triton_and_quotes_broken_libraries(tmp_path):
    """A CPU build of torch brings no Triton, which the current Megatron imports regardless."""
    (tmp_path / "transformer_engine.py").write_text("raise OSError('no libcudnn')")
    (tmp_path / "apex.py").write_text("")  # as good as a Python-only build
    (tmp_path / "amp_C.py").write_text("raise RuntimeError('another CUDA')")
    log, report = train_and_diagnose(tmp_path / "run", tmp_path, absent=["triton"])
    assert "Apex failed with RuntimeError: another CUDA" in log
    assert "OSError: no libcudnn" in report["backends"]["te"]["reason"]
    assert (report["selected"], report["backends"]["te"]["available"]) == ("torch", False)
    assert (report["layer"]["hidden_size"], report["layer"]["bias"]) == (64, True)


@pytest.mark.slow
def test_tes_wheel_with_no_native_library(tmp_path):
    _, report = train_and_diagnose(tmp_path / "run", folders_of("2.21.0")[0])
    assert "Transformer Engine failed with RuntimeError" in report["backends"]["te"]["reason"]
    assert report["versions"]["transformer-engine"] == "2.21.0"


def fitted(no_te, no_apex, **model):
    from moe_plugin.training.config import megatron_config
    from moe_plugin.training.stack import Stack

    megatron_config.find_stack, ddp = lambda: Stack(no_te, no_apex), {}
    megatron_config._fit_to_stack(model, ddp)
    return model.pop("transformer_impl"), {key for key in model if model[key]}, ddp


def check_fitting():
    permute, accumulate = "moe_permute_fusion", "gradient_accumulation_fusion"
    assert fitted(None, None) == ("transformer_engine", {permute, accumulate}, {})
    assert fitted(None, "absent") == ("transformer_engine", {permute}, {})
    assert fitted("absent", None) == ("local", {accumulate}, {})
    assert fitted(None, "absent", transformer_impl="local") == ("local", set(), {})
    asked = dict.fromkeys((permute, accumulate, "persist_layer_norm"), True)
    assert fitted("absent", "absent", **asked) == ("local", set(), {})
    assert fitted(None, None, delay_wgrad_compute=True)[2] == {"delay_wgrad_compute": True}
    with pytest.raises(ValueError, match=r"transformer_engine cannot run \(absent\); unset it"):
        fitted("absent", None, transformer_impl="transformer_engine")


def test_the_config_takes_what_the_stack_offers():
    on_ranks(1, check_fitting)


def train_with_apexs_norm(folder):
    from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
    from megatron.core.models.gpt import gpt_layer_specs

    gpt_layer_specs.LNImpl = FusedLayerNorm  # as it is if Apex can be imported
    return train_here(folder, "training.steps=1", "model.normalization=RMSNorm")


def test_rms_norm_with_apex_and_no_te(tmp_path):
    assert on_ranks(1, train_with_apexs_norm, tmp_path) == [{"torch"}]


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    """torch's own calls, as they answer then. `tmp_path` is /dev."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(stack, "_DEVICES", tmp_path)
    for vendor in ("CUDA", "HIP"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("device_file", "counted", "visible", "unusable"),
    [
        ("nvidia3", 0, None, True),
        ("kfd", 0, None, True),
        ("dxg", 1, "0", True),  # under WSL, where only NVML tells
        ("nvidiactl", 0, None, False),
        ("nvidia0", 0, "", False),
        ("nvidia0", 0, "-1", False),
    ],
)
def test_which_machines_have_an_unusable_gpu(
    old_driver, monkeypatch, tmp_path, device_file, counted, visible, unusable
):
    (tmp_path / device_file).touch()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert bool(stack.why_gpu_is_unusable()) == unusable


@pytest.mark.parametrize(
    ("command", "remedy"), [("train tiny", "CUDA_VISIBLE_DEVICES="), ("check", "--rehearse")]
)
def test_an_unusable_gpu_stops_the_command(
    old_driver, monkeypatch, tmp_path, capsys, command, remedy
):
    (tmp_path / "nvidia0").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # so that `main` sets no variable for good
    assert main(command.split()) != 0
    assert re.search(f"cannot use .* too old .* {remedy}", capsys.readouterr().err)
    assert [file.name for file in tmp_path.iterdir()] == ["nvidia0"]


@pytest.mark.smoke
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_the_reason_is_torchs_own(monkeypatch, tmp_path):
    """One environment has a CPU build, and the other a CUDA build with no driver."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(stack, "_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert re.search("not compiled with CUDA|driver", stack.why_gpu_is_unusable())
