"""`Engine`: all that the code above the backends knows of them."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moe_plugin.backends.interface import Destination, Mover, Problem, Weights
from moe_plugin.errors import SettingError

# For fc1 and then fc2, where the weight's gradient goes and where the bias's. None is nowhere.
Destinations = Sequence[Sequence[Destination | None]]


class Wanted(NamedTuple):
    """The gradients that a call is for, so that forward keeps nothing for the others."""

    backward: bool = True  # whether a backward pass can follow at all. It always gives dp
    dx: bool = True
    fc1: bool = True
    fc2: bool = True


class PendingWgrad(Protocol):
    """One micro-batch's two wgrads, ready to run."""

    def operands(self) -> list[Tensor]:
        """Every buffer that they read. The first is on the device that they run on."""

    def run(self, into: Destinations) -> None: ...


class Engine(Protocol):
    """Runs one `Problem` over anyone's weights. Equal layers share one, so it keeps no state."""

    name: str  # the backend's
    problem: Problem
    counts_on_device: bool  # or else counts that are there cost a synchronisation
    capturable: bool  # by a CUDA graph
    deterministic: bool
    mover: Mover  # for routing around it
    takes_gathered: bool  # x and dy, or else they are copied for it

    def forward(
        self, x: Tensor, probs: Tensor, counts: Tensor, weights: Weights, wanted: Wanted
    ) -> tuple[Tensor, Sequence[Tensor], Any]:
        """Return y, the tensors to save, and a small memo for `backward`."""

    def backward(
        self, memo: Any, dy: Tensor, saved: Sequence[Tensor], into: Destinations | None
    ) -> tuple[Tensor | None, Tensor, PendingWgrad | None]:
        """Return dx and dp. The wgrads run now or, with no destinations yet, are returned too.

        Offloading and recomputation replace `saved`, perhaps with the tensors of other counts.
        """

    def release(self, first_weight: Tensor) -> None:
        """Let go of the memory of the weights that begin with this one: they are about to move."""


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
