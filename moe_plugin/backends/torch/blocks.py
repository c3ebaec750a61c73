"""The blockwise quantisers in PyTorch, and their inverses."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.fp8 import BLOCK, QuantisedTensor, blocks_in

_LARGEST_SCALE_EXPONENT = 127


def tile_offsets(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(map(blocks_in, sizes))]


def cut_into_blocks(rows: Tensor, sizes: Sequence[int], halves: int) -> Tensor:
    """Groups of rows in the shape of `QuantisedTensor.data`, in fp32. Surplus rows are left out."""
    width, offsets = rows.shape[1] // halves, tile_offsets(sizes)
    padded = rows.new_zeros(offsets[-1] * BLOCK, halves, blocks_in(width) * BLOCK).float()
    for group, tile in zip(rows[: sum(sizes)].split(list(sizes)), offsets, strict=False):
        padded[tile * BLOCK :][: len(group), :, :width] = group.unflatten(1, (halves, width))
    blocks = padded.view(offsets[-1], BLOCK, halves, blocks_in(width), BLOCK)
    return blocks.permute(0, 2, 3, 1, 4)


def joined(blocks: Tensor, sizes: Sequence[int], num_rows: int, width: int) -> Tensor:
    """Undoes `cut_into_blocks`, with zeros in the surplus rows."""
    halves = blocks.shape[1]
    padded = blocks.permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)[..., : width // halves]
    starts = (tile * BLOCK for tile in tile_offsets(sizes))
    groups = [padded[start : start + size] for size, start in zip(sizes, starts, strict=False)]
    return F.pad(torch.cat(groups).flatten(1), (0, 0, 0, num_rows - sum(sizes)))


def quantised(blocks: Tensor, dtype: torch.dtype, square: bool = False) -> QuantisedTensor:
    """With a scale for each row of a block or, if `square`, for the whole block."""
    limit = torch.finfo(dtype).max
    amax = blocks.abs().amax((-2, -1) if square else -1, keepdim=True)
    # In float64, where the quotient cannot overflow.
    exponent = (limit / amax.double()).frexp().exponent - 1
    exponent = exponent.clamp(max=_LARGEST_SCALE_EXPONENT).where(amax.isfinite() & (amax > 0), 0)
    scale = ((exponent + 127) << 23).view(torch.float32)
    # Saturation would hide an Inf, so adding 0 * Inf makes it a NaN.
    scaled = (blocks * scale).clamp_(-limit, limit).add_(blocks * 0)
    return QuantisedTensor(
        scaled.to(dtype, memory_format=torch.contiguous_format), 1 / scale[..., 0]
    )


def dequantised(blocks: QuantisedTensor) -> Tensor:
    return blocks.data.float().mul_(blocks.scales[..., None])
