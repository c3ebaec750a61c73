"""Finishes the gradient of the router probabilities."""

import triton
import triton.language as tl

from moe_plugin.backends.triton.kernels.memory import expert_pointer, gather_rows, load_vector
from moe_plugin.backends.triton.kernels.schedule import row_tile


@triton.jit(do_not_specialize=["num_rows"])
def probs_grad_kernel(
    row_tiles: tl.tensor,
    offsets: tl.tensor,
    dp_partials: tl.tensor,
    dy: tl.tensor,
    source: tl.tensor,
    biases: tl.tensor,
    bias_slots: tl.tensor,
    dp: tl.tensor,
    num_rows: tl.int32,
    E: tl.constexpr,
    H: tl.constexpr,
    PARTIALS: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    """dp = Σ partials + ⟨dy, b2⟩, and zero in the surplus rows.

    There is a program for each row tile that the rows could need; the spare ones take the surplus.
    """
    within = tl.arange(0, TILE_M)
    spare = tl.program_id(0) - tl.load(row_tiles)
    if spare < 0:
        expert, start, size = row_tile(row_tiles, tl.program_id(0))
        total = tl.zeros((TILE_M,), tl.float32)
        for _ in range(PARTIALS):
            total += load_vector(dp_partials, start, start + size, TILE_M)
            dp_partials += num_rows
        if biases is not None:
            bias = expert_pointer(biases, tl.load(bias_slots + expert))
            products = tl.zeros((TILE_M, 64), tl.float32)
            for column in range(0, H, 64):
                block = gather_rows((dy, source, start, size), column, H, TILE_M, 64).to(tl.float32)
                products += block * load_vector(bias, column, H, 64)[None, :]
            total += tl.sum(products, axis=1)
        tl.store(dp + start + within, total, within < size)
    else:
        surplus = tl.load(offsets + E) + spare * TILE_M + within
        tl.store(dp + surplus, 0.0, surplus < num_rows)
