"""The `torch` backend's fp32 products on AMD CPUs with AVX-512.

PyTorch sends fp32 products to MKL, which runs at half speed there. oneDNN does not.
"""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from moe_plugin.backends.interface import ExpertTensors

# oneDNN generates code for each size. Rows go to it padded to multiples of `_STEP`, up to `_MOST`,
# so that changing counts soon find all of it cached.
_STEP, _MOST = 16, 512
_LEAST_WEIGHT, LEAST_ROWS = 2**14, 48  # below these, its longer call outweighs its speed


def suits(weights: ExpertTensors) -> bool:
    """Whether to use oneDNN with these weights, or their gradients, given `LEAST_ROWS`."""
    first = weights[0]
    return (
        first.is_cpu
        and first.dtype == torch.float32
        and first.numel() >= _LEAST_WEIGHT
        and all(w.is_contiguous() for w in ((first,) if isinstance(weights, Tensor) else weights))
        and bool(torch.backends.mkldnn.enabled)
        and _outruns_mkl()
    )


def linear(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """`out = rows @ weightᵀ`."""
    for rows_i, out_i in _pieces(rows, out):
        product = _linear(padded := _padded(rows_i), weight)
        out_i.copy_(product if padded is rows_i else product[: out_i.shape[0]])


def sum_over_rows(grad: Tensor, rows: Tensor, out: Tensor, accumulate: bool) -> None:
    """`out (+)= gradᵀ @ rows`."""
    for index, (grad_i, rows_i) in enumerate(_pieces(grad, rows)):
        write = out.add_ if accumulate or index else out.copy_
        write(_linear(_padded(grad_i).T, _padded(rows_i).T))


def _pieces(left: Tensor, right: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    if left.shape[0] <= _MOST:
        return [(left, right)]
    return zip(left.split(_MOST), right.split(_MOST), strict=True)


def _padded(rows: Tensor) -> Tensor:
    missing = -rows.shape[0] % _STEP
    return torch.constant_pad_nd(rows, (0, 0, 0, missing)) if missing else rows


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


@functools.cache
def _outruns_mkl() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )
