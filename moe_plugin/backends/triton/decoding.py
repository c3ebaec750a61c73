"""Launches the decoders of stored weights. The `cuda` backend uses them too."""

import functools
import math

import torch
from torch import Tensor

from moe_plugin.backends.storage import E2M1, Layout, StoredWeight
from moe_plugin.backends.triton.dispatch import Dispatch
from moe_plugin.backends.triton.kernel import Kernel
from moe_plugin.backends.triton.kernels.decoders import reorder_kernel, unpack_kernel

_SIDE = 64
_TILE = _SIDE * _SIDE  # elements
_LONGEST_RUN = 128
# For one expert. It is enough to fill a GPU with a token's few experts, and few enough that the
# programs of all the others soon end.
_MOST_PROGRAMS = 256


def decode(
    dispatch: Dispatch, weight: StoredWeight, counts: Tensor, experts: range, buffer: Tensor
) -> None:
    """Write those of `experts` that have rows to `buffer`, whose first matrix is the first's."""
    kernel = _kernel(weight.layout)
    stored = [_readable(each) for each in (weight.data, weight.scales) if each is not None]
    programs = len(experts) * kernel.constants["PROGRAMS"]
    dispatch.launch(kernel, programs, (*stored, counts, buffer, experts.start))


def _readable(stored: Tensor) -> Tensor:
    """Triton knows no E8M0, and no FP8 at all on some GPUs."""
    return (stored.view(torch.uint8) if stored.itemsize == 1 else stored).contiguous()


@functools.cache
def _kernel(layout: Layout) -> Kernel:
    shared = {
        "ROWS": layout.rows,
        "COLUMNS": layout.columns,
        "INTERLEAVE": layout.interleave,
        "PROGRAMS": min(-(-layout.rows * layout.columns // _TILE), _MOST_PROGRAMS),
        "num_warps": 4,
    }
    if layout.codes is None:
        return Kernel("reorder", reorder_kernel, TRANSPOSED=layout.transposed, SIDE=_SIDE, **shared)
    run = math.gcd(layout.block_columns, _LONGEST_RUN)
    return Kernel(
        "unpack",
        unpack_kernel,
        CODES_PER_BYTE=2 if layout.codes == E2M1 else 1,
        BLOCK_ROWS=layout.block_rows,
        BLOCK_COLUMNS=layout.block_columns,
        RUN=run,
        RUNS=_TILE // run,
        **shared,
    )
