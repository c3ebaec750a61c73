"""How the Triton wgrads share their tiles among programs."""

import pytest
import torch
import triton
import triton.language as tl

from moe_plugin.backends.triton.kernels.schedule import turns, weight_tile
from moe_plugin.bench.shapes import SHAPES
from tests.support.cases import DEVICE, engine_of, make_layer
from tests.support.races import programs_reversed


@triton.jit
def claim(offsets, claims, owners, E: tl.constexpr, TILES: tl.constexpr):
    for turn in range(turns(E * TILES)):
        expert, tile = weight_tile(offsets, turn, E, TILES)
        tl.atomic_add(claims + expert * TILES + tile, 1)
        tl.store(owners + expert * TILES + tile, tl.program_id(0))


def dealt(counts, tiles, programs):
    """How often each expert's tiles were taken, and by which program."""
    layer = make_layer("triton", experts=len(counts))
    kernels = engine_of(layer).kernels
    offsets = kernels.group(counts, int(counts.sum())).offsets
    order = offsets[len(counts) + 1 :]
    assert order.tolist() == counts.argsort(descending=True, stable=True).tolist()
    claims, owners = torch.zeros(2, len(counts), tiles, dtype=torch.int32, device=DEVICE)
    claim[(programs,)](offsets, claims, owners, len(counts), tiles)
    return claims.cpu(), owners.cpu()


@pytest.mark.parametrize("programs", [1, 2, 4, 5, 7, 15, 16])
@pytest.mark.parametrize("counts", [[7], [3, 0, 9, 3, 0]], ids=str)
def test_every_tile_is_taken_once(counts, programs):
    claims, _ = dealt(torch.tensor(counts), tiles=3, programs=programs)
    assert claims.eq(1).all()


@triton.jit
def race(cells):
    tl.store(cells, tl.program_id(0))  # the last to write wins


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it concerns the interpreter")
def test_reversing_the_programs_shows_a_race():
    outcomes = []
    for reverse in (False, True):
        with programs_reversed(reverse):
            race[(3,)](cells := torch.zeros(1, dtype=torch.int32))
        outcomes.append(cells[0].item())
    assert outcomes == [2, 0]


def test_skewed_counts_load_the_programs_evenly():
    """The fc1 wgrad on an H100, with few tiles for each program."""
    counts, tiles, programs = SHAPES["qwen3-30b-ep16"].counts(skewed=True), 96, 132
    _, owners = dealt(counts, tiles, programs)
    rows = counts.repeat_interleave(tiles).double()
    busiest = owners.flatten().bincount(rows).max()
    in_order = (torch.arange(len(rows)) % programs).bincount(rows).max()
    assert busiest < 1.15 * rows.sum() / programs < in_order
