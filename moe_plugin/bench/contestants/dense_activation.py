"""The dense ceiling's activation, as one pass over memory each way.

Eager PyTorch would take several, and a slow ceiling flatters whatever is held against it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_plugin.backends.activation import Activation
from moe_plugin.backends.triton.kernels.activations import gated, pointwise

_ROWS, _COLUMNS = 8, 256


def in_one_pass(activation: Activation, h: Tensor, probs: Tensor, g: Tensor | None) -> list[Tensor]:
    """Return [a] for forward. For backward, pass g, the gradient of a, and get [dh, a, dp]."""
    a = h.new_empty(len(h), h.shape[1] // activation.halves)
    dh, dp = (None, None) if g is None else (torch.empty_like(h), torch.empty_like(probs))
    constants = a.shape[1], activation, _ROWS, _COLUMNS
    _kernel[(triton.cdiv(len(h), _ROWS),)](h, probs, a, g, dh, dp, len(h), *constants, num_warps=8)
    return [each for each in (dh, a, dp) if each is not None]


@triton.jit
def _kernel(
    h: tl.tensor,
    probs: tl.tensor,
    a: tl.tensor,
    g: tl.tensor,
    dh: tl.tensor,
    dp: tl.tensor,
    num_rows: tl.int32,
    F: tl.constexpr,
    ACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    STRIDE: tl.constexpr = 2 * F if ACT.gated else F
    p = tl.load(probs + rows, rows < num_rows, other=0.0)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, F, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < num_rows) & (columns < F)
        in_h, in_a = rows * STRIDE + columns, rows * F + columns
        gate = tl.load(h + in_h, mask, other=0.0).to(tl.float32)
        if ACT.gated:
            up = tl.load(h + in_h + F, mask, other=0.0).to(tl.float32)
            activated, by_gate, by_up = gated(gate, up, ACT)
        else:
            activated, by_gate = pointwise(gate, ACT)
        if g is not None:
            grad = tl.load(g + in_a, mask, other=0.0).to(tl.float32)
            sums += grad * activated
            tl.store(dh + in_h, grad * p * by_gate, mask)
            if ACT.gated:
                tl.store(dh + in_h + F, grad * p * by_up, mask)
        tl.store(a + in_a, activated * p, mask)
    if g is not None:
        tl.store(dp + rows, tl.sum(sums, 1, keep_dims=True), rows < num_rows)
