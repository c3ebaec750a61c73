"""The self-check's trial: one small step on any engine, compared with `torch` on the CPU."""

import functools
import math
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends import step
from moe_plugin.backends.engine import Destinations, Engine, Request, Wanted
from moe_plugin.backends.fp8 import BLOCK
from moe_plugin.backends.gpu.decoder_trial import difference_in_decoding
from moe_plugin.backends.interface import AnyKernels, Mover, Projection, Weights
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.torch.fp8 import TorchFp8Kernels
from moe_plugin.backends.torch.kernels import TorchKernels
from moe_plugin.backends.torch.mover import TorchMover
from moe_plugin.files import replace_file

# H, F and the first experts' counts. Ragged in every dimension, with an empty expert, several tiles
# for each block, and more steps in each sum than a pipeline has stages. FP8's are twice as long.
_PLAIN, _FP8 = (456, 264, (389, 0, 1, 130)), (968, 904, (901, 0, 1, 130))
_PADDING, _SMS = 10, 4
# Of the largest value: a few bf16 roundings. One wrong element is off by far more.
_TOLERANCE = 2**-5
# In FP8, one rounding the other way is a large error. So that limit is on the norm there, and this
# one on the norm of each patch of 8 by 8.
_PATCH_TOLERANCE = 0.5
_FROM_UNQUANTISED = {"nvfp4": 0.5, "fp8": 0.2}  # in the norm, where `torch` lacks the arithmetic


# Given the error and the reference, it says how they differ too much, or nothing.
Judge = Callable[[Tensor, Tensor], str]
_CPU = torch.device("cpu")


def difference_in_kernels(kernels: AnyKernels) -> str:
    """Try small kernels with the tiles that these have. The result is empty if they are right."""
    real = kernels.problem
    hidden, width, counts = _FP8 if real.fp8 else _PLAIN
    stored = real._replace(num_experts=len(counts), hidden_size=hidden, ffn_hidden_size=width)
    small = stored._replace(interleave=None, storage=None)
    reference = (TorchFp8Kernels if real.fp8 else TorchKernels)(small._replace(device=_CPU))
    engine = SixGemms("", kernels.resized(small, _SMS))
    judge = _error_in_fp8 if real.fp8 else _error
    difference = _first_difference(engine, reference, judge, counts, (False, True), True, False)
    if real.storage and not difference:
        decoding = kernels.resized(stored._replace(ranks=(0, 0)), _SMS)
        difference = difference_in_decoding(decoding, counts)
    return difference or _difference_in_sort(kernels, real.device)


def _difference_in_sort(mover: Mover, device: torch.device) -> str:
    """The step was routed by a list. This is a map, with marks whose probability is zero."""
    tokens, experts, top_k = 70, 45, 9
    generator = torch.Generator().manual_seed(0)
    places = torch.rand(tokens, experts, generator=generator, device="cpu").argsort()
    marks = places < torch.randint(2 * top_k, (tokens, 1), generator=generator, device="cpu")
    probs = torch.where(places < top_k, places, 0).float()

    def results(mover: Mover, device: torch.device) -> list[Tensor]:
        routing = Routing(marks.to(device), top_k=top_k)
        row_map, counts, by_row, indices = mover.sort(routing, probs.to(device), experts)
        assert by_row is not None
        back = mover.unsort(by_row, row_map, indices, experts)
        return [each.cpu() for each in (*row_map, counts, by_row, back)]

    is_right = all(map(torch.equal, results(mover, device), results(TorchMover(), _CPU)))
    return "" if is_right else "the sort of a routing map differs from the torch backend's"


def difference_in_library(engine: Engine, count_alignment: int, bias: bool, delay: bool) -> str:
    """The same for a small engine that runs someone else's kernels, whose FP8 `torch` lacks."""
    problem = engine.problem
    judge: Judge = _error
    if problem.fp8:
        limit = _FROM_UNQUANTISED.get(problem.fp8.scaling, _FROM_UNQUANTISED["fp8"])
        judge = functools.partial(_error_in_norm, limit=limit)
    is_aligned = count_alignment > 1
    pattern = [count_alignment * n for n in (1, 0, 1, 1)] if is_aligned else [37, 0, 1, 14]
    counts = [pattern[expert % len(pattern)] for expert in range(problem.num_experts)]
    # Routing gives counts of any size, so an engine that needs them aligned never gets it.
    routings = (False,) if is_aligned else (False, True)
    reference = TorchKernels(problem._replace(device=_CPU))
    return _first_difference(engine, reference, judge, counts, routings, bias, delay)


def _first_difference(
    engine: Engine,
    reference: AnyKernels,
    judge: Judge,
    counts: Sequence[int],
    routings: Sequence[bool],
    bias: bool,
    delay: bool,
) -> str:
    # A layer may be first called under any of PyTorch's modes.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for routed in routings:
            wanted = _step(SixGemms("torch", reference), counts, bias, delay, routed)
            for name, actual in _step(engine, counts, bias, delay, routed).items():
                if error := judge(actual - wanted[name], wanted[name]):
                    return f"{'routed ' * routed}{name} differs from the torch backend's {error}"
    return ""


def _error(error: Tensor, reference: Tensor) -> str:
    share = error.abs().max() / reference.abs().max()
    return "" if share <= _TOLERANCE else f"by {share:.2g} of its largest value"


def _error_in_norm(error: Tensor, reference: Tensor, limit: float = _TOLERANCE) -> str:
    share = error.norm() / reference.norm()
    return "" if share <= limit else f"by {share:.2g} of its norm"


def _error_in_fp8(error: Tensor, reference: Tensor) -> str:
    def patch_norms(values: Tensor) -> Tensor:
        return F.avg_pool2d(torch.atleast_2d(values)[None].square(), 8, ceil_mode=True).sqrt()

    wrong = (patch_norms(error) > _PATCH_TOLERANCE * patch_norms(reference)).sum()
    return _error_in_norm(error, reference) or (f"in {wrong} patches of 8 by 8" if wrong else "")


def _step(
    engine: Engine, counts: Sequence[int], bias: bool, delay: bool, routed: bool
) -> dict[str, Tensor]:
    problem, generator = engine.problem, torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0, dtype: torch.dtype = problem.dtype) -> Tensor:
        # Small multiples of a power of two give an exact h, which no clamp can see two ways.
        values = scale * torch.randint(-2, 3, shape, generator=generator, device="cpu")
        if problem.fp8 and len(shape) > 1:  # blocks of different sizes, so that a wrong scale shows
            rows, columns = (torch.arange(size, device="cpu") // BLOCK for size in shape[-2:])
            values *= 2.0 ** ((rows[:, None] + columns) % 3 - 1)
        return values.to(problem.device, dtype)

    random_step = RandomStep(engine, random, bias, Wanted(fc1_factors=True, fc2_factors=True))
    padding = max(_PADDING, math.gcd(*counts))  # aligned counts come in aligned buffers
    shape: tuple[int, ...] = (sum(counts) + padding,)
    choices = torch.tensor(counts, device="cpu")
    if routed:  # the same rows, shuffled into two slots a token, with the padding dropped
        dropped = choices.new_full((padding + shape[0] % 2,), -1)
        choices = torch.cat([torch.repeat_interleave(choices), dropped])
        order = torch.randperm(len(choices), generator=generator, device="cpu")
        choices = choices[order].view(-1, 2)
        shape = choices.shape
    x, dy = (random(shape[0], problem.hidden_size) for _ in range(2))
    probs = random(math.prod(shape), dtype=torch.float32).sigmoid().view(shape)
    choices = choices.to(problem.device)
    results = random_step.run(Batch(x, probs, Routing(choices) if routed else choices), dy, delay)
    return {name: value.cpu().float() for name, value in results.items()}


class RandomStep:
    """An engine's step on random weights, which adds to fp32 gradients that start at random."""

    def __init__(self, engine: Engine, random: Callable, bias: bool, wanted: Wanted) -> None:
        """`random` takes a shape, a `scale` and perhaps a `dtype`."""
        problem, each = engine.problem, functools.partial(random, engine.problem.num_experts)
        shapes = problem.weight_shapes()

        def projections(dtype: torch.dtype) -> list[Projection]:
            draw = functools.partial(each, scale=2**-5, dtype=dtype)
            return [Projection(draw(*shape), draw(shape[0]) if bias else None) for shape in shapes]

        weights, grads, factors = projections(problem.dtype), projections(torch.float32), []
        for (out, in_), rank in zip(shapes, problem.ranks, strict=True):
            if rank:  # At any rank, the update is about as large as the weight.
                factors.append(each(rank, in_, scale=2**-5))
                factors.append(each(out, rank, scale=2 ** -(rank.bit_length() // 2 + 1)))
        self._engine, self._grads = engine, grads
        self._request = Request(Weights(*weights).with_factors(problem.ranks, factors), wanted)
        self._into = Destinations.adding_to(grads)

    def run(self, batch: Batch, dy: Tensor, delay: bool = False) -> dict[str, Tensor]:
        engine, request, into = self._engine, self._request, self._into
        y, saved = step.forward(engine, request, batch)
        dx, dp, wgrad, dfactors = step.backward(engine, request, dy, saved, None if delay else into)
        if wgrad is not None:
            wgrad.run(into)
        (dw1, db1, _), (dw2, db2, _) = self._grads
        results = {"y": y, "dp": dp.view(-1), "dx": dx, "dW2": dw2, "db2": db2}
        names = [f"d{kind}{i}" for i in (1, 2) if engine.problem.ranks[i - 1] for kind in "AB"]
        results |= {"dW1": dw1, "db1": db1} | dict(zip(names, dfactors, strict=True))
        return {name: value for name, value in results.items() if isinstance(value, Tensor)}


def main(request: Path, verdict: Path) -> None:
    torch.set_num_threads(1)  # every rank of the machine may be doing this
    trial, load, problem = pickle.loads(request.read_bytes())
    if problem.device.type == "cuda":
        torch.cuda.set_device(problem.device)
    # Whole or absent, because an empty verdict is a pass.
    replace_file(verdict, trial(load(problem, True)).encode())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
