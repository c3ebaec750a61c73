"""`moe-plugin plot`."""

import json
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

from moe_plugin.cli import main
from moe_plugin.training.metrics.chart import draw
from moe_plugin.training.metrics.curves import MAX_POINTS, read_curves
from tests.support.training import train


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, steps, tail=""):
    path = Path(name, "metrics.jsonl")
    path.parent.mkdir()
    lines = (json.dumps({"step": step, **metrics}) for step, metrics in enumerate(steps, start=1))
    path.write_text("".join(f"{line}\n" for line in lines) + tail)
    return path


def test_what_is_drawn():
    load = {"expert_load": [0.5, 0.25, 0.25, 0], "max_expert_load": 2}
    steps = [{"loss": 5, **load}, {"loss": 4, "validation_loss": 4.5, **load}]
    whole = read_curves(write_run("whole", steps))
    sparse = read_curves(write_run("sparse", [{"loss": 6}, {"loss": None}, {"loss": 3}]))
    losses, busiest, experts, _scale = draw({"sparse": sparse, "whole": whole}).axes

    points = [line.get_xydata().tolist() for line in losses.lines]
    assert points == [[[1, 6], [3, 3]], [[1, 5], [2, 4]], [[2, 4.5]]]
    legend = losses.get_legend()
    assert [text.get_text() for text in legend.texts] == ["sparse", "whole", "validation"]
    assert busiest.lines[0].get_xydata().tolist() == [[1, 2], [2, 2]]
    of_whole = (legend.legend_handles[1], *losses.lines[1:], *busiest.lines)
    assert {line.get_color() for line in of_whole} == {"C1"}
    # Against an even share. The idle expert is at the end of the scale, and not left blank.
    assert experts.collections[0].get_array().tolist() == [[2, 2], [1, 1], [1, 1], [0.25, 0.25]]


def test_a_long_run_keeps_its_spikes_and_its_validation():
    steps = [{"loss": 2.0} for _ in range(10 * MAX_POINTS)]
    steps[4321] = {"loss": 12.0, "validation_loss": 3.0}
    curves = read_curves(write_run("long", steps))
    loss = curves["loss"]
    assert len(loss.steps) == MAX_POINTS
    assert [values[432] for values in loss] == [4325.5, 3, 2, 12]
    assert (curves["validation_loss"].steps, curves["validation_loss"].mean) == ([4322], [3])


@pytest.mark.parametrize(("tail", "steps"), [('{"step": 2, "lo', 1), ('{"step": 2, "loss": 1}', 2)])
def test_a_last_line_counts_once_it_is_whole(tail, steps):
    assert len(read_curves(write_run("live", [{"loss": 2}], tail))["loss"].steps) == steps


def test_a_real_run(tmp_path, capsys):
    metrics = train(1, tmp_path / "run", "training.steps=3", "data.validation=0.1")
    curves = read_curves(tmp_path / "run" / "metrics.jsonl")
    for key in ("loss", "validation_loss", "expert_load", "max_expert_load"):
        assert curves[key].mean.tolist() == [line[key] for line in metrics if key in line]
    assert main(["plot", "run"]) == 0
    assert capsys.readouterr().out == "Wrote plot.png\n"
    assert np.ptp(matplotlib.image.imread("plot.png")) == 1


def test_one_step_as_svg():
    write_run("run", [{"loss": 2, "expert_load": [1], "max_expert_load": 1}])
    assert main(["plot", "run/metrics.jsonl", "--output", "charts/one.svg"]) == 0
    assert "<svg" in Path("charts/one.svg").read_text()


@pytest.mark.parametrize(
    ("tail", "arguments", "message"),
    [
        ("", ["gone"], "gone cannot be read"),
        ("", ["."], "metrics.jsonl cannot be read"),
        ("", ["empty"], "has no steps yet"),
        ("", ["run", "--output", "run/metrics.jsonl"], "is no picture"),
        ("", ["run", "--output", "run/metrics.jsonl/a.png"], "cannot be written"),
        ('{"step": 2, "lo\n', ["run"], "run/metrics.jsonl, line 2"),
        ("[2]\n", ["run"], "line 2"),
        ('{"step": 2, "loss": [1, 2]}\n', ["run"], "line 2"),
        ('{"step": 2, "expert_load": [1]}\n', ["run"], "line 2"),
    ],
)
def test_bad_input(tail, arguments, message, capsys):
    write_run("run", [{"loss": 2, "expert_load": [0.5, 0.5]}], tail)
    write_run("empty", [])
    assert main(["plot", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("plot.png").exists()
