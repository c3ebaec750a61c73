"""The emulator must catch each of these mistakes, made in a copy of the kernels."""

import shutil
from collections.abc import Callable
from typing import NamedTuple

import pytest

from moe_plugin.backends.cuda.kernel import SOURCES
from tests.emulator.device import Schedule
from tests.emulator.scenarios import (
    deep_tiles,
    gathered_low_rank_tiles,
    gathered_tiles,
    low_rank_tiles,
    many_short_tiles,
    running_loop,
    tied_weights_with_factors,
)
from tests.support import exhaustive


class Fault(NamedTuple):
    """test_loops.py runs the same loop, scenario and schedule without the edits."""

    file: str
    edits: dict[str, str]
    message: str
    loop: str = "cooperative256x2"
    scenario: Callable[[], None] = deep_tiles
    schedule: Schedule = Schedule.FORWARD


def drop(statement):
    return {statement: ";"}


EVERYDAY = {
    "no wait for an empty stage": Fault(
        "hopper.cuh",
        drop("ptx::wait(barrier(EMPTY, at.stage), at.parity ^ 1);"),
        "phase has had all its arrivals",
    ),
    "a stage released a step early": Fault(
        "hopper.cuh",
        {"wgmma_wait<1>": "wgmma_wait<2>"},
        "TMA load .* races with the wgmma .* still in flight",
    ),
    "too many bytes expected": Fault(
        "hopper.cuh",
        {"(full, Tiling::STAGE_BYTES": "(full, Tiling::STAGE_BYTES + 16"},
        "deadlock:\n  block 0, threads 0 to 255 wait at mbarrier",
    ),
    "too few bytes expected": Fault(
        "hopper.cuh",
        {"(full, Tiling::STAGE_BYTES": "(full, Tiling::STAGE_BYTES - BOX_BYTES"},
        "wgmma .* races with the TMA load",
    ),
    "a descriptor's strides swapped": Fault(
        "hopper.cuh",
        {"8 * ROW_BYTES / 16": "BOX_BYTES / 16", "(BOX_BYTES / 16 << 16)": "(ROW_BYTES / 2 << 16)"},
        "wgmma (reads|at) shared offset",
    ),
    "no fence between a store and the copy engine": Fault(
        "staging.cuh",
        {"ptx::fence_async_proxy();": ";"},
        "TMA store .* races with the stmatrix .* no proxy fence",
    ),
    "an exit before the neighbour is done": Fault(
        "hopper.cuh",
        drop("if constexpr (CLUSTER > 1) ptx::sync_cluster();"),
        "block \\d, which has exited",
    ),
    "one cp.async group too many left pending": Fault(
        "ampere.cuh",
        {"copy_wait<STAGES - 2>": "copy_wait<STAGES - 1>"},
        "ldmatrix .* races with the cp.async .* still in flight",
        loop="ampere128",
    ),
    "no fence between the gather and the products": Fault(
        "hopper.cuh",
        drop("if constexpr (GATHERERS > 0) ptx::fence_async_proxy();"),
        "wgmma .* races with the cp.async .* no proxy fence",
        scenario=gathered_tiles,
    ),
    "no block barrier in the main loop": Fault(
        "ampere.cuh",
        {"ptx::sync_block();  // this step": "//"},
        "ldmatrix (reads|at) shared offset",
        loop="ampere128",
    ),
    "one row too many": Fault(
        "operands.cuh",
        {"row < rows": "row <= rows"},
        "cp.async at .* is outside every tensor",
        loop="ampere128",
    ),
}

FURTHER = {
    "no wait for a full stage": Fault(
        "hopper.cuh",
        drop("ptx::wait(barrier(FULL, at.stage), at.parity);"),
        "wgmma (reads|at) shared offset",
    ),
    "no wait for the last wgmma": Fault(
        "hopper.cuh", drop("ptx::wgmma_wait<0>();"), "TMA load .* races with the wgmma"
    ),
    "no wgmma.fence": Fault("hopper.cuh", drop("ptx::wgmma_fence();"), "no wgmma.fence"),
    "no wait for the other warpgroup's turn": Fault(
        "hopper.cuh",
        {"PINGPONG && i > 0": "false"},
        "wgmma (reads|at) shared offset|two phases with no wait",
        loop="pingpong128x2",
    ),
    "barriers used before they are initialised": Fault(
        "hopper.cuh", drop("    sync_all();"), "may not see it initialised"
    ),
    "a tile posted with a release that spans one block": Fault(
        "hopper.cuh", {"arrive_releasing": "arrive"}, "no release and acquire at cluster scope"
    ),
    "a tile read with an acquire that spans one block": Fault(
        "hopper.cuh", {"wait_acquiring": "wait"}, "no release and acquire at cluster scope"
    ),
    "a queue too short": Fault(
        "hopper.cuh",
        {"QUEUE = 12": "QUEUE = 4", "QUEUE >= STAGES + 3": "true"},
        "st.shared .* races with the ld.shared",
        loop="pingpong128x2",
        scenario=many_short_tiles,
    ),
    "more registers than the SM has": Fault(
        "hopper.cuh", {"grow_registers<232>": "grow_registers<248>"}, "wait at setmaxnreg"
    ),
    "an exit before the last store is read": Fault(
        "hopper.cuh", drop("staging.drain();"), "exits while a TMA store may still read"
    ),
    "a staging buffer reused too soon": Fault(
        "staging.cuh",
        {"tma_wait_read<OUTPUTS - 1": "tma_wait_read<OUTPUTS"},
        "stmatrix .* races with the TMA store .* still in flight",
    ),
    "no fence between a read and the copy engine": Fault(
        "vectors.cuh",
        {"ptx::fence_async_proxy();": ";"},
        "TMA load .* races with the ldmatrix .* no proxy fence",
    ),
    "no warp barriers in the epilogue": Fault(
        "staging.cuh",
        drop("ptx::sync_warp();"),
        "(ld|st).shared (reads|at) shared offset",
        loop="ampere128",
    ),
    "a swizzle that the copy engine does not share": Fault(
        "layout.cuh", {"(row & 7)": "(row & 3)"}, "y: relative error"
    ),
    "a row's stride swapped with a column's": Fault(
        "operands.cuh",
        {"i64(row) * stride + column": "i64(column) * stride + row"},
        "cp.async at .* is (misaligned|outside every tensor)",
        loop="ampere128",
    ),
    "no arrival after the gather": Fault(
        "hopper.cuh",
        drop("ptx::arrive_after_copies(barrier(FULL, at.stage));"),
        "deadlock",
        scenario=gathered_tiles,
    ),
    "an arrival before the gather has landed": Fault(
        "hopper.cuh",
        {"ptx::arrive_after_copies(": "ptx::arrive("},
        "wgmma .* races with the cp.async .* still in flight",
        scenario=gathered_tiles,
    ),
    "the gatherers left out of the count": Fault(
        "hopper.cuh",
        {"1 + GATHERERS": "1"},
        "mbarrier|races with",
        scenario=gathered_tiles,
    ),
    "no wait before the gather": Fault(
        "hopper.cuh",
        drop("ptx::wait(barrier(EMPTY, at.stage), !at.parity);"),
        "mbarrier|cp.async .* races with",
        scenario=gathered_tiles,
    ),
    "no zeros beyond an expert's gathered rows": Fault(
        "operands.cuh",
        {"return has_row(row) && column": "return column"},
        "w1: relative error",
        scenario=gathered_tiles,
    ),
    "a wgrad that keeps its first step's tokens": Fault(
        "hopper.cuh", drop("share = next;"), "w1: relative error", scenario=gathered_tiles
    ),
    "gatherers that leave out a term's steps": Fault(
        "hopper.cuh",
        drop("pass(tile.steps - copied_steps, at);"),
        "deadlock|mbarrier|races with|relative error",
        scenario=gathered_low_rank_tiles,
    ),
    "gatherers that exit before their copies land": Fault(
        "hopper.cuh",
        drop("ptx::wait(barrier(FULL, at.stage), !at.parity);"),
        "narrow, .* exits before the mbarrier has seen its cp.async land",
        scenario=gathered_low_rank_tiles,
    ),
    "one factor multicast to two experts": Fault(
        "hopper.cuh",
        {"first.factor_slot() == last.factor_slot()": "true"},
        "relative error",
        scenario=tied_weights_with_factors,
    ),
    "a term's last columns left out": Fault(
        "schedule.cuh",
        {"tile.steps += ceil_div(left.columns, BOX)": "tile.steps += 1"},
        "relative error",
        loop="ampere128",
        scenario=low_rank_tiles,
    ),
    "padding rows left unwritten": Fault(
        "linear.cuh", drop("ptx::store(out + i, Words{});"), "y: relative error nan"
    ),
}

SLOW = {
    "no fence between the gather and a term's load": Fault(
        "hopper.cuh",
        drop("if constexpr (GATHERS_LEFT) ptx::fence_async_proxy();"),
        "TMA load .* races with the cp.async .* no proxy fence",
        scenario=gathered_low_rank_tiles,
    ),
}


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", [*EVERYDAY, *map(slow, SLOW), *map(exhaustive, FURTHER)])
def test_the_emulator_catches(name, tmp_path):
    fault = (EVERYDAY | SLOW | FURTHER)[name]
    sources = shutil.copytree(SOURCES, tmp_path / "kernels")
    text = (sources / fault.file).read_text()
    for correct, wrong in fault.edits.items():
        assert correct in text, f"{fault.file} has changed; seed this fault anew"
        text = text.replace(correct, wrong)
    (sources / fault.file).write_text(text)

    with (
        running_loop(fault.loop, schedule=fault.schedule, sources=sources),
        pytest.raises(AssertionError, match=fault.message),
    ):
        fault.scenario()
