"""How the Triton wgrads share their tiles among programs."""

import pytest
import torch
import triton
import triton.language as tl

from moe_plugin.backends.triton.kernels.schedule import turns, weight_tile
from moe_plugin.bench.shapes import SHAPES
from tests.support.cases import DEVICE, make_layer


@triton.jit
def claim(largest_first, claims, owners, E: tl.constexpr, TILES: tl.constexpr):
    for turn in range(turns(E * TILES)):
        expert, tile = weight_tile(largest_first, turn, E, TILES)
        tl.atomic_add(claims + expert * TILES + tile, 1)
        tl.store(owners + expert * TILES + tile, tl.program_id(0))


def dealt(counts, tiles, programs):
    """How often each expert's tiles were taken, and by which program."""
    layer = make_layer("triton", experts=len(counts))
    kernels = layer._backend(layer._problem(torch.float32, DEVICE)).kernels
    order = kernels.group(counts, int(counts.sum())).largest_first
    assert order.tolist() == counts.argsort(descending=True, stable=True).tolist()
    claims, owners = torch.zeros(2, len(counts), tiles, dtype=torch.int32, device=DEVICE)
    claim[(programs,)](order, claims, owners, len(counts), tiles)
    return claims.cpu(), owners.cpu()


@pytest.mark.parametrize("programs", [1, 2, 4, 5, 7, 15, 16])
@pytest.mark.parametrize("counts", [[7], [3, 0, 9, 3, 0]], ids=str)
def test_every_tile_is_taken_once(counts, programs):
    claims, _ = dealt(torch.tensor(counts), tiles=3, programs=programs)
    assert claims.eq(1).all()


def test_skewed_counts_load_the_programs_evenly():
    """The fc1 wgrad on an H100, with few tiles for each program."""
    counts, tiles, programs = SHAPES["qwen3-30b-ep16"].counts(skewed=True), 96, 132
    _, owners = dealt(counts, tiles, programs)
    rows = counts.repeat_interleave(tiles).double()
    busiest = owners.flatten().bincount(rows).max()
    in_order = (torch.arange(len(rows)) % programs).bincount(rows).max()
    assert busiest < 1.15 * rows.sum() / programs < in_order
