"""The self-check's own process: one small step on a backend, compared with `torch` on the CPU."""

import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.fp8 import BLOCK
from moe_plugin.backends.interface import Destination, Kernels, Problem, Projection
from moe_plugin.backends.torch import TorchKernels
from moe_plugin.backends.torch_fp8 import TorchFp8Kernels


class _Sizes(NamedTuple):
    counts: tuple[int, ...]
    hidden: int
    width: int


# Ragged in every dimension, with an empty expert, several tiles for each block, and more steps in
# each sum than a pipeline has stages. FP8's steps are twice as long.
_PLAIN, _FP8 = _Sizes((389, 0, 1, 130), 456, 264), _Sizes((901, 0, 1, 130), 968, 904)
_SURPLUS, _SMS = 10, 4
# Of the largest value: a few bf16 roundings. One wrong element is off by far more.
_TOLERANCE = 2**-5
# In FP8, one rounding the other way is a large error. So that limit is on the norm there, and this
# one on the norm of each patch of 8 by 8.
_PATCH_TOLERANCE = 0.5


def first_difference(kernels: Any) -> str:
    """Shrinks the kernels' problem, which keeps the tiles that the real one was given."""
    counts, hidden, width = _FP8 if kernels.problem.fp8 else _PLAIN
    sizes = {"num_experts": len(counts), "hidden_size": hidden, "ffn_hidden_size": width}
    kernels.problem, kernels.num_sms = kernels.problem._replace(**sizes), _SMS
    on_cpu = kernels.problem._replace(device=torch.device("cpu"))
    wanted = _step((TorchFp8Kernels if on_cpu.fp8 else TorchKernels)(on_cpu), on_cpu, counts, None)
    for name, actual in _step(kernels, kernels.problem, counts, wanted["h"]).items():
        rows = slice(sum(counts) if name == "h" else None)  # the rest of h is unspecified
        reference = wanted[name][rows].float()
        judge = _fault_in_fp8 if on_cpu.fp8 else _fault
        if fault := judge(actual[rows].cpu().float() - reference, reference):
            return f"{name} differs from the torch backend's {fault}"
    return ""


def _fault(error: Tensor, reference: Tensor) -> str:
    share = error.abs().max() / reference.abs().max()
    return "" if share <= _TOLERANCE else f"by {share:.2g} of its largest value"


def _fault_in_fp8(error: Tensor, reference: Tensor) -> str:
    def patch_norms(values: Tensor) -> Tensor:
        return F.avg_pool2d(torch.atleast_2d(values)[None].square(), 8, ceil_mode=True).sqrt()

    if not (share := error.norm() / reference.norm()) <= _TOLERANCE:
        return f"by {share:.2g} of its norm"
    wrong = (patch_norms(error) > _PATCH_TOLERANCE * patch_norms(reference)).sum()
    return f"in {wrong} patches of 8 by 8" if wrong else ""


def _step(
    kernels: Kernels, problem: Problem, counts: tuple[int, ...], h: Tensor | None
) -> dict[str, Tensor]:
    """Backward reads the given h: a clamp's gradient jumps if h is rounded the other way."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0, dtype: torch.dtype = problem.dtype) -> Tensor:
        values = scale * torch.randn(shape, generator=generator)
        if problem.fp8 and len(shape) > 1:  # blocks of different sizes, so that a wrong scale shows
            rows, columns = (torch.arange(size) // BLOCK for size in shape[-2:])
            values *= 2.0 ** ((rows[:, None] + columns) % 3 - 1)
        return values.to(problem.device, dtype)

    def projection(out: int, inputs: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        weight = random(len(counts), out, inputs, scale=inputs**-0.5, dtype=dtype)
        return weight, random(len(counts), out, dtype=dtype)

    num_rows, hidden, width = sum(counts) + _SURPLUS, problem.hidden_size, problem.ffn_hidden_size
    shapes = ((problem.activation.halves * width, hidden), (hidden, width))
    fc1, fc2 = (Projection(*projection(*shape, problem.dtype)) for shape in shapes)
    (dw1, db1), (dw2, db2) = (projection(*shape, torch.float32) for shape in shapes)
    groups = kernels.group(torch.tensor(counts), num_rows)
    x = kernels.operand(groups, random(num_rows, hidden), gradient=False, wgrad=True)
    dy = kernels.operand(groups, random(num_rows, hidden), gradient=True, wgrad=True)
    probs = random(num_rows, dtype=torch.float32).sigmoid()

    own_h, a = kernels.fc1_forward(groups, x, probs, fc1)
    y = kernels.fc2_forward(groups, a, probs, fc2)
    h = own_h if h is None else h.to(problem.device)
    dh, a, dp = kernels.fc2_dgrad(groups, dy, h, probs, fc2)
    dx = kernels.fc1_dgrad(groups, dh, fc1)
    kernels.wgrad(groups, dy, a, probs, Destination(dw2, True), Destination(db2, True))
    kernels.wgrad(groups, dh, x, None, Destination(dw1, True), Destination(db1, True))
    return {"h": own_h, "y": y, "dp": dp, "dx": dx, "dW2": dw2, "db2": db2, "dW1": dw1, "db1": db1}


def main(request: Path, verdict: Path) -> None:
    torch.set_num_threads(1)  # every rank of the machine may be doing this
    load, problem = pickle.loads(request.read_bytes())
    if problem.device.type == "cuda":
        torch.cuda.set_device(problem.device)
    unfinished = verdict.with_suffix(".unfinished")  # an empty verdict is a pass
    unfinished.write_text(first_difference(load(problem, True)))
    unfinished.replace(verdict)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
