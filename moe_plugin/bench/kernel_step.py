"""A step on bare kernels, with a lap for each GEMM and no autograd around it."""

import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor

from moe_plugin.backends.engine import Request
from moe_plugin.backends.interface import AnyKernels, ProjectionDestinations, WgradOperands
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.backends.weight_cache import WeightCache
from moe_plugin.bench.timing import Mark
from moe_plugin.bench.workload import Workload

# What each GEMM returns, or which `main_grad`s it adds to.
_WRITES = {
    "fc1_forward": ("h", "a"),
    "fc2_forward": ("y",),
    "fc2_dgrad": ("dh", "a_again", "dp"),
    "fc1_dgrad": ("dx",),
    "fc2_wgrad": ("linear_fc2.weight", "linear_fc2.bias"),
    "fc1_wgrad": ("linear_fc1.weight", "linear_fc1.bias"),
}
GEMMS = tuple(_WRITES)


def kernel_step(
    kernels: AnyKernels,
    work: Workload,
    counts: Tensor,
    mark: Mark,
    only: Collection[str] = GEMMS,
    given: dict[str, Tensor] | None = None,
    cache: WeightCache | None = None,
) -> dict[str, Tensor]:
    """Return what the GEMMs wrote, by name. To run `only` some, pass a whole step's as `given`."""
    laps: Any = _Laps(kernels, mark, only, given or {})
    engine, request = SixGemms("", laps), Request(work.weights, cache=cache)
    _, saved = engine.forward(request, work.x, work.probs, counts)
    engine.backward(request, work.dy, saved, work.destinations)
    return laps.written


class _Laps:
    """Wraps kernels. In FP8, quantising x and dy is a lap of its own."""

    counts_on_device = True

    def __init__(
        self, kernels: AnyKernels, mark: Mark, only: Collection[str], given: dict[str, Tensor]
    ) -> None:
        self._kernels, self._mark, self._only, self._given = kernels, mark, only, given
        self.written: dict[str, Any] = {}

    def group(self, *arguments: Any) -> Any:
        groups = self._kernels.group(*arguments)
        self._mark("plan")
        return groups

    def prepare_rows(self, groups: Any, rows: Tensor, *arguments: bool) -> Any:
        operand = self._kernels.prepare_rows(groups, rows, *arguments)
        if operand is not rows:
            self._mark("quantise")
        return operand

    def __getattr__(self, gemm: str) -> Any:
        if gemm not in _WRITES:
            return getattr(self._kernels, gemm)
        return functools.partial(self._row_gemm, gemm)

    def _row_gemm(self, gemm: str, *arguments: Any) -> Any:
        names = _WRITES[gemm]
        if gemm not in self._only:
            return self._given[names[0]] if len(names) == 1 else map(self._given.get, names)
        result = getattr(self._kernels, gemm)(*arguments)
        self._mark(gemm)
        self.written.update(zip(names, [result] if len(names) == 1 else result, strict=True))
        return result

    def wgrad(self, groups: Any, operands: WgradOperands, into: ProjectionDestinations) -> None:
        if (gemm := operands.gemm) in self._only:
            self._kernels.wgrad(groups, operands, into)
            self._mark(gemm)
            pairs = zip(_WRITES[gemm], into, strict=True)
            self.written |= {name: each.tensors for name, each in pairs if each}
