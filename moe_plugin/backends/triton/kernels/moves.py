"""Copies between tokens and their rows. A program has one token, whose slots it walks in order."""

import triton
import triton.language as tl


@triton.jit
def gather_kernel(
    tokens: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    for first in range(0, H, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        values = tl.load(tokens + token * H + columns, columns < H)
        for slot in range(K):
            row = tl.load(slots + token * K + slot).to(tl.int64)
            tl.store(rows + row * H + columns, values, (columns < H) & (row >= 0))


@triton.jit
def combine_kernel(
    rows: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    for first in range(0, H, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        total = tl.zeros((COLUMNS,), tl.float32)
        for slot in tl.range(K, loop_unroll_factor=4):  # so that several loads are in flight
            row = tl.load(slots + token * K + slot).to(tl.int64)
            mask = (columns < H) & (row >= 0)
            total += tl.load(rows + row * H + columns, mask, other=0.0).to(tl.float32)
        tl.store(tokens + token * H + columns, total, columns < H)
