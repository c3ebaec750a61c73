"""DeepGEMM's grouped FP8 GEMMs on Hopper: the six products alone, on operands quantised already."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import BLOCK
from moe_plugin.bench.contestants import optional
from moe_plugin.bench.timing import Mark, Step
from moe_plugin.bench.workload import FP8_TOLERANCE, Workload, checked_error
from moe_plugin.errors import SettingError

NAME = "deepgemm"


def step_of(work: Workload) -> Step:
    """With balanced counts. Each GEMM is checked on its last expert."""
    optional.require(NAME)
    shape = work.shape
    sizes = shape.hidden_size, shape.ffn_hidden_size, shape.rows / shape.num_experts
    if not work.fp8 or any(size % BLOCK for size in sizes):
        raise SettingError(
            f"{NAME} needs --fp8, and H, F and an expert's rows in multiples of {BLOCK}."
        )
    w1, w2 = (each.weight for each in work.weights)
    assert isinstance(w1, Tensor) and isinstance(w2, Tensor)  # noqa: PT018
    x, dy = (rows.unflatten(0, (shape.num_experts, -1)) for rows in (work.x, work.dy))
    a, dh = (x.new_empty(*x.shape[:2], width).normal_() for width in (w2.shape[2], w1.shape[1]))
    gemms = {
        "fc1_forward": _by_rows(x, w1),
        "fc2_forward": _by_rows(a, w2),
        "fc2_dgrad": _by_rows(dy, w2.mT),
        "fc1_dgrad": _by_rows(dh, w1.mT),
        "fc2_wgrad": _by_columns(dy, a),
        "fc1_wgrad": _by_columns(dh, x),
    }

    def step(mark: Mark) -> None:
        mark("plan")
        for name, run in gemms.items():
            run()
            mark(name)

    return step


def _by_rows(rows: Tensor, weights: Tensor) -> Callable[[], Any]:
    """`[E, R, K]` by the transposes of `[E, N, K]`."""
    import deep_gemm

    (experts, count, _), width = rows.shape, weights.shape[1]
    data, scales = _quantised(rows.flatten(0, 1), lines=1)
    blocks = (each.unflatten(0, (experts, -1)) for each in _quantised(weights.flatten(0, 1), BLOCK))
    out = rows.new_empty(experts * count, width, dtype=torch.bfloat16)
    owners = torch.arange(experts, dtype=torch.int32, device=rows.device).repeat_interleave(count)
    # Scales that lie column by column spare it a transposition.
    operands = (data, scales.T.contiguous().T), (*blocks,), out, owners
    run = functools.partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, *operands)
    run()
    checked_error([out[-count:]], [rows[-1] @ weights[-1].T], FP8_TOLERANCE)
    return run


def _by_columns(left: Tensor, right: Tensor) -> Callable[[], Any]:
    """The transposes of `[E, R, M]` by `[E, R, N]`, added to fp32."""
    import deep_gemm

    experts, count, _ = left.shape

    def operand(rows: Tensor) -> tuple[Tensor, Tensor]:
        data, scales = _quantised(rows.mT.flatten(0, 1), lines=1)
        return data.flatten(), scales.unflatten(0, (experts, -1)).mT.flatten(0, 1).contiguous().T

    out = left.new_zeros(experts, left.shape[2], right.shape[2], dtype=torch.float32)
    counts = torch.full((experts,), count, dtype=torch.int32, device=left.device)
    operands = operand(left), operand(right), out, [count] * experts, counts, out
    run = functools.partial(deep_gemm.k_grouped_fp8_gemm_nt_contiguous, *operands)
    run()
    checked_error([out[-1]], [left[-1].T @ right[-1]], FP8_TOLERANCE)
    return run


def _quantised(matrix: Tensor, lines: int) -> tuple[Tensor, Tensor]:
    """With a scale for each block of this many lines and 128 columns."""
    blocks = matrix.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, lines)).float()
    scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    data = (blocks / scales).to(torch.float8_e4m3fn).reshape(matrix.shape)
    return data.contiguous(), scales[:, 0, :, 0].contiguous()
