"""FP8 weights that are quantised once for all the micro-batches of a step.

Megatron's optimizer and its gathers write weights with no trace, so nothing is kept unless someone
has promised that they will stay as they are. Whatever casts doubt on that ends the promise.
"""

import functools
import weakref
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from moe_plugin.backends.engine import Engine
from moe_plugin.backends.fp8 import Blocks
from moe_plugin.backends.interface import Projection, whole_tensors
from moe_plugin.backends.six_gemms import SixGemms

_promised: "weakref.WeakSet[WeightCache]" = weakref.WeakSet()


class WeightCache:
    """One layer's. Its engines are shared with other layers, and so cannot keep anything."""

    def __init__(self) -> None:
        self.promise: object | None = None
        self.kept: dict[str, tuple[object, Blocks]] = {}  # by GEMM, each with its stamp

    def start(self) -> None:
        _end_at_optimizer_steps()
        _promised.add(self)
        self.kept.clear()
        self.promise = object()

    def end(self) -> None:
        _promised.discard(self)
        self.kept.clear()
        self.promise = None

    def around(self, engine: Engine) -> Engine:
        applies = self.promise and engine.problem.fp8 and isinstance(engine, SixGemms)
        return Cached(engine, self) if applies else engine  # type: ignore[arg-type]


@functools.cache
def _end_at_optimizer_steps() -> None:
    """Any optimizer's: Megatron's hold copies of the parameters, so whose is not known."""

    def end_all(*_: Any) -> None:
        for cache in [*_promised]:
            cache.end()

    register_optimizer_step_pre_hook(end_all)


class Cached(SixGemms):
    def __init__(self, engine: SixGemms, cache: WeightCache) -> None:
        super().__init__(engine.name, engine.problem, engine.kernels)
        self._cache, self._kept = cache, cache.kept

    def weights_for(self, gemm: str, projection: Projection) -> Projection:
        if self._cache.promise is None:  # it has ended since forward
            return super().weights_for(gemm, projection)
        return self._with(self.refreshed(gemm, projection), gemm, projection)

    def refreshed(self, gemm: str, projection: Projection, into: Blocks | None = None) -> Blocks:
        # A change that does leave a trace is noticed, whatever was promised.
        tensors = whole_tensors(projection.weight)
        traces = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
        stamp = self._cache.promise, self.problem, self.name, traces
        if self._cache.promise is None or self._kept.get(gemm, [None])[0] != stamp:
            kernels: Any = self.kernels
            halves = self.problem.activation.halves if gemm.startswith("fc1") else 1
            prepared = super().weights_for(gemm, Projection(projection.weight, None))
            blocks = kernels.quantised_weights(prepared, halves, gemm.endswith("dgrad"), into)
            self._kept[gemm] = stamp, blocks
        return self._kept[gemm][1]

    def _with(self, blocks: Any, gemm: str, projection: Projection) -> Projection:
        if (bias := projection.bias) is not None:  # which is cast and reordered as a weight is
            bias = super().weights_for(gemm, Projection(bias, None)).weight
        return Projection(blocks, bias)


class Pinned(Cached):
    """For CUDA graphs, which read the same buffers always. Call `refill` before each replay."""

    def __init__(self, engine: SixGemms, cache: WeightCache) -> None:
        super().__init__(engine, cache)
        self._kept = {}

    def weights_for(self, gemm: str, projection: Projection) -> Projection:
        return self._with(self._kept[gemm][1], gemm, projection)

    def refill(self, stage: str, fc1: Projection, fc2: Projection) -> None:
        """`stage` is "forward" or "dgrad"."""
        for gemm, projection in ((f"fc1_{stage}", fc1), (f"fc2_{stage}", fc2)):
            self.refreshed(gemm, projection, self._kept.get(gemm, (None, None))[1])
