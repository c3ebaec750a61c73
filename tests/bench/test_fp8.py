"""FP8 in the benchmark. No test here judges a time."""

import pytest
import torch

from moe_plugin.bench import report
from moe_plugin.bench.modes import experts
from moe_plugin.bench.results import Result, Task
from moe_plugin.bench.shapes import Shape
from moe_plugin.cli import main


def test_fp8_is_checked_and_timed_beside_the_same_backend_without_it():
    task = Task("s", Shape(256, 16, 2, 1024), torch.bfloat16, 1, ["torch"], [], fp8="blockwise")
    plain, quantised = (result for result in experts.race(task) if result.counts == "balanced")
    assert (plain.contestant, quantised.contestant) == ("torch", "torch-fp8")
    assert plain.relative_error < 0.01 < quantised.relative_error < 0.1
    assert quantised.kernel_ms.keys() == plain.kernel_ms.keys()
    assert plain.saved_bytes - 1024 * 256 < quantised.saved_bytes < 0.7 * plain.saved_bytes


@pytest.mark.parametrize(
    ("fp8_ms", "verdict"),
    [([0.9, 1.2, 0.9, 0.7], "from 1024 rows an expert"), ([0.9, 1, 1, 1.1], "at no size tried")],
)
def test_break_even_is_where_fp8_stays_ahead_of_our_fastest_other_backend(fp8_ms, verdict):
    shapes = {str(rows): Shape(64, 32, 4, 4 * rows) for rows in (256, 512, 1024, 2048)}
    results = [
        Result(shape, "balanced", name, step_ms=time)
        for shape, ms in zip(shapes, fp8_ms, strict=True)
        for name, time in (("cuda", 1.0), ("triton", 2.0), ("triton-fp8", ms), ("loop", 0.1))
    ]
    printed = report.fp8_report(shapes, results)
    assert f"At 64x32x4, FP8 breaks even {verdict}." in printed
    assert "1.11x" in printed


@pytest.mark.parametrize("arguments", ["--mode layer", "--mode host", "--tune 5 --output t.json"])
def test_what_cannot_measure_fp8_refuses_it(arguments, capsys):
    assert main(["bench", "--fp8", "blockwise", *arguments.split()]) != 0
    assert "fp8=blockwise cannot be measured so" in capsys.readouterr().err
