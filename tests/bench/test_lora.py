"""`moe-plugin bench --mode lora`. Only the test on an H100 judges a time."""

import json
from unittest import mock

import pytest
import torch

import moe_plugin.transformers
from moe_plugin.backends.low_rank import LowRank
from moe_plugin.bench import report
from moe_plugin.bench.modes import lora
from moe_plugin.bench.results import Task
from moe_plugin.bench.shapes import SHAPES, Shape, shape_named
from moe_plugin.cli import main
from moe_plugin.errors import SettingError
from tests.test_peft import path_taken


@pytest.fixture(autouse=True)
def restore_the_jobs_options(monkeypatch):
    """The mode is meant for a worker process, whose options it sets."""
    monkeypatch.setattr(moe_plugin.transformers, "_options", moe_plugin.transformers._options)
    monkeypatch.setattr(moe_plugin.transformers.coverage, "is_expected", False)


def race(shape, dtype=torch.float32, repeats=1, backends=("torch",), **options):
    return lora.race(Task("shape", shape, dtype, repeats, [*backends], **options))


@pytest.mark.parametrize("shape", [SHAPES["tiny"], Shape(64, 32, 8, 64)], ids=["gpt-oss", "Qwen3"])
def test_ours_is_checked_and_timed_beside_the_peer_and_frozen_experts(shape):
    with path_taken() as path:
        ours, peer, frozen = results = race(shape, lora_rank=3, top_k=2)
    assert path.ranks == {(3, 3), (0, 0)}
    assert [(r.contestant, r.failure) for r in results] == [
        (name, None) for name in ("torch", "grouped_mm", "frozen")
    ]
    assert 0 < ours.relative_error < 1e-5
    assert frozen.peak_bytes < ours.peak_bytes < peer.peak_bytes
    assert ours.speedup == {r.contestant: r.step_ms / ours.step_ms for r in (peer, frozen)}


def test_a_wrong_gradient_of_an_adapter_is_reported_in_place_of_a_time():
    gradients = LowRank.gradients

    def doubled(*arguments, **options):
        return (right := gradients(*arguments, **options))._replace(b=2 * right.b)

    with mock.patch.object(LowRank, "gradients", doubled):
        [ours] = race(SHAPES["tiny"], peers=[])
    assert (ours.failure, ours.step_ms) == ("wrong by 1, where 0.0001 is allowed", None)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (Shape(64, 32, 8, 63), {}, "63 rows .* pass another --top-k"),
        (Shape(64, 32, 2, 64), {"top_k": 4}, "2 experts.* pass another --top-k"),
        (Shape(64, 32, 8, 64, "gelu"), {}, "not gelu .* --shape"),
    ],
)
def test_a_shape_that_cannot_run_is_refused(shape, options, message):
    with pytest.raises(SettingError, match=message):
        race(shape, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rank 4", "--rank applies only to --mode lora"),
        ("--top-k 4", "--top-k applies only to --mode lora"),
        ("--mode lora --rank 0", "--rank"),
        ("--mode lora --fp8 blockwise", "leave FP8 out"),
        ("--mode lora --backend torch triton", "one --backend"),
        ("--mode lora --layout per_expert", "pass no --layout"),
    ],
)
def test_options_that_do_not_apply_are_refused(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_command_meets_the_target_for_memory_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = "--mode lora --shape 1024x512x32x2048 --top-k 4 --dtype float32 --repeats 1 --peer"
    assert main(["bench", *arguments.split(), "--output", str(tmp_path / "lora.json")]) == 0
    document = json.loads((tmp_path / "lora.json").read_text())
    assert (document["lora_rank"], document["top_k"]) == (16, 4)
    assert document["results"][0]["peak_bytes"] < 64 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "least_speedup"), [(4096, 2.5), (32768, 1.8)])
def test_the_targets_on_an_h100(tokens, least_speedup):
    if not any(name in torch.cuda.get_device_name() for name in ("H100", "H200")):
        pytest.skip("the targets are set for an H100")
    shape = shape_named(f"2048x768x128x{8 * tokens}")  # Qwen3-30B's
    ours, _, frozen = results = race(shape, torch.bfloat16, repeats=10, backends=["auto"])
    print(report.shape_report(f"{tokens} tokens", results))
    assert [each.failure for each in results] == [None] * 3
    assert ours.contestant == "cuda"
    assert ours.speedup["grouped_mm"] >= least_speedup
    assert ours.step_ms <= 1.35 * frozen.step_ms
