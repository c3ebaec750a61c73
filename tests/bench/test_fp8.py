"""FP8 in the benchmark. No test here judges a time."""

import dataclasses
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from moe_plugin.bench import report
from moe_plugin.bench.contestants import deepgemm, optional
from moe_plugin.bench.modes import experts
from moe_plugin.bench.results import Result, Task
from moe_plugin.bench.shapes import Shape
from moe_plugin.bench.workload import Workload
from moe_plugin.cli import main
from tests.support.quantisations import quantisations
from tests.support.ranks import on_ranks


def test_fp8_is_checked_and_timed_beside_the_same_backend_without_it():
    task = Task("s", Shape(256, 16, 2, 1024), torch.bfloat16, 1, ["torch"], [], fp8="blockwise")
    plain, quantised = (result for result in experts.race(task) if result.counts == "balanced")
    assert (plain.contestant, quantised.contestant) == ("torch", "torch-fp8")
    assert plain.relative_error < 0.01 < quantised.relative_error < 0.1
    assert quantised.kernel_ms.keys() == {*plain.kernel_ms, "quantise"}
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


@pytest.mark.parametrize("arguments", ["--mode host", "--tune 5 --output t.json"])
def test_what_cannot_measure_fp8_refuses_it(arguments, capsys):
    assert main(["bench", "--fp8", "blockwise", *arguments.split()]) != 0
    assert "fp8=blockwise cannot be measured so" in capsys.readouterr().err


def stand_in_for_deepgemm():
    """Its two functions, with the layouts that its own tests pass on Hopper."""

    def values(data, scales, lines=1):
        assert (data.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        return data.float() * scales.repeat_interleave(128, -1).repeat_interleave(lines, -2)

    def by_rows(a, b, out, owners):
        assert all(each.is_contiguous() for each in (a[0], *b, a[1].T))
        rows, weights = values(*a), values(*b, lines=128)
        for expert, weight in enumerate(weights):
            out[owners == expert] = (rows[owners == expert] @ weight.T).to(out.dtype)

    def by_columns(a, b, out, sizes, counts, before):
        assert counts.tolist() == sizes
        sides = []
        for data, scales in (a, b):  # each expert's [width, rows] end to end; [width, all blocks]
            matrices = data.view(len(sizes), len(scales), -1)
            sides.append(map(values, matrices, scales.chunk(len(sizes), dim=1)))
        out.copy_(before + torch.stack([x @ y.T for x, y in zip(*sides, strict=True)]))

    return SimpleNamespace(
        m_grouped_fp8_gemm_nt_contiguous=by_rows, k_grouped_fp8_gemm_nt_contiguous=by_columns
    )


def test_deepgemm_is_checked_and_raced_gemm_by_gemm(monkeypatch):
    task = Task("s", Shape(256, 128, 2, 512), torch.bfloat16, 1, ["torch"], ["deepgemm"])
    task = dataclasses.replace(task, fp8="blockwise")
    monkeypatch.delitem(optional._GPU_PACKAGES, "deepgemm")
    monkeypatch.setitem(sys.modules, "deep_gemm", library := stand_in_for_deepgemm())
    printed = report.shape_report("s", experts.race(task))
    assert re.search("torch-fp8's GEMMs against deepgemm's: .*x fc1_forward.*x fc1_wgrad", printed)
    library.k_grouped_fp8_gemm_nt_contiguous = lambda *_: None
    with pytest.raises(ArithmeticError, match="wrong by 1"):
        deepgemm.step_of(Workload(task.shape, task.dtype, torch.device("cpu"), task.fp8))


def race_layers():
    from moe_plugin.bench.modes import layer

    task = Task("s", Shape(128, 16, 8, 64), torch.bfloat16, 1, ["torch"], [], fp8="blockwise")
    with quantisations() as count:
        return layer.race(task), count()


@pytest.mark.slow
def test_a_whole_layer_in_fp8_with_its_weights_cached():
    [((plain, quantised), count)] = on_ranks(1, race_layers)
    assert (quantised.contestant, quantised.failure, count) == ("torch-fp8", None, 4)
    assert plain.relative_error < 0.02 < quantised.relative_error
