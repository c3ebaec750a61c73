"""What our own backends implement: the six grouped GEMMs of one step, with their epilogues.

Shapes use R rows sorted by expert, E experts, hidden size H and expert width F. For a row of
expert e with router probability p:

    h = x · W1[e]ᵀ + b1[e]        W1[e] is [2F, H], gate rows first, or [F, H] when ungated
    a = act(h) * p
    y = a · W2[e]ᵀ + p * b2[e]    W2[e] is [H, F]

Rows beyond the sum of the counts are surplus. They may hold anything on the way in, are zero in
y, dx and dp, and are unspecified in h, a and dh. Sums run in fp32 or better and in a fixed order.

In FP8, x, a, dy and dh reach the GEMMs as `GroupedTensor`s, quantised from their values in the
layer's dtype, and each GEMM quantises its weight anew.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from moe_plugin.backends.fp8 import GroupedTensor
from moe_plugin.errors import SettingError, require_choice

# One tensor per expert, indexed by expert: stacked along dimension 0, or held separately.
ExpertTensors = Tensor | tuple[Tensor, ...]

# Each activation's pointwise function, and whether that gates a linear half.
ACTIVATIONS = {
    "swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "quick_geglu": ("quick_gelu", True),
    "gelu": ("gelu", False),
    "squared_relu": ("squared_relu", False),
}
QUICK_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class Activation:
    """`function(h)`, or `function(min(gate, clamp)) * (clip(up, ±clamp) + linear_offset)`."""

    function: str
    gated: bool
    clamp: float | None
    linear_offset: float

    @classmethod
    def named(
        cls, name: str, clamp: float | None = None, linear_offset: float = 0.0
    ) -> "Activation":
        require_choice("activation", name, ACTIVATIONS)
        function, gated = ACTIVATIONS[name]
        if clamp is not None and not (_is_finite_number(clamp) and clamp > 0):
            raise SettingError(f"clamp={clamp!r} is not valid; use a positive number or None.")
        if not _is_finite_number(linear_offset):
            raise SettingError(f"linear_offset={linear_offset!r} is not valid; use a number.")
        if not gated and (clamp is not None or linear_offset):
            setting = f"linear_offset={linear_offset}" if clamp is None else f"clamp={clamp}"
            raise SettingError(
                f"{setting} needs a gated activation, but activation={name!r}; "
                "remove it, or use 'swiglu', 'geglu' or 'quick_geglu'."
            )
        return cls(function, gated, None if clamp is None else float(clamp), float(linear_offset))

    @property
    def name(self) -> str:
        return next(n for n, kind in ACTIVATIONS.items() if kind == (self.function, self.gated))

    @property
    def halves(self) -> int:
        """The width of h, in multiples of F."""
        return 2 if self.gated else 1


def _is_finite_number(value: object) -> bool:
    # math.isfinite cannot take the compiler's symbolic numbers.
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


class Problem(NamedTuple):
    """What a backend is asked to run. Nothing in it depends on R or on the counts."""

    num_experts: int
    hidden_size: int
    ffn_hidden_size: int
    activation: Activation
    dtype: torch.dtype
    device: torch.device
    fp8: str | None = None  # one of `fp8.RECIPES`
    interleave: int | None = None  # gate and up alternate in blocks of so many of fc1's rows

    def weight_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """One expert's, of fc1 and of fc2."""
        hidden, width = self.hidden_size, self.ffn_hidden_size
        return (self.activation.halves * width, hidden), (hidden, width)


def whole_tensors(tensors: ExpertTensors | None) -> tuple[Tensor, ...]:
    """The tensors as they are held, without slicing a stacked one."""
    return (tensors,) if isinstance(tensors, Tensor) else tensors or ()


class Projection(NamedTuple):
    """Every expert's `[out, in]` weight and `[out]` bias."""

    weight: ExpertTensors
    bias: ExpertTensors | None

    def flat(self) -> tuple[Tensor, ...]:
        return whole_tensors(self.weight) + whole_tensors(self.bias)

    def prepared(self, dtype: torch.dtype) -> "Projection":
        """As a GEMM takes it: itself or, under autocast, a copy in the dtype of the rows."""
        if whole_tensors(self.weight)[0].dtype == dtype:
            return self

        def copy(tensors: ExpertTensors) -> Tensor:
            return (tensors if isinstance(tensors, Tensor) else torch.stack(tensors)).to(dtype)

        return Projection(copy(self.weight), None if self.bias is None else copy(self.bias))


class Weights(NamedTuple):
    fc1: Projection
    fc2: Projection

    def flat(self) -> tuple[Tensor, ...]:
        (w1, b1), (w2, b2) = self
        return whole_tensors(w1) + whole_tensors(b1) + whole_tensors(w2) + whole_tensors(b2)


class Destination(NamedTuple):
    """Where a parameter gradient goes. It is rounded to the tensors' dtype once."""

    tensors: ExpertTensors
    accumulate: bool

    def receive(self, stacked: Tensor) -> None:
        sources = [stacked] if isinstance(self.tensors, Tensor) else list(stacked)
        send = torch._foreach_add_ if self.accumulate else torch._foreach_copy_
        send(list(whole_tensors(self.tensors)), sources)


class RowMap(NamedTuple):
    """Which row each of a token's slots has. Both are int32."""

    source: Tensor  # [R]: a row's token. A surplus row has one too
    slots: Tensor  # [T, K]: a slot's row, or -1


class Gathered(NamedTuple):
    """Rows that still lie among the tokens."""

    tokens: Tensor
    row_map: RowMap

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_map.source), self.tokens.shape[1]

    def for_wgrad(self, bias: bool) -> "Gathered":
        return Gathered(self.tokens.detach(), self.row_map)

    def buffers(self) -> list[Tensor]:
        return [self.tokens, *self.row_map]


def tokens_and_source(rows: Tensor | Gathered) -> tuple[Tensor, Tensor | None]:
    """What a GEMM reads, and through which map if any."""
    return (rows, None) if isinstance(rows, Tensor) else (rows.tokens, rows.row_map.source)


class Mover(Protocol):
    fuses_gather: bool  # whether `Gathered` rows are read where they lie

    def gather(self, tokens: Tensor, row_map: RowMap) -> Tensor:
        """Copy each token to its rows. Surplus rows are unspecified."""

    def combine(self, rows: Tensor, row_map: RowMap) -> Tensor:
        """Sum each token's rows, in fp32 and in the order of its slots. Surplus rows are zero."""


class Groups(Protocol):
    """A backend's own description of which rows belong to which expert, as a dataclass."""

    @property
    def counts(self) -> Tensor:
        """A private copy of the counts, from which `Kernels.group` rebuilds the rest."""


G = TypeVar("G", bound=Groups)
R = TypeVar("R", Tensor, GroupedTensor)


class Kernels(Mover, Protocol[G, R]):
    """The kernels for one `Problem`. Row tensors are contiguous, and never written to."""

    counts_on_device: bool

    def group(self, counts: Tensor, num_rows: int) -> G:
        """Divide the rows by `counts` (on any device), clamped so as to stay within the rows."""

    def operand(self, groups: G, rows: Tensor, gradient: bool, wgrad: bool, rowwise: bool) -> R:
        """x or dy as the GEMMs take it: a `wgrad`, and those that read it `rowwise`."""

    def fc1_forward(self, groups: G, x: R, probs: Tensor, fc1: Projection) -> tuple[Tensor, R]:
        """Return h and a."""

    def fc2_forward(self, groups: G, a: R, probs: Tensor, fc2: Projection) -> Tensor:
        """Return y."""

    def fc2_dgrad(
        self, groups: G, dy: R, h: Tensor, probs: Tensor, fc2: Projection
    ) -> tuple[R, R, Tensor]:
        """Return dh, the recomputed a, and dp = ⟨dy · W2[e], act(h)⟩ + ⟨dy, b2[e]⟩."""

    def fc1_dgrad(self, groups: G, dh: R, fc1: Projection) -> Tensor:
        """Return dx."""

    def wgrad(
        self,
        groups: G,
        grad_output: R,
        inputs: R,
        bias_scale: Tensor | None,
        weight: Destination | None,
        bias: Destination | None,
    ) -> None:
        """Send grad_outputᵀ · inputs to `weight` and Σ bias_scale * grad_output to `bias`.

        Both sums run over each expert's own rows, so an empty expert's are zero.
        """


class Unquantised:
    """For `Kernels` whose GEMMs take rows as they are."""

    def operand(self, groups: Groups, rows: Any, *_: bool) -> Any:
        return rows
