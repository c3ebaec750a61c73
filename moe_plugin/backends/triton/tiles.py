"""Tile sizes by architecture and shape. Nothing here depends on the rows or on the counts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import torch

from moe_plugin.backends.activation import Activation
from moe_plugin.backends.gpu.tile_table import tuned, value_not_allowed
from moe_plugin.backends.interface import Problem


@dataclass(frozen=True)
class Tile:
    """One program's share of a GEMM: `m` by `n` outputs, summed in steps of `k`."""

    m: int
    n: int
    k: int
    warps: int
    stages: int  # operand buffers in the software pipeline
    slices: int  # column slices that the epilogue works in
    descriptors: bool = False  # tensor descriptors (TMA), not pointers
    flatten: bool = False  # pipeline across tiles, not only within one
    lookahead: int = 0  # slices of h that the fc2 dgrad loads ahead of their use
    band: int = 16  # tile rows walked together, for L2 reuse
    programs_per_sm: int = 1

    @property
    def epilogue(self) -> tuple[int, int]:
        """The rows and columns of one slice."""
        return self.m, self.n // self.slices

    def narrowed(self, width: int, least: int = 64) -> "Tile":
        """The same tile, halved for as long as half would cover an output of this width."""
        tile = self
        while tile.n // 2 >= max(width, least):
            slices = min(max(tile.slices // 2, 2), tile.n // 32)  # of at least 16 columns
            tile = replace(tile, n=tile.n // 2, slices=slices)
        return tile


class Tiles(NamedTuple):
    """A tile for each kernel. The first three share `m`, because they share a list of row tiles."""

    fc1_forward: Tile
    linear: Tile
    fc2_dgrad: Tile
    wgrad: Tile


class Architecture(NamedTuple):
    shared_bytes: int  # the most shared memory that one program may have
    half: Tiles  # bf16 and fp16, on tensor cores
    single: Tiles  # fp32, in IEEE arithmetic
    fp8: Tiles | None = None
    lora: Tiles | None = None  # in place of `half`, if those would spill with LoRA


_ROW_KERNELS = ("fc1_forward", "linear", "fc2_dgrad")
_ALLOWED = {
    "m": (32, 64, 128, 256),
    "n": (32, 64, 128, 256),
    "k": (16, 32, 64, 128),
    "warps": (2, 4, 8, 16),
    "stages": range(1, 9),
    "slices": (2, 4, 8, 16),
    "lookahead": range(8),
    "band": range(1, 129),
    "programs_per_sm": range(1, 5),
}


def _all(tile: Tile) -> Tiles:
    return Tiles(tile, tile, tile, tile)


_HOPPER = Tile(128, 256, 64, warps=8, stages=4, slices=2, descriptors=True, flatten=True)
_AMPERE = Tile(128, 256, 32, warps=8, stages=5, slices=4)
_SMALL = Tile(128, 128, 64, warps=8, stages=3, slices=2)
_CDNA = Tile(128, 128, 64, warps=8, stages=2, slices=2)
_SINGLE = Tile(64, 64, 16, warps=4, stages=2, slices=2, programs_per_sm=2)

_HOPPER_TILES = Tiles(
    fc1_forward=_HOPPER,
    linear=_HOPPER,
    fc2_dgrad=replace(_HOPPER, slices=8, lookahead=2),
    wgrad=replace(_HOPPER, slices=4),
)
_AMPERE_TILES = _all(_AMPERE)._replace(fc2_dgrad=replace(_AMPERE, slices=8))

# An FP8 tile is one block of 128 by 128, or two.
_ONE_BLOCK = Tile(128, 128, 128, warps=8, stages=5, slices=1, descriptors=True)
_HOPPER_FP8 = Tiles(
    fc1_forward=replace(_ONE_BLOCK, n=256, stages=4, slices=4),
    linear=replace(_ONE_BLOCK, n=256, stages=4, slices=2),
    fc2_dgrad=replace(_ONE_BLOCK, stages=6, slices=4),
    wgrad=replace(_ONE_BLOCK, m=256, stages=4, slices=2, band=8),
)
# Two blocks' sums would spill beside what Blackwell loads from its tensor memory.
_BLACKWELL_FP8 = _all(_ONE_BLOCK)._replace(
    fc2_dgrad=replace(_ONE_BLOCK, slices=4), wgrad=replace(_ONE_BLOCK, slices=2)
)
_SMALL_TMA = _all(replace(_SMALL, slices=4, descriptors=True))
_EIGHT_SLICES = replace(_SMALL_TMA.linear, slices=8)
_SMALL_TMA_LORA = _SMALL_TMA._replace(fc1_forward=_EIGHT_SLICES, linear=_EIGHT_SLICES)
_TMA_SINGLE = _all(replace(_SINGLE, descriptors=True))

ARCHITECTURES = {
    "sm_80": Architecture(163 * 1024, _AMPERE_TILES, _all(_SINGLE)),
    "sm_86": Architecture(99 * 1024, _all(_SMALL), _all(_SINGLE)),
    "sm_90": Architecture(227 * 1024, _HOPPER_TILES, _TMA_SINGLE, _HOPPER_FP8),
    "sm_100": Architecture(227 * 1024, _HOPPER_TILES, _TMA_SINGLE, _BLACKWELL_FP8),
    "sm_120": Architecture(99 * 1024, _SMALL_TMA, _TMA_SINGLE, lora=_SMALL_TMA_LORA),
    "gfx942": Architecture(64 * 1024, _all(_CDNA), _all(_SINGLE)),
}

# Chips with the same matrix instructions as one above, and at least its shared memory.
_RELATIVES = {
    "sm_87": "sm_80",
    "sm_89": "sm_86",
    "sm_103": "sm_100",
    "sm_121": "sm_120",
    "gfx90a": "gfx942",
    "gfx950": "gfx942",
}
ARCHITECTURES |= {chip: ARCHITECTURES[relative] for chip, relative in _RELATIVES.items()}
FP8_CHIPS = [name for name, architecture in ARCHITECTURES.items() if architecture.fp8]


def architecture_name(spelling: str) -> str:
    """The table's name for a chip: `sm90` and `sm_90a` are both `sm_90`."""
    return re.sub(r"^sm_?(\d+)a?$", r"sm_\1", spelling)


def tiles_for(arch: str, problem: Problem) -> Tiles:
    architecture = ARCHITECTURES[arch]
    if problem.fp8:
        assert architecture.fp8 is not None, "`support` declines the others"
        return _fitted(architecture.fp8, problem)
    half = architecture.lora if any(problem.ranks) and architecture.lora else architecture.half
    tiles = architecture.single if problem.dtype == torch.float32 else half
    if problem.activation != Activation.named("swiglu"):
        # The other activations need the registers that a second slice of h would take.
        lookahead = min(tiles.fc2_dgrad.lookahead, 1)
        tiles = tiles._replace(fc2_dgrad=replace(tiles.fc2_dgrad, lookahead=lookahead))
    if problem.activation.function == "situ":  # Its two caps would spill in wider slices.
        slices = max(tiles.fc1_forward.slices, tiles.fc1_forward.n // 32)
        tiles = tiles._replace(fc1_forward=replace(tiles.fc1_forward, slices=slices))
    return tuned("triton", arch, problem, tiles, fault)


def _fitted(fp8: Tiles, problem: Problem) -> Tiles:
    """With as many stages as fit in shared memory."""
    if problem.hidden_size <= fp8.fc1_forward.k:
        # With one step, Triton pipelines across tiles, and buffers gate and up apart.
        stages = min(fp8.fc1_forward.stages, 4)
        fp8 = fp8._replace(fc1_forward=replace(fp8.fc1_forward, stages=stages))
    spare = problem.dtype == torch.float32  # a stage gives way to the wider outputs
    return Tiles(*(replace(tile, stages=tile.stages - spare) for tile in fp8))


def fault(arch: str, problem: Problem, tiles: Tiles) -> str | None:
    """Why the kernels cannot take these tiles. Triton may still find too little shared memory."""
    architecture = ARCHITECTURES[arch]
    for kernel, tile in tiles._asdict().items():
        if reason := value_not_allowed(kernel, tile, _ALLOWED):
            return reason
        if tile.n // tile.slices < 16:
            return f"{kernel}.slices={tile.slices} leaves under 16 of n={tile.n} columns to each"
        if tile.descriptors and not architecture.half.linear.descriptors:
            return f"{kernel}.descriptors is true, but {arch} has none"
        buffers = tile.stages if tile.descriptors else tile.stages - 1
        needed = buffers * (tile.m + tile.n) * tile.k * problem.dtype.itemsize
        if (needed := needed * tile.programs_per_sm) > architecture.shared_bytes:
            return (
                f"{kernel} needs {needed} bytes of shared memory for its stages, and {arch} has "
                f"{architecture.shared_bytes}"
            )
    heights = {kernel: getattr(tiles, kernel).m for kernel in _ROW_KERNELS}
    return None if len(set(heights.values())) == 1 else f"m must be the same in {heights}"


def candidates(arch: str, problem: Problem, tiles: Tiles) -> Iterator[Tiles]:
    """Neighbours of `tiles` for the sweep, the likeliest first. It drops those with a `fault`."""
    by_kernel = [
        [tiles._replace(**{kernel: other}) for other in _neighbours(kernel, tile)]
        for kernel, tile in tiles._asdict().items()
    ]
    m = tiles.linear.m
    by_height = [
        tiles._replace(**{k: _resized(getattr(tiles, k), *sizes) for k in _ROW_KERNELS})
        for sizes in ((m // 2, 1), (m * 2, 0.5))  # for few rows an expert, and for a narrow F
    ]
    for alternatives in zip_longest(*by_kernel, by_height):
        yield from filter(None, alternatives)


def _neighbours(kernel: str, tile: Tile) -> Iterator[Tile]:
    narrow = _resized(tile, tile.m, 0.5)
    # With two programs on an SM, one's epilogue runs during the other's main loop.
    yield replace(narrow, warps=tile.warps // 2, stages=3, programs_per_sm=2)
    yield replace(narrow, stages=tile.stages + 1)
    yield replace(tile, flatten=not tile.flatten)
    yield replace(tile, band=tile.band // 2)
    yield replace(tile, slices=tile.slices * 2)
    yield replace(tile, stages=tile.stages - 1)
    if kernel == "fc2_dgrad":
        yield replace(tile, lookahead=tile.lookahead + 1)
        yield replace(tile, lookahead=tile.lookahead - 1)
    if kernel == "wgrad":
        yield _resized(tile, tile.m * 2, 0.5)
    yield replace(tile, slices=tile.slices // 2)
    yield replace(tile, band=tile.band * 2)
    yield replace(tile, stages=tile.stages + 1)
    yield replace(narrow, k=tile.k * 2, stages=tile.stages - 1)
    yield replace(tile, k=tile.k // 2, stages=tile.stages * 2)
    yield _resized(tile, tile.m, 2)


def _resized(tile: Tile, m: int, widening: float) -> Tile:
    """The epilogue's slices keep their width."""
    return replace(tile, m=m, n=int(tile.n * widening), slices=max(int(tile.slices * widening), 2))
