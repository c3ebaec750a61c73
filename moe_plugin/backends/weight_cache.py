"""FP8 weights that are quantised once for all the micro-batches of a step."""

from typing import Protocol

from moe_plugin.backends.fp8 import QuantisedTensor
from moe_plugin.backends.interface import AnyKernels, ExpertTensors, WeightUse, whole_tensors


class WeightSource(Protocol):
    """Answers in the place of `Kernels.prepare_weight`."""

    def prepared(
        self, kernels: AnyKernels, weight: ExpertTensors, use: WeightUse
    ) -> QuantisedTensor: ...


class WeightCache:
    """One layer's. Its engine is shared with other layers, and so cannot keep anything.

    Fused optimizers and Megatron's gathers write weights without a trace. So the cache is used only
    between `start`, which promises that the weights stay as they are, and `end`.
    """

    def __init__(self) -> None:
        self.promise: object | None = None
        self.kept: dict[WeightUse, tuple[object, QuantisedTensor]] = {}  # each with its stamp

    def start(self) -> None:
        self.kept.clear()
        self.promise = object()

    def end(self) -> None:
        self.kept.clear()
        self.promise = None

    def prepared(
        self, kernels: AnyKernels, weight: ExpertTensors, use: WeightUse
    ) -> QuantisedTensor:
        if (stamp := self.stamp(kernels, weight)) is None:
            return kernels.prepare_weight(weight, use)
        kept = self.kept.get(use)
        if kept is None or kept[0] != stamp:
            kept = self.kept[use] = stamp, kernels.prepare_weight(weight, use)
        return kept[1]

    def stamp(self, kernels: AnyKernels, weight: ExpertTensors) -> object | None:
        """Stays equal for as long as a quantised copy is good. It is None if none can be trusted.

        A change that PyTorch can see is noticed, whatever was promised.
        """
        if self.promise is None:
            return None
        tensors = whole_tensors(weight)
        traces = [
            (each.data_ptr(), 0 if each.is_inference() else each._version) for each in tensors
        ]
        return self.promise, kernels, traces
