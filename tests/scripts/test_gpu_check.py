"""The parts of scripts/gpu_check.sh, which include those of `moe-plugin check`."""

import argparse
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from moe_plugin.bench.shapes import shape_named
from moe_plugin.check import parts
from moe_plugin.cli import bench, compare
from scripts import gpu_check
from tests.check.test_runner import verdicts
from tests.support.programs import executable
from tests.support.training import ROOT

PARTS = {part.name: part for group in gpu_check.GROUPS.values() for part in group}


def rehearse(folder, *names):
    command = [ROOT / "scripts" / "gpu_check.sh", "--out", "results", "--rehearse", *names]
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(
        [*command, "--time-limit", "300"],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return folder / "results"


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """An H100, on a machine with no compute-sanitizer, where each part prints its command."""
    properties = SimpleNamespace(name="An H100", major=9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", None)
    executable(tmp_path / "timeout", 'shift; echo "$@"')
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return properties


@pytest.mark.slow
def test_rehearsal_of_one_part(tmp_path):
    assert verdicts(rehearse(tmp_path, "bench-torch")) == {"bench-torch": "passed"}


@pytest.mark.exhaustive
def test_rehearsal(tmp_path):
    out = rehearse(tmp_path, "all")
    summary = (out / "summary.txt").read_text()
    assert summary.startswith("GPU: none (a rehearsal on the CPU)")
    absent = {"test-te", *(part.name for part in parts.RIVALS)}
    assert verdicts(out) == dict.fromkeys(PARTS.keys() - absent, "passed")
    assert re.search("test-te +skipped: .*(not installed|needs a GPU)", summary)
    assert "auto-fp8" in (out / "bench-fp8.json").read_text()
    assert "triton_dispatch" in (out / "bench-launches.json").read_text()
    assert '"mode": "layer"' in (out / "bench-layer.json").read_text()
    assert '"layout": "per_expert"' in (out / "bench-per-expert.json").read_text()
    assert " 4 passed" in (out / "test-fp8.log").read_text()
    for backend, variants in (("cuda", 2), ("triton", 2), ("torch", 1)):
        report = json.loads((out / f"bench-{backend}.json").read_text())
        assert {r["contestant"] for r in report["results"]} >= {backend, "loop"}
        assert f" {variants} passed" in (out / f"test-{backend}.log").read_text()


def test_each_group_fits_its_budget_and_rivals_have_parts_of_their_own():
    for group in gpu_check.GROUPS.values():
        assert 0 < sum(part.seconds for part in group) <= 540
    for name, part in PARTS.items():
        options = " ".join(part.command[part.command.index("-m") :])
        if name.startswith("bench") and part not in parts.FINE_TUNING:
            assert "--peer" in options, name  # or all that are installed would race
        assert bool(re.search("liger|sonicmoe|deepgemm", options)) == (part in parts.RIVALS)
        for file in re.findall(r"\btests/\S+", options):
            assert (ROOT / file).exists(), f"{name}: {file}"


def test_our_commands_parse_and_write_their_figures():
    for name, part in PARTS.items():
        if name.startswith(("bench", "compare")):
            kind, *arguments = part.command[part.command.index("moe_plugin") + 1 :]
            parser = argparse.ArgumentParser()
            {"bench": bench, "compare": compare}[kind].add_arguments(parser)
            options = parser.parse_args(arguments)
            assert str(options.output) == "{json}", name
            assert all(map(shape_named, getattr(options, "shape", ())))


def test_the_manual_lists_every_part():
    page = (ROOT / "docs" / "development" / "gpu-check.md").read_text()
    assert not [name for name in (*gpu_check.GROUPS, *PARTS) if f"`{name}`" not in page]


def test_parts_run_once_each_in_the_order_given_and_core_by_default(gpu, tmp_path):
    assert gpu_check.main([]) == 0
    assert [*verdicts(tmp_path / "gpu-check")] == [part.name for part in gpu_check.CORE]
    assert (tmp_path / "gpu-check" / "train.log").read_text().startswith("150 ")

    assert gpu_check.main(["bench-layer", "--out", "here", "train", "quick", "--time-limit=7"]) == 0
    rest = [part.name for part in parts.QUICK if part.name != "bench-layer"]
    assert [*verdicts(tmp_path / "here")] == ["bench-layer", "train", *rest]
    log = (tmp_path / "here" / "bench-layer.log").read_text()
    assert re.fullmatch(f"7 .* bench .* --output {tmp_path}/here/bench-layer.json\n", log)


@pytest.mark.parametrize(
    ("major", "part", "reason"),
    [
        (10, "sanitize-cuda", "no kernels"),
        (9, "sanitize-cuda", "no compute-sanitizer"),
        (8, "bench-fp8", "no FP8 kernels"),
    ],
)
def test_a_part_that_cannot_run_says_why(gpu, capsys, major, part, reason):
    gpu.major = major
    gpu_check.main([part])
    assert re.search(f"{part} +skipped: .*{reason}", capsys.readouterr().out)


def test_the_sanitizer_fails_its_part(gpu, tmp_path, capsys):
    executable(tmp_path / "timeout", 'shift 2; exec "$@"')
    executable(tmp_path / "compute-sanitizer", 'echo "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"; exit 1')
    assert gpu_check.main(["sanitize-cuda"]) == 1
    assert verdicts(tmp_path / "gpu-check") == {"sanitize-cuda": "FAILED"}
    assert re.search("1 --error-exitcode 1 .* pytest .* -k cuda and", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no PyTorch that sees a GPU"),
        (["tritan"], "(?s)unknown part: tritan.*test-triton"),
        (["--time-limit=0"], "--time-limit=0 is not valid"),
        (["--rehearse", f"--out={__file__}/out"], "Cannot make --out"),
    ],
)
def test_a_check_that_cannot_start(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    assert gpu_check.main(arguments) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())
