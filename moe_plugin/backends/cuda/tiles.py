"""Tiles by architecture and shape. Nothing here depends on the rows or on the counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from moe_plugin.backends.activation import Activation
from moe_plugin.backends.gpu.tile_table import tuned, value_not_allowed
from moe_plugin.backends.interface import Problem

# As in kernels/layout.cuh.
TILE_M = 128
BOX = 64
PATCH_ROWS = 16
ROW_BYTES = 128
_MATH_WARPS = 8
_BUFFER_BYTES = _MATH_WARPS * PATCH_ROWS * ROW_BYTES  # one for each warp
_CONTROL_BYTES = 1024  # barriers and tiles

# The most shared memory that a block may have.
SHARED_LIMITS = {
    "sm_80": 163 * 1024,
    "sm_86": 99 * 1024,
    "sm_87": 163 * 1024,
    "sm_89": 99 * 1024,
    "sm_90": 227 * 1024,
}
_WIDTHS = {"ampere": (128, 256), "cooperative": (128, 192, 256), "pingpong": (128, 192)}
# Loop, n and stages that the sweep tries.
_HOPPER_SHAPES = (
    ("cooperative", 256, 4),
    ("pingpong", 128, 5),
    ("pingpong", 192, 4),
    ("cooperative", 256, 3),
    ("cooperative", 192, 4),
    ("pingpong", 128, 6),
)


@dataclass(frozen=True)
class Tile:
    """One block's share of a GEMM: 128 by `n` outputs."""

    loop: str  # ampere, cooperative or pingpong
    n: int
    stages: int  # operand buffers in the pipeline
    buffers: int  # patches that each warp can stage for its epilogue
    cluster: int = 1  # blocks that share their right operand
    prefetch: bool = False  # bring what the epilogue reads into L2 beforehand
    band: int = 8  # rows of cluster tiles walked together, for L2 reuse

    @property
    def uses_tma(self) -> bool:
        return self.loop != "ampere"

    @property
    def threads(self) -> int:
        return 32 * (_MATH_WARPS + (4 if self.uses_tma else 0))

    @property
    def warp_columns(self) -> int:
        return self.n if self.uses_tma else 2 * BOX

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (TILE_M + self.n) * ROW_BYTES
        staging = self.buffers * _BUFFER_BYTES if self.uses_tma else 0  # else it reuses the stages
        return stages + staging + _CONTROL_BYTES


class Tiles(NamedTuple):
    fc1_forward: Tile
    fc2_forward: Tile
    fc2_dgrad: Tile
    fc1_dgrad: Tile
    fc2_wgrad: Tile
    fc1_wgrad: Tile


def _hopper(loop: str, n: int, stages: int, **options: Any) -> Tile:
    """A tile in clusters of two, whose staging buffers fill what its stages leave."""
    tile = replace(Tile(loop, n, stages, buffers=0, cluster=2), **options)
    return replace(tile, buffers=(SHARED_LIMITS["sm_90"] - tile.shared_bytes) // _BUFFER_BYTES)


def built_in_tiles(arch: str, activation: Activation) -> Tiles:
    if arch != "sm_90":
        narrow = Tile("ampere", 128, stages=3, buffers=4, band=16)
        wide = replace(narrow, n=256)
        fits = wide.shared_bytes <= SHARED_LIMITS[arch]
        # The fc2 dgrad's epilogue would spill beside a wide tile's sums, and so would SiTU.
        tiles = Tiles(*[wide if fits else narrow] * 6)._replace(fc2_dgrad=narrow)
        return tiles._replace(fc1_forward=narrow) if activation.function == "situ" else tiles
    wide = _hopper("cooperative", 256, 4, prefetch=True)
    return Tiles(*[wide] * 6)._replace(fc2_dgrad=_hopper("pingpong", 128, 5))


def narrow_tile(tiles: Tiles) -> Tile:
    """For LoRA's `narrow` and `narrow_wgrad`, whose pace is set by reading the wide operand once.

    Many stages keep many of its bytes in flight, and small tiles spread a few experts over many
    SMs. Blocks have next to nothing to share, so there are no clusters.
    """
    if tiles.fc1_forward.uses_tma:
        return _hopper("pingpong", 128, 6, cluster=1, band=2)
    return Tile("ampere", 128, stages=3, buffers=4, band=2)


def tiles_for(arch: str, problem: Problem) -> Tiles:
    return tuned("cuda", arch, problem, built_in_tiles(arch, problem.activation), fault)


def fault(arch: str, problem: Problem, tiles: Tiles) -> str | None:
    """Why the kernels cannot take these tiles."""
    for kernel, tile in tiles._asdict().items():
        gated = kernel == "fc1_forward" and problem.activation.gated
        allowed: dict[str, Sequence[object]] = {
            "loop": [loop for loop in _WIDTHS if arch == "sm_90" or loop == "ampere"],
            # Gate and up take boxes in pairs.
            "n": [n for n in _WIDTHS.get(tile.loop, ()) if not (gated and n % (2 * BOX))],
            "stages": range(2, 9),
            "buffers": range(4 if kernel == "fc2_dgrad" else 2, 9 if tile.uses_tma else 5),
            "cluster": [1, 2] if tile.uses_tma else [1],
            "band": range(1, 129),
        }
        if reason := value_not_allowed(kernel, tile, allowed):
            return reason
        if tile.shared_bytes > SHARED_LIMITS[arch]:
            return (
                f"{kernel} needs {tile.shared_bytes} bytes of shared memory for its stages and "
                f"buffers, and {arch} has {SHARED_LIMITS[arch]}"
            )
    return None


def candidates(arch: str, problem: Problem, tiles: Tiles) -> Iterator[Tiles]:
    """Neighbours of `tiles` for the sweep, the likeliest first. It drops those with a `fault`."""
    by_kernel = [
        [tiles._replace(**{kernel: other}) for other in _neighbours(tile)]
        for kernel, tile in tiles._asdict().items()
    ]
    return chain.from_iterable(zip(*by_kernel, strict=False))


def _neighbours(tile: Tile) -> Iterator[Tile]:
    if tile.uses_tma:
        kept = {"cluster": tile.cluster, "prefetch": tile.prefetch, "band": tile.band}
        for loop, n, stages in _HOPPER_SHAPES:
            yield _hopper(loop, n, stages, **kept)
        yield replace(tile, cluster=3 - tile.cluster)
        yield replace(tile, prefetch=not tile.prefetch)
    else:
        yield replace(tile, n=384 - tile.n, stages=3)
        yield replace(tile, stages=tile.stages + 1)
    yield replace(tile, band=tile.band // 2)
    yield replace(tile, band=tile.band * 2)
