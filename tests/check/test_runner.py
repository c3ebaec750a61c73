"""What the GPU check makes of a part that passes, fails, crashes or hangs."""

import json
import re
import tarfile

import pytest

from moe_plugin.check.runner import Check, Part


def shell(name, script, **fields):
    return Part(
        name, 300, ["sh", "-c", script], ["sh", "-c", f"echo rehearsed; {script}"], **fields
    )


def verdicts(folder):
    summary = (folder / "summary.txt").read_text()
    return dict(re.findall(r"(?m)^(\S+) +(passed|FAILED|TIMED OUT|ALL SKIPPED) in", summary))


def test_a_part_leaves_json_and_one_archive_holds_everything(tmp_path):
    failing = shell("tests", "echo '= 1 failed, 7 passed in 3s ='; exit 1")
    assert not Check(tmp_path, "An H100").run([failing, shell("bench", "echo [1] >{json}")])
    result = json.loads((tmp_path / "tests.json").read_text())
    assert result.items() >= {"verdict": "FAILED", "tests": "1 failed, 7 passed"}.items()
    assert (result["part"], result["device"]) == ("tests", "An H100")
    with tarfile.open(tmp_path / "all.tar.gz") as archive:
        packed = {name: archive.extractfile(name).read() for name in archive.getnames()}
    assert {*packed} == {"summary.txt", "tests.json", "tests.log", "bench.json", "bench.log"}
    assert packed["bench.json"] == b"[1]\n"
    assert packed["summary.txt"] == (tmp_path / "summary.txt").read_bytes()


@pytest.mark.parametrize(
    ("counts", "verdict"), [("2 skipped", "ALL SKIPPED"), ("1 passed, 2 skipped", "passed")]
)
def test_a_part_that_ran_no_test_has_not_passed(tmp_path, counts, verdict):
    Check(tmp_path, "H100").run([shell("tests", f"echo '== {counts} in 3s =='")])
    assert verdicts(tmp_path) == {"tests": verdict}


def test_a_crash_or_a_hang_hides_no_other_part(tmp_path):
    hang = Part("hang", 1, ["sleep", "300"], [])
    assert not Check(tmp_path, "H100").run([shell("crash", "kill -9 $$"), hang, shell("last", ":")])
    assert verdicts(tmp_path) == {"crash": "FAILED", "hang": "TIMED OUT", "last": "passed"}
    assert (tmp_path / "summary.txt").read_text().endswith("again with --time-limit 600.\n")


def test_a_part_that_cannot_run_says_why_and_leaves_no_earlier_result(tmp_path):
    part = shell("fp8", ":", gpu_needs=[lambda: None, lambda: "no kernels"])
    assert Check(tmp_path, None).run([part])
    assert (tmp_path / "fp8.log").read_text() == "rehearsed\n"
    assert Check(tmp_path, "A100").run([part])
    assert re.fullmatch(
        "GPU: A100\nfp8 +skipped: no kernels\n", (tmp_path / "summary.txt").read_text()
    )
    assert not [*tmp_path.glob("fp8.*")]


@pytest.mark.parametrize(("gpu", "seen"), [("H100", "3||own"), (None, "|1|own")])
def test_only_a_rehearsal_hides_the_gpu_and_interprets_triton(tmp_path, monkeypatch, gpu, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    script = 'echo "$CUDA_VISIBLE_DEVICES|$TRITON_INTERPRET|$OWN"'
    Check(tmp_path, gpu).run([shell("part", script, environment={"OWN": "own"})])
    assert (tmp_path / "part.log").read_text().splitlines()[-1] == seen
