"""scripts/gpu_check.sh, rehearsed on the CPU."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support.programs import executable
from tests.support.training import ROOT

SCRIPT = ROOT / "scripts" / "gpu_check.sh"


def gpu_check(folder, *arguments, python=sys.executable):
    environment = os.environ | {"PYTHON": str(python), "CUDA_VISIBLE_DEVICES": ""}
    command = [SCRIPT, "--out", "results", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def verdicts(folder):
    summary = (folder / "results" / "summary.txt").read_text()
    return dict(re.findall(r"^(\S+) +(passed|FAILED|TIMED OUT) in", summary, re.MULTILINE))


def fake_python(folder, body):
    return executable(folder / "python", body)


@pytest.mark.slow
def test_rehearsal_of_one_part(tmp_path):
    done = gpu_check(tmp_path, "--rehearse", "--time-limit", "300", "bench-torch")
    assert verdicts(tmp_path) == {"bench-torch": "passed"}, done.stdout


def test_a_part_leaves_json_and_one_archive_holds_everything(tmp_path):
    body = 'case "$*" in *pytest*) echo "= 1 failed, 7 passed in 3s ="; exit 1 ;; esac'
    gpu_check(
        tmp_path, "test-cuda", python=fake_python(tmp_path, f"{body}; echo True True An H100")
    )
    result = json.loads((tmp_path / "results" / "test-cuda.json").read_text())
    assert result.items() >= {"verdict": "FAILED", "tests": "1 failed, 7 passed"}.items()
    assert (result["part"], result["device"]) == ("test-cuda", "An H100")
    with tarfile.open(tmp_path / "results" / "all.tar.gz") as archive:
        assert sorted(archive.getnames()) == ["summary.txt", "test-cuda.json", "test-cuda.log"]


@pytest.mark.parametrize(
    ("counts", "verdict"), [("2 skipped", "ALL SKIPPED"), ("1 passed, 2 skipped", "passed")]
)
def test_a_part_that_ran_no_test_has_not_passed(tmp_path, counts, verdict):
    body = f'case "$*" in *pytest*) echo "== {counts} in 3s ==" ;; *) echo True True H100 ;; esac'
    gpu_check(tmp_path, "test-megatron-graphs", python=fake_python(tmp_path, body))
    result = json.loads((tmp_path / "results" / "test-megatron-graphs.json").read_text())
    assert result["verdict"] == verdict


@pytest.mark.exhaustive
def test_rehearsal(tmp_path):
    done = gpu_check(tmp_path, "--rehearse", "--time-limit", "300", "all")
    assert done.returncode == 0, done.stdout
    assert done.stdout.startswith("GPU: none (a rehearsal on the CPU)")
    assert list(verdicts(tmp_path).values()) == ["passed"] * 21
    assert re.search("test-te +skipped: .*(not installed|needs a GPU)", done.stdout)
    assert "auto-fp8" in (tmp_path / "results" / "bench-fp8.json").read_text()
    assert "triton_dispatch" in (tmp_path / "results" / "bench-launches.json").read_text()
    assert '"mode": "layer"' in (tmp_path / "results" / "bench-layer.json").read_text()
    assert '"layout": "per_expert"' in (tmp_path / "results" / "bench-per-expert.json").read_text()
    assert " 4 passed" in (tmp_path / "results" / "test-fp8.log").read_text()
    for backend, variants in (("cuda", 2), ("triton", 2), ("torch", 1)):
        report = json.loads((tmp_path / "results" / f"bench-{backend}.json").read_text())
        assert {r["contestant"] for r in report["results"]} >= {backend, "loop"}
        assert f" {variants} passed" in (tmp_path / "results" / f"test-{backend}.log").read_text()


def test_a_crash_or_a_hang_hides_no_other_part(tmp_path):
    body = 'case "$*" in *bench*triton*) sleep 60 ;; *pytest*triton) kill -SEGV $$ ;; esac; echo X'
    parts = ("test-triton", "bench-triton", "bench-torch")
    done = gpu_check(tmp_path, "--time-limit", "2", *parts, python=fake_python(tmp_path, body))
    assert done.returncode == 1
    assert verdicts(tmp_path) == dict(zip(parts, ("FAILED", "TIMED OUT", "passed"), strict=True))


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [("False False AMD Instinct", "no kernels"), ("True True H100", "no compute-sanitizer")],
)
def test_a_part_that_cannot_run_says_why(tmp_path, monkeypatch, gpu, reason):
    folders = [
        path for path in os.get_exec_path() if not shutil.which("compute-sanitizer", path=path)
    ]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    done = gpu_check(tmp_path, "sanitize-cuda", python=fake_python(tmp_path, f"echo {gpu}"))
    assert re.search(f"sanitize-cuda +skipped: .*{reason}", done.stdout)


def test_te_runs_its_own_tests_where_its_gate_passes(tmp_path):
    body = (
        'case "$*" in *reasons_against*) ;; *pytest*) echo "$@" ;; *) echo True True H100 ;; esac'
    )
    done = gpu_check(tmp_path, "test-te", python=fake_python(tmp_path, body))
    assert verdicts(tmp_path) == {"test-te": "passed"}
    assert "tests/backends/te/test_conformance.py tests/backends/te/test_layer.py" in done.stdout


def test_the_sanitizer_fails_its_part(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    fake_python(tmp_path, 'echo "$@"; exit 1').rename(tmp_path / "compute-sanitizer")
    done = gpu_check(tmp_path, "sanitize-cuda", python=fake_python(tmp_path, "echo True True H100"))
    assert verdicts(tmp_path) == {"sanitize-cuda": "FAILED"}
    assert re.search("--error-exitcode 1 .* pytest .* -k cuda and", done.stdout)


def calls_of(folder, monkeypatch, *arguments):
    """Each part's time limit and command, on a machine that has every optional package."""
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    executable(folder / "timeout", 'shift 2; echo "$@"')
    executable(folder / "compute-sanitizer", "true")
    python = fake_python(
        folder, 'case "$*" in *reasons_against*) ;; *) echo True True H100 ;; esac'
    )
    done = gpu_check(folder, *arguments, python=python)
    assert done.returncode == 0
    assert "skipped" not in done.stdout
    logs = {part: (folder / "results" / f"{part}.log").read_text() for part in verdicts(folder)}
    return {part: (int(log.split()[0]), log) for part, log in logs.items()}


def test_each_group_fits_its_budget_and_rivals_have_parts_of_their_own(tmp_path, monkeypatch):
    groups = [(), ("tests",), ("sanitizer",), ("benchmarks",), ("rivals",)]
    *_, rivals = calls = [calls_of(tmp_path, monkeypatch, *group) for group in groups]
    assert all(0 < sum(seconds for seconds, _ in group.values()) <= 540 for group in calls)
    everything = calls_of(tmp_path, monkeypatch, "all")
    assert [*everything] == [part for group in calls for part in group]

    for part, (_, command) in everything.items():
        assert part.startswith("bench") == ("--peer" in command)  # or all installed would race
        assert bool(re.search("liger|sonicmoe|deepgemm", command)) == (part in rivals)
        for file in re.findall(r"\btests/\S+", command):
            assert (ROOT / file).exists(), f"{part}: {file}"
    assert "--layout per_expert" in everything["bench-per-expert"][1]
    assert re.search("compute-sanitizer .*test_routing.py", everything["sanitize-moves"][1])


def test_without_a_gpu_nothing_passes(tmp_path):
    done = gpu_check(tmp_path)
    assert done.returncode == 2
    assert "no PyTorch that sees a GPU" in done.stderr


def test_unknown_part(tmp_path):
    done = gpu_check(tmp_path, "tritan")
    assert done.returncode == 2
    assert re.search("unknown part: tritan.*test-triton", done.stderr, re.DOTALL)
