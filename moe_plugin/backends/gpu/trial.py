"""The self-check's trial: one small step on any engine, compared with `torch` on the CPU."""

import copy
import functools
import math
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.engine import Engine, Wanted
from moe_plugin.backends.fp8 import BLOCK
from moe_plugin.backends.interface import Destination, Problem, Projection, Weights
from moe_plugin.backends.routing import Routed
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.backends.torch.fp8 import TorchFp8Kernels
from moe_plugin.backends.torch.kernels import TorchKernels
from moe_plugin.files import replace_file

# H, F and the first experts' counts. Ragged in every dimension, with an empty expert, several tiles
# for each block, and more steps in each sum than a pipeline has stages. FP8's are twice as long.
_PLAIN, _FP8 = (456, 264, (389, 0, 1, 130)), (968, 904, (901, 0, 1, 130))
_SURPLUS, _SMS = 10, 4
# Of the largest value: a few bf16 roundings. One wrong element is off by far more.
_TOLERANCE = 2**-5
# In FP8, one rounding the other way is a large error. So that limit is on the norm there, and this
# one on the norm of each patch of 8 by 8.
_PATCH_TOLERANCE = 0.5
_FROM_UNQUANTISED = {"nvfp4": 0.5, "fp8": 0.2}  # in the norm, where `torch` lacks the arithmetic


def first_difference(engine: Engine, bias: bool = True, delay: bool = False) -> str:
    """Empty if there is none."""
    engine, counts = _miniature(engine)
    on_cpu = engine.problem._replace(device=torch.device("cpu"))
    imitated = on_cpu.fp8 and isinstance(engine, SixGemms)
    kernels: Any = (TorchFp8Kernels if imitated else TorchKernels)(on_cpu)
    judge = _fault_in_fp8 if imitated else _fault
    if on_cpu.fp8 and not imitated:
        limit = _FROM_UNQUANTISED.get(on_cpu.fp8, _FROM_UNQUANTISED["fp8"])
        judge = functools.partial(_fault_in_norm, limit=limit)
    # A layer may be first called under any of PyTorch's modes.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        # Routing gives counts of any size, so an engine that needs them aligned never gets it.
        for routed in (False, True) if getattr(engine, "count_alignment", 1) == 1 else (False,):
            wanted = _step(SixGemms("torch", on_cpu, kernels), counts, bias, delay, routed)
            for name, actual in _step(engine, counts, bias, delay, routed).items():
                if fault := judge(actual - wanted[name], wanted[name]):
                    return f"{'routed ' * routed}{name} differs from the torch backend's {fault}"
    return ""


def _miniature(engine: Any) -> tuple[Engine, list[int]]:
    """The engine on a small problem, with what could go wrong in the real one kept; and counts."""
    real, engine = engine.problem, copy.copy(engine)
    hidden, width, counts = _FP8 if real.fp8 else _PLAIN
    if isinstance(engine, SixGemms):  # the tiles that the real problem was given
        kernels: Any = engine.kernels
        small = real._replace(num_experts=len(counts), hidden_size=hidden, ffn_hidden_size=width)
        small = small._replace(interleave=None)  # which the kernels never see
        kernels.problem, kernels.num_sms = small, _SMS
    else:  # the number of experts and the widths' alignment, which a library may not take
        hidden, width = (BLOCK + size % BLOCK for size in real[1:3])
        width = math.lcm(width, real.interleave or 1)
        small = real._replace(hidden_size=hidden, ffn_hidden_size=width)
        counts = (37, 0, 1, 14)
        if engine.count_alignment > 1:
            counts = tuple(engine.count_alignment * bool(count) for count in counts)
    engine.problem = small
    return engine, [counts[expert % len(counts)] for expert in range(small.num_experts)]


def _fault(error: Tensor, reference: Tensor) -> str:
    share = error.abs().max() / reference.abs().max()
    return "" if share <= _TOLERANCE else f"by {share:.2g} of its largest value"


def _fault_in_norm(error: Tensor, reference: Tensor, limit: float = _TOLERANCE) -> str:
    share = error.norm() / reference.norm()
    return "" if share <= limit else f"by {share:.2g} of its norm"


def _fault_in_fp8(error: Tensor, reference: Tensor) -> str:
    def patch_norms(values: Tensor) -> Tensor:
        return F.avg_pool2d(torch.atleast_2d(values)[None].square(), 8, ceil_mode=True).sqrt()

    wrong = (patch_norms(error) > _PATCH_TOLERANCE * patch_norms(reference)).sum()
    return _fault_in_norm(error, reference) or (f"in {wrong} patches of 8 by 8" if wrong else "")


def _step(
    engine: Any, counts: list[int], bias: bool, delay: bool, routed: bool
) -> dict[str, Tensor]:
    problem: Problem = engine.problem
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0, dtype: torch.dtype = problem.dtype) -> Tensor:
        # Small multiples of a power of two give an exact h, which no clamp can see two ways.
        values = scale * torch.randint(-2, 3, shape, generator=generator, device="cpu")
        if problem.fp8 and len(shape) > 1:  # blocks of different sizes, so that a wrong scale shows
            rows, columns = (torch.arange(size, device="cpu") // BLOCK for size in shape[-2:])
            values *= 2.0 ** ((rows[:, None] + columns) % 3 - 1)
        return values.to(problem.device, dtype)

    def projections(dtype: torch.dtype) -> list[Projection]:
        each = functools.partial(random, len(counts), scale=2**-5, dtype=dtype)
        shapes = problem.weight_shapes()
        return [Projection(each(*shape), each(shape[0]) if bias else None) for shape in shapes]

    weights, grads = Weights(*projections(problem.dtype)), projections(torch.float32)
    into = [[None if grad is None else Destination(grad, True) for grad in each] for each in grads]
    surplus = max(_SURPLUS, math.gcd(*counts))  # aligned counts come in aligned buffers
    shape: tuple[int, ...] = (sum(counts) + surplus,)
    choices = torch.tensor(counts, device="cpu")
    if routed:  # the same rows, shuffled into two slots a token, with the surplus dropped
        dropped = choices.new_full((surplus + shape[0] % 2,), -1)
        choices = torch.cat([torch.repeat_interleave(choices), dropped])
        choices = choices[torch.randperm(len(choices), generator=generator, device="cpu")].view(
            -1, 2
        )
        engine, shape = Routed(engine), choices.shape
    x, dy = (random(shape[0], problem.hidden_size) for _ in range(2))
    probs = random(math.prod(shape), dtype=torch.float32).sigmoid().view(shape)

    y, saved, memo = engine.forward(x, probs, choices.to(problem.device), weights, Wanted())
    dx, dp, wgrad = engine.backward(memo, dy, saved, None if delay else into)
    if wgrad is not None:
        wgrad.run(into)
    names = ("y", "dp", "dx", "dW2", "db2", "dW1", "db1")
    results = zip(names, (y, dp.view(-1), dx, *grads[1], *grads[0]), strict=True)
    return {name: value.cpu().float() for name, value in results if isinstance(value, Tensor)}


def main(request: Path, verdict: Path) -> None:
    torch.set_num_threads(1)  # every rank of the machine may be doing this
    load, problem = pickle.loads(request.read_bytes())
    if problem.device.type == "cuda":
        torch.cuda.set_device(problem.device)
    # Whole or absent, because an empty verdict is a pass.
    replace_file(verdict, first_difference(SixGemms("", problem, load(problem, True))).encode())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
