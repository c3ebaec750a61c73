"""The decoder of stored weights in PyTorch. It makes one matrix at a time."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.interleaving import gate_first
from moe_plugin.backends.storage import E2M1, Layout, StoredWeight

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decoded_expert(weight: StoredWeight, expert: int, dtype: torch.dtype) -> Tensor:
    scales = None if weight.scales is None else weight.scales[expert]
    return decoded(weight.data[expert], scales, weight.layout, dtype)


def decoded(data: Tensor, scales: Tensor | None, layout: Layout, dtype: torch.dtype) -> Tensor:
    """The matrix as a contiguous `[out, in]`, with the gate's rows first."""
    if scales is None:
        matrix = data.T if layout.transposed else data
        matrix = matrix.contiguous().to(dtype)
    else:
        matrix = _scaled(_values(data, layout), scales, layout).to(dtype)
    return (gate_first(matrix, layout.interleave) if layout.interleave else matrix).contiguous()


def scale_of_each_row(scales: Tensor, layout: Layout) -> Tensor:
    """`[rows, blocks in a row]`, in fp32."""
    scales = scales.view(torch.float8_e8m0fnu) if scales.itemsize == 1 else scales
    return scales.float().repeat_interleave(layout.block_rows, dim=0)[: layout.rows]


def _values(data: Tensor, layout: Layout) -> Tensor:
    """What the codes stand for, in fp32."""
    if layout.codes == E2M1:
        return F.embedding(data.view(torch.uint8).int(), _e2m1_pairs(data.device)).flatten(1)
    return data.view(torch.float8_e4m3fn).float()


def _scaled(values: Tensor, scales: Tensor, layout: Layout) -> Tensor:
    if missing := -layout.columns % layout.block_columns:
        values = F.pad(values, (0, missing))
    values.unflatten(1, (-1, layout.block_columns)).mul_(
        scale_of_each_row(scales, layout)[..., None]
    )
    return values[:, : layout.columns]


@functools.cache
def _e2m1_pairs(device: torch.device) -> Tensor:
    """`[256, 2]`: the two values in each byte."""
    values = [*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES)]
    pairs = [(low, high) for high in values for low in values]
    return torch.tensor(pairs, dtype=torch.float32, device=device)
