"""What the benchmark does in worker processes: surviving crashes, and stubbing the drivers."""

import contextlib
import json
import os
import time
from unittest import mock

import pytest

from moe_plugin.bench.worker import Rank, Worker, WorkerError, attempt, job
from moe_plugin.cli import main


def three_turns(fault):
    faults = {"crash": lambda: os._exit(7), "hang": lambda: time.sleep(600)}
    return [attempt("first", int), attempt("second", faults[fault]), attempt("third", int)]


@pytest.mark.parametrize(
    ("fault", "patience", "reason"),
    [
        ("crash", None, "the process ended with status 7"),
        pytest.param("hang", 3, "no answer in 3 s", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_a_turn_that_brings_the_worker_down_is_left_out(fault, patience, reason, capfd):
    with contextlib.closing(Worker(patience)) as worker:
        assert worker.call(three_turns, fault) == [None, f"left out after a crash: {reason}", None]
        with pytest.raises(WorkerError, match="KeyError: 'no turn'"):
            worker.call(fail_outside_any_turn, "no turn")
    assert "Traceback" in capfd.readouterr().err


def fail_outside_any_turn(name):
    raise KeyError(name)


@pytest.mark.parametrize(("function", "leaves"), [(str, True), (fail_outside_any_turn, False)])
def test_a_rank_that_fails_does_not_wait_for_the_others_as_it_exits(function, leaves):
    job.callback(leave_the_group := mock.Mock())
    with mock.patch("moe_plugin.bench.worker._prepare_process"), contextlib.suppress(KeyError):
        Rank().call(function, "alone")
    job.close()
    assert leave_the_group.called == leaves


@pytest.mark.slow
def test_launches_do_not_depend_on_the_experts_and_counts_compile_nothing(tmp_path):
    path = tmp_path / "host.json"
    shapes = ["--shape", "8x8x2x8", "8x8x24x8"]
    assert main(["bench", "--mode", "host", *shapes, "--repeats", "1", "--output", str(path)]) == 0
    ours = [r for r in json.loads(path.read_text())["results"] if r["contestant"] != "loop"]
    assert "triton" in {result["contestant"] for result in ours}
    assert len({(result["contestant"], result["launches"]) for result in ours}) == len(ours) / 2
    for result in ours:
        assert 6 <= result["launches"] <= 10
        assert result["compilations"] == 0
        assert result["host_ms"] > 0
        assert result["cold_host_ms"] > 0


@pytest.mark.exhaustive
def test_the_host_is_timed_in_both_layouts_under_megatrons_ddp(tmp_path):
    path, options = tmp_path / "host.json", "--shape 8x8x16x8 --backend cuda --peer ddp --repeats 1"
    assert main(["bench", "--mode", "host", *options.split(), "--output", str(path)]) == 0
    timed = [r["contestant"] for r in json.loads(path.read_text())["results"] if r["host_ms"]]
    assert timed == ["cuda", "ddp_stacked", "ddp_per_expert"]


def test_host_mode_says_what_to_do_without_a_c_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["bench", "--mode", "host"]) == 2
    assert "there is no no-such-compiler; install gcc" in capsys.readouterr().err


def test_host_mode_names_the_remedy_in_an_installed_package(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("moe_plugin.cli.bench._CLONE", tmp_path)
    assert main(["bench", "--mode", "host"]) == 2
    assert "bench --mode host` in a clone" in capsys.readouterr().err
