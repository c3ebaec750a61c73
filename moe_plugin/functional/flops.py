"""Tells a FLOP counter about the GEMMs, which it cannot see in our kernels.

`register_flop_formula` cannot serve. A counter copies the formulas when it is made, so ours would
have to be registered on import, and importing that function loads Triton.
"""

import torch

from moe_plugin.backends.engine import Wanted
from moe_plugin.backends.interface import Problem


def is_dispatch_mode_active() -> bool:
    """Such as a FLOP counter, or selective activation checkpointing."""
    return torch._C._len_torch_dispatch_stack() > 0


def report_flops(problem: Problem, rows: int, backward: Wanted | None = None) -> None:
    """Show the GEMMs of forward, or of this backward pass, as products on the meta device."""
    if not is_dispatch_mode_active() or torch.compiler.is_compiling():
        return
    gemms = (backward.dx + backward.fc1, 1 + backward.fc2) if backward else (1, 1)
    for times, rank, (out, in_) in zip(gemms, problem.ranks, problem.weight_shapes(), strict=True):
        torch.empty(times * rows, in_, device="meta") @ torch.empty(in_, out, device="meta")
        if rank:
            wide = torch.empty((2 if backward else 1) * rows, in_ + out, device="meta")
            wide @ torch.empty(in_ + out, rank, device="meta")
