import json
import logging

import pytest
import torch

from moe_plugin import GroupedMLP
from moe_plugin.backends import _LOADERS, UnavailableError
from moe_plugin.cli import main
from tests.support.cases import DEVICE
from tests.support.families import tiny_config


@pytest.fixture
def doctor(capsys, caplog):
    for name in ("moe_plugin", "moe_plugin.backends"):
        caplog.set_level(logging.NOTSET, name)  # to be restored afterwards

    def doctor(*arguments, status=0):
        assert main(["doctor", *arguments]) == status
        return capsys.readouterr()

    return doctor


def test_json_names_the_backend_that_auto_takes(doctor):
    report = json.loads(doctor("--json").out)
    layer = GroupedMLP(8, 2048, 768, dtype=torch.bfloat16, device="meta").to_empty(device=DEVICE)
    assert report["selected"] == layer.backend_name
    assert list(report["backends"]) == ["te", "cuda", "triton", "torch"]
    assert all(verdict["reason"] for verdict in report["backends"].values())
    assert report["backends"]["triton"]["available"] is True  # interpreted, if named
    assert report["versions"]["torch"] == torch.__version__
    assert report["self_check"] is False


def test_text_tells_a_backend_that_crashes_from_one_that_auto_passes_by(doctor, monkeypatch):
    def only_if_named(problem, named):
        if not named:
            raise UnavailableError("is slow here")
        return _LOADERS["torch"](problem, named)

    monkeypatch.setitem(_LOADERS, "cuda", lambda *_: 1 / 0)
    monkeypatch.setitem(_LOADERS, "triton", only_if_named)
    text = " ".join(doctor().out.split())
    assert "cuda no ZeroDivisionError: division by zero" in text
    assert "triton yes `auto` skips it: is slow here" in text
    assert "self-check off (MOE_PLUGIN_SELF_CHECK=0)" in text


def test_bad_input(doctor, monkeypatch):
    assert "Cannot read absent.yaml" in doctor("absent.yaml", status=2).err
    monkeypatch.setenv("MOE_PLUGIN_SELF_CHECK", "no")
    error = doctor(status=2).err
    assert "MOE_PLUGIN_SELF_CHECK='no' is not supported; use one of '0', '1'" in error


def test_a_transformers_folder_is_judged_as_one_ranks_share(doctor, tmp_path):
    tiny_config("gpt_oss").save_pretrained(tmp_path)
    layer = json.loads(doctor(str(tmp_path), "--ep", "2", "--json").out)["layer"]
    wanted = {"num_experts": 2, "hidden_size": 32, "ffn_hidden_size": 64, "bias": True}
    assert layer.items() >= (wanted | {"activation": "quick_geglu", "clamp": 7.0}).items()


@pytest.mark.parametrize("command", ["doctor", "bench", "compare"])
@pytest.mark.usefixtures("doctor")  # which restores the loggers
def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(command, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for module in ("training.stack", "cli.doctor"):
        monkeypatch.setattr(f"moe_plugin.{module}.why_gpu_is_unusable", lambda: "an old driver")
    is_doctor = command == "doctor"
    assert main([command, *["absent.yaml"] * (not is_doctor)]) == (0 if is_doctor else 1)
    assert "an old driver" in "".join(capsys.readouterr())
