"""The tile table, and the sweep that writes it."""

import json
import logging
import math
from dataclasses import replace
from itertools import chain, cycle, repeat
from types import SimpleNamespace

import pytest
import torch

from moe_plugin.backends import select_backend
from moe_plugin.backends.gpu.tile_table import Key, read_table, write_table
from moe_plugin.backends.triton import launch, tiles
from moe_plugin.bench import timing
from moe_plugin.bench.results import Task
from moe_plugin.bench.shapes import SHAPES, Shape
from moe_plugin.bench.tune import run_tuning, sweep
from moe_plugin.errors import SettingError
from moe_plugin.installed import current_device

PROBLEM = SHAPES["mixtral"].problem(torch.bfloat16, torch.device("cpu"))
KEY = Key(
    backend="triton",
    arch="sm_90",
    num_experts=8,
    hidden_size=4096,
    ffn_hidden_size=14336,
    activation="swiglu",
    dtype="bfloat16",
)
BUILT_IN = tiles.ARCHITECTURES["sm_90"].half
IN_THIS_PROCESS = SimpleNamespace(call=lambda function, *arguments: function(*arguments))


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_TILES", str(tmp_path / "tiles.json"))
    return tmp_path / "tiles.json"


def document(changes=None, copies=1, **key):
    entry = dict(KEY) | key | {"tiles": changes or {"wgrad": {"band": 4}}}
    return json.dumps({"entries": [entry] * copies})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_entry_replaces_what_it_names(table, encoding):
    table.write_text(document({"wgrad": {"band": 4.0}}), encoding=encoding)
    expected = BUILT_IN._replace(wgrad=replace(BUILT_IN.wgrad, band=4))
    assert repr(tiles.tiles_for("sm_90", PROBLEM)) == repr(expected)


@pytest.mark.parametrize(
    "other", [{"backend": "cuda"}, {"arch": "sm_100"}, {"num_experts": 9}, {"dtype": "float16"}]
)
def test_other_problems_keep_the_built_in_tiles(table, other, caplog):
    table.write_text(document(**other))
    with caplog.at_level(logging.INFO, "moe_plugin"):
        assert tiles.tiles_for("sm_90", PROBLEM) == BUILT_IN
    assert "has no tiles for" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        (document()[:-1], "delimiter: line 1"),
        ('{"results": []}', "entries: Field required"),
        ('{"entries": [{"backend": "triton"}]}', "entries.0.arch: Field required"),
        (document(copies=2), "two entries for .* num_experts=8"),
        (document(dtype="bf16"), "dtype='bf16': Input should be 'bfloat16'"),
        (document(activation="silu"), "activation='silu': Input should be .*'swiglu'"),
        (document(rows=64), "rows=64: Extra inputs"),
        (document(arch="H100"), "arch='H100': String should match pattern .*sm_"),
        (document(arch="sm_90a"), "arch='sm_90a': String should match pattern .*sm_"),
        (document(num_experts=8.5), "num_experts=8.5: Input should be a valid integer"),
        (document({"wgard": {}}), "wgard={}"),
        (document({"wgrad": {"bands": 4}}), "wgrad.bands=4"),
        (document({"wgrad": {"flatten": 2}}), "wgrad.flatten=2: Input should be a valid boolean"),
        (document({"wgrad": {"n": 96}}), "wgrad.n=96 is not one of"),
        (document({"wgrad": {"programs_per_sm": 0}}), "programs_per_sm=0 is not 1 to 4"),
        (document({"wgrad": {"stages": 8}}), "wgrad needs 393216 bytes of shared memory"),
        (document({"linear": {"m": 64}}), "m must be the same"),
    ],
    ids=lambda value: "" if value is None or value.startswith("{") else value[:20],
)
def test_a_bad_table_is_refused(table, text, message):
    if text is not None:
        table.write_text(text)
    with pytest.raises(SettingError, match=f"tiles.json.*{message}.*unset MOE_PLUGIN_TILES"):
        tiles.tiles_for("sm_90", PROBLEM)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_built_in_tiles_have_no_fault_and_each_kernel_has_candidates(dtype):
    problem = PROBLEM._replace(dtype=dtype)
    for arch in tiles.ARCHITECTURES:
        own = tiles.tiles_for(arch, problem)
        assert tiles.fault(arch, problem, own) is None
        fit = [c for c in tiles.candidates(arch, problem, own) if not tiles.fault(arch, problem, c)]
        assert all(len(set(column)) > 3 for column in zip(*fit, strict=True))


def test_the_sweep_takes_the_fastest_tile_that_is_right(table, monkeypatch, capsys):
    """Times are made up from the band. Band 1 writes nothing, and band 5 starts with luck."""
    milliseconds = {band: repeat(ms) for band, ms in {16: 10, 1: 1, 2: 5, 3: 7, 4: 20}.items()}
    milliseconds[5] = chain([2, 2], cycle([4, 4, 6]))
    last_band, real_launch = [], launch.TritonKernels._launch_gemm

    def launch_gemm(self, gemm, *args):
        last_band[:] = [gemm.tile.band]
        if gemm.tile.band != 1:
            real_launch(self, gemm, *args)

    def sample(self, device):
        if not self.totals:
            self.step(timing.unmarked)
            self.band = last_band[0]
        self.totals.append(next(milliseconds[self.band]))

    def candidates(arch, problem, best):
        for band in (3, 1, 2, 4, 5, 0):
            yield best._replace(fc1_forward=replace(best.fc1_forward, band=band))

    monkeypatch.setattr(launch.TritonKernels, "_launch_gemm", launch_gemm)
    monkeypatch.setattr(timing.Timed, "sample", sample)
    monkeypatch.setattr(tiles, "candidates", candidates)
    write_table(table, {KEY: {"wgrad": {"band": 4}}})
    task = Task("small", Shape(16, 16, 2, 8), torch.bfloat16, 1, ["triton"])
    twin = replace(task, name="twin", shape=replace(task.shape, rows=80))
    assert run_tuning(IN_THIS_PROCESS, [task, twin], 3600, table)

    printed = capsys.readouterr().out
    assert "rejected  triton fc1_forward band=1: wrong by nan" in printed
    assert "tried     triton fc1_forward band=5: 1 ms, -60.0%" in printed
    assert "band=0" not in printed
    assert "twin takes the tiles of small" in printed
    assert read_table(table)[KEY] == {"wgrad": {"band": 4}}
    kernels = select_backend("triton", task.shape.problem(task.dtype, current_device())).kernels
    assert [tile.band for tile in kernels.tiles] == [2, 16, 16, 16]


def test_a_sweep_whose_time_is_up_tries_nothing():
    task = Task("small", Shape(16, 16, 2, 8), torch.bfloat16, 1)
    key = sweep.key_for("triton", task.shape.problem(task.dtype, current_device()))
    assert sweep.sweep(key, task, deadline=-math.inf)[1] == []


def test_tuning_needs_tiles_and_overwrites_no_other_file(tmp_path):
    path, task = tmp_path / "out.json", Task("tiny", SHAPES["tiny"], torch.bfloat16, 1, ["torch"])
    with pytest.raises(SettingError, match="no backend that has tiles"):
        run_tuning(IN_THIS_PROCESS, [task], 1, path)
    path.write_text('{"results": []}')
    with pytest.raises(SettingError, match="entries: Field required"):
        run_tuning(IN_THIS_PROCESS, [task], 1, path)
    assert path.read_text() == '{"results": []}'
