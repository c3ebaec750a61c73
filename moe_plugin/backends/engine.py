"""`Engine`: all that the code above the backends knows of them."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import QuantisedTensor
from moe_plugin.backends.interface import (
    AnyKernels,
    Destination,
    Mover,
    Problem,
    Projection,
    ProjectionDestinations,
    Weights,
)
from moe_plugin.backends.rows import Gathered, GroupedTensor, RowMap, Rows, buffers_of
from moe_plugin.backends.weight_cache import WeightSource
from moe_plugin.errors import SettingError


class Wanted(NamedTuple):
    """The gradients that a call is for, so that forward keeps nothing for the others."""

    backward: bool = True  # whether a backward pass can follow at all, which always gives dp
    dx: bool = True
    fc1: bool = True
    fc2: bool = True
    fc1_factors: bool = False
    fc2_factors: bool = False

    @property
    def reads_x(self) -> bool:
        return self.fc1 or self.fc1_factors


class Request(NamedTuple):
    """What one call's forward and backward have in common, apart from the activations."""

    weights: Weights
    wanted: Wanted = Wanted()
    cache: WeightSource | None = None


class Destinations(NamedTuple):
    fc1: ProjectionDestinations = ProjectionDestinations()
    fc2: ProjectionDestinations = ProjectionDestinations()

    @staticmethod
    def adding_to(sums: Iterable[Projection]) -> "Destinations":
        each = ([t if t is None else Destination(t, True) for t in p.parameters()] for p in sums)
        return Destinations(*(ProjectionDestinations(*pair) for pair in each))


class Saved(NamedTuple):
    """What forward keeps for backward.

    Offloading and recomputation replace the tensors, perhaps with those of other counts.
    """

    counts: Tensor
    probs: Tensor  # one for each row
    h: Tensor | None  # None if the engine keeps it among its own
    x: Rows | None  # None if nothing of fc1 is trained. In FP8, only the wgrad's copy.
    row_map: RowMap | None = None  # if the call was routed
    indices: Tensor | None = None  # each slot's expert, if it was routed by a map
    own: Sequence[Tensor] = ()  # further tensors, which only the engine understands
    memo: object = None  # the engine's state, which holds no activation

    def tensors(self) -> list[Tensor]:
        optional = (*buffers_of(self.h), *buffers_of(self.x), *(self.row_map or ()))
        return [self.counts, self.probs, *optional, *buffers_of(self.indices), *self.own]

    def outline(self) -> "SavedOutline":
        x_form = None if self.x is None else type(self.x)
        is_routed, has_indices = self.row_map is not None, self.indices is not None
        return SavedOutline(self.h is not None, x_form, is_routed, has_indices, self.memo)


class SavedOutline(NamedTuple):
    """A `Saved` without its tensors, which autograd holds in the meantime."""

    has_h: bool
    x_form: type[Rows] | None
    is_routed: bool
    has_indices: bool
    memo: object

    def filled(self, tensors: Sequence[Tensor]) -> Saved:
        remaining = iter(tensors)
        take = remaining.__next__
        counts, probs, h = take(), take(), take() if self.has_h else None
        x: Rows | None = None
        if self.x_form is Gathered:
            x = Gathered(take(), RowMap(take(), take()))
        elif self.x_form is GroupedTensor:
            x = GroupedTensor(take(), None, QuantisedTensor(take(), take()), None)
        elif self.x_form is not None:
            x = take()
        row_map = RowMap(take(), take()) if self.is_routed else None
        indices = take() if self.has_indices else None
        return Saved(counts, probs, h, x, row_map, indices, [*remaining], self.memo)


class PendingWgrad(Protocol):
    """One micro-batch's two wgrads, ready to run."""

    def operands(self) -> list[Tensor]:
        """Every buffer that they read. The first is on the device that they run on."""

    def run(self, into: Destinations) -> None: ...


class Dgrads(NamedTuple):
    dx: Tensor | None
    dp: Tensor
    wgrad: PendingWgrad | None  # unless it has run
    factors: tuple[Tensor | None, ...] = ()  # the gradients of `Weights.flat_factors()`


class Engine(Protocol):
    """Runs one `Problem` over anyone's weights. Equal layers share one, so it keeps no state."""

    name: str  # the backend's
    problem: Problem
    mover: Mover
    kernels: AnyKernels | None  # if it is our six GEMMs, for those who time them one by one
    counts_on_device: bool  # or else counts that are there cost a synchronisation
    capturable: bool  # by a CUDA graph
    deterministic: bool
    traceable: bool  # Its backward needs only h and forward's arguments, as a custom op's must.

    def forward(
        self, request: Request, x: Tensor | Gathered, probs: Tensor, counts: Tensor
    ) -> tuple[Tensor, Saved]:
        """Return y, with a row for each of x's."""

    def backward(
        self, request: Request, dy: Tensor | Gathered, saved: Saved, into: Destinations | None
    ) -> Dgrads:
        """The wgrads run now or, if they have no destinations yet, are returned."""

    def release(self, first_weight: Tensor) -> None:
        """Let go of any memory of the weights that begin with this one: they are about to move."""
        return  # Most engines hold none.


def sorted_copy(mover: Mover, rows: Tensor | Gathered) -> Tensor:
    return rows if isinstance(rows, Tensor) else mover.gather(*rows)


def check_counts(counts: list[int], num_rows: int) -> None:
    """For counts that the host has read. Kernels assert the same of those on the device."""
    if (least := min(counts)) < 0:
        raise ValueError(
            f"tokens_per_expert[{counts.index(least)}] is {least}; counts cannot be negative. "
            "Use 0 for an expert with no tokens."
        )
    if sum(counts) > num_rows:
        raise ValueError(
            f"tokens_per_expert sums to {sum(counts)} but x has {num_rows} rows; "
            "pass counts (not offsets) that sum to at most the number of rows."
        )


def require_capturable(engine: Engine) -> None:
    if not engine.capturable:
        raise SettingError(
            f"The {engine.name!r} backend reads the counts on the host, so it cannot be captured; "
            "use backend='cuda' or 'triton' on a GPU, or keep the experts out of the CUDA graph."
        )


def determinism_is_asked_for() -> bool:
    """By PyTorch's switch or by Transformer Engine's."""
    return os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0" or (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
