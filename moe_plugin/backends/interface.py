"""What our own backends implement: the six grouped GEMMs of one step, with their epilogues.

Shapes use R rows sorted by expert, E experts, hidden size H and expert width F. For a row of
expert e with router probability p:

    h = x · W1[e]ᵀ + b1[e]        W1[e] is [2F, H], gate rows first, or [F, H] when ungated
    a = act(h) * p
    y = a · W2[e]ᵀ + p * b2[e]    W2[e] is [H, F]

A dgrad computes the gradient of a GEMM's input, and a wgrad that of its weight and bias.

Rows beyond the sum of the counts are padding. They may hold anything on the way in, are zero in
y, dx and dp, and are unspecified in h, a and dh. Sums run in fp32 or better and in a fixed order.
"""

import enum
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from typing_extensions import TypeVar

from moe_plugin.backends.activation import Activation  # Older pickles look for it here.
from moe_plugin.backends.fp8 import QuantisedTensor, Recipe
from moe_plugin.backends.rows import Gathered, GroupedTensor, Routing, RowMap, Sorted
from moe_plugin.backends.storage import Layout, Storage, StoredWeight

# One tensor per expert, indexed by expert: stacked along dimension 0, or held separately.
ExpertTensors = Tensor | tuple[Tensor, ...]


class Problem(NamedTuple):
    """What a backend is asked to run. Nothing in it depends on R or on the counts."""

    num_experts: int
    hidden_size: int
    ffn_hidden_size: int
    activation: Activation
    dtype: torch.dtype
    device: torch.device
    fp8: Recipe | None = None
    interleave: int | None = None  # Gate and up alternate in blocks of this many of fc1's rows.
    ranks: tuple[int, int] = (0, 0)  # of fc1's and of fc2's `Factors`, or 0 for none
    storage: Storage | None = None  # of weights that must be decoded for each GEMM

    def weight_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """One expert's, of fc1 and of fc2."""
        hidden, width = self.hidden_size, self.ffn_hidden_size
        return (self.activation.halves * width, hidden), (hidden, width)

    def layout(self, is_fc1: bool) -> Layout:
        assert self.storage is not None
        fc1, fc2 = self.weight_shapes()
        if is_fc1:
            return self.storage.layout(*fc1, self.activation.halves, self.interleave)
        return self.storage.layout(*fc2)


class WeightUse(enum.Enum):
    """The four GEMMs that read a weight."""

    FC1_FORWARD = (True, False)
    FC2_FORWARD = (False, False)
    FC2_DGRAD = (False, True)
    FC1_DGRAD = (True, True)

    def __init__(self, is_fc1: bool, is_dgrad: bool) -> None:
        self.is_fc1, self.is_dgrad = is_fc1, is_dgrad


def whole_tensors(tensors: ExpertTensors | None) -> tuple[Tensor, ...]:
    """The tensors as they are held, without slicing a stacked one."""
    # `isinstance` is slow for `Tensor`, which has a metaclass.
    return tensors if isinstance(tensors, tuple) else () if tensors is None else (tensors,)


def stacked(tensors: ExpertTensors) -> Tensor:
    return tensors if isinstance(tensors, Tensor) else torch.stack(tensors)


W = TypeVar("W", bound=ExpertTensors | QuantisedTensor | StoredWeight, default=ExpertTensors)


class Factors(NamedTuple):
    """LoRA's, which make a weight act as W + B·A. One that all experts share has no E axis."""

    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


class LowRankTerm(NamedTuple):
    """A second pair of operands, whose product a GEMM adds to its sum before the epilogue."""

    rows: Tensor  # [R, r]
    factor: Tensor  # oriented as the weight is: [E, out, r] in forward, and [E, r, in] in a dgrad


class Projection(NamedTuple):
    """Every expert's `[out, in]` weight and `[out]` bias."""

    weight: ExpertTensors
    bias: ExpertTensors | None
    factors: Factors | None = None  # Their gradients always go to autograd.

    def parameters(self) -> tuple[ExpertTensors, ExpertTensors | None]:
        return self.weight, self.bias

    def flat(self) -> tuple[Tensor, ...]:
        weights = whole_tensors(self.weight)
        return weights if self.bias is None else weights + whole_tensors(self.bias)


class Prepared(NamedTuple, Generic[W]):
    """A projection as one GEMM reads it. The fc1 dgrad has no bias."""

    weight: W
    bias: ExpertTensors | None = None
    term: LowRankTerm | None = None  # if the problem has a rank for this projection


class Weights(NamedTuple):
    fc1: Projection
    fc2: Projection

    @property
    def first(self) -> Tensor:
        """Every other has the same device and, unless the weights are packed, the same dtype."""
        return weight[0] if isinstance(weight := self.fc1.weight, tuple) else weight

    def flat(self) -> tuple[Tensor, ...]:
        """The weights and biases."""
        (w1, b1, _), (w2, b2, _) = self
        if b1 is None and not (isinstance(w1, tuple) or isinstance(w2, tuple)):
            return w1, w2
        return (*whole_tensors(w1), *whole_tensors(b1), *whole_tensors(w2), *whole_tensors(b2))

    @property
    def ranks(self) -> tuple[int, int]:
        fc1, fc2 = self.fc1.factors, self.fc2.factors
        return 0 if fc1 is None else fc1.rank, 0 if fc2 is None else fc2.rank

    def flat_factors(self) -> tuple[Tensor, ...]:
        return (*(self.fc1.factors or ()), *(self.fc2.factors or ()))

    def with_factors(self, ranks: tuple[int, int], flat: Sequence[Tensor]) -> "Weights":
        """Undoes `flat_factors`."""
        return Weights(
            self.fc1._replace(factors=Factors(*flat[:2]) if ranks[0] else None),
            self.fc2._replace(factors=Factors(*flat[-2:]) if ranks[1] else None),
        )


class Destination(NamedTuple):
    """Where a parameter gradient goes. It is rounded to the tensors' dtype once."""

    tensors: ExpertTensors
    accumulate: bool

    def receive(self, gradient: Tensor) -> None:
        sources = [gradient] if isinstance(self.tensors, Tensor) else list(gradient)
        send = torch._foreach_add_ if self.accumulate else torch._foreach_copy_
        send(list(whole_tensors(self.tensors)), sources)


class ProjectionDestinations(NamedTuple):
    """None stands for a gradient that nobody wants."""

    weight: Destination | None = None
    bias: Destination | None = None

    @property
    def adds(self) -> tuple[bool, bool]:
        """Whether each is added to. One that is absent counts as such, as it stays unchanged."""
        weight, bias = self
        return weight is None or weight.accumulate, bias is None or bias.accumulate


class Mover(Protocol):
    """Moves rows between the order of the tokens and the order of the experts."""

    fuses_gather: bool  # whether the GEMMs read `Gathered` rows where they lie

    def sort(self, routing: Routing, probs: Tensor | None, num_experts: int) -> Sorted:
        """Sort the slots by expert, stably. Bad routing fails a device-side assertion.

        A map's marks fill a token's slots in the order of the experts. Those with a probability of
        zero come last, as far as there is room: a chosen probability can underflow, and padding to
        capacity marks more than K experts.
        """

    def unsort(
        self, values: Tensor, row_map: RowMap, indices: Tensor | None, num_experts: int
    ) -> Tensor:
        """Put each row's value where `sort` found its probability, with zeros elsewhere."""

    def gather(self, tokens: Tensor, row_map: RowMap) -> Tensor:
        """Copy each token to its rows. Padding rows are unspecified."""

    def combine(self, rows: Tensor, row_map: RowMap) -> Tensor:
        """Sum each token's rows, in fp32 and in the order of its slots. Padding rows are zero."""


class Groups(Protocol):
    """A backend's own description of which rows belong to which expert, as a dataclass."""

    @property
    def counts(self) -> Tensor:
        """A private copy of the counts, from which `Kernels.group` rebuilds the rest."""


G = TypeVar("G", bound=Groups)
R = TypeVar("R", bound=Tensor | Gathered | GroupedTensor)


class WgradOperands(NamedTuple, Generic[R]):
    gemm: str  # "fc1_wgrad", "fc2_wgrad" or LoRA's "narrow_wgrad"
    grad_output: R
    inputs: R
    bias_scale: Tensor | None = None


class Kernels(Mover, Protocol[G, R, W]):
    """The kernels for one `Problem`, with their own types of groups, rows and weights.

    Row tensors are contiguous, and never written to. In FP8, x, a, dy and dh reach the GEMMs as
    `GroupedTensor`s, quantised from their values in the layer's dtype.
    """

    problem: Problem
    counts_on_device: bool
    transposes_wgrad: bool  # whether `wgrad` can write a stack of transposed matrices directly

    @property
    def tiles(self) -> object:
        """What selects the compiled code, besides the problem."""

    def resized(self, problem: Problem, num_sms: int) -> Self:
        """New kernels with the same tiles, for a problem of other sizes and for that many SMs."""

    def group(self, counts: Tensor, num_rows: int) -> G:
        """Divide the rows by `counts`, which may be on any device.

        Counts that are negative or exceed the rows raise an error or a device-side assertion, and
        no kernel leaves its buffers.
        """

    def prepare_rows(
        self, groups: G, rows: Tensor | Gathered, gradient: bool, wgrad: bool, rowwise: bool
    ) -> R:
        """x or dy as the GEMMs take it: a `wgrad`, and those that read it `rowwise`."""

    def prepare_weight(self, weight: ExpertTensors, use: WeightUse, into: W | None = None) -> W:
        """The weight as this GEMM takes it. A quantised one may reuse the memory `into`."""

    def fc1_forward(self, groups: G, x: R, probs: Tensor, fc1: Prepared[W]) -> tuple[Tensor, R]:
        """Return h and a."""

    def fc2_forward(self, groups: G, a: R, probs: Tensor, fc2: Prepared[W]) -> Tensor:
        """Return y."""

    def fc2_dgrad(
        self, groups: G, dy: R, h: Tensor, probs: Tensor, fc2: Prepared[W]
    ) -> tuple[R, R, Tensor]:
        """Return dh, the recomputed a, and dp = ⟨dy · W2[e], act(h)⟩ + ⟨dy, b2[e]⟩."""

    def fc1_dgrad(self, groups: G, dh: R, fc1: Prepared[W]) -> Tensor:
        """Return dx."""

    def wgrad(self, groups: G, operands: WgradOperands[R], into: ProjectionDestinations) -> None:
        """Send grad_outputᵀ · inputs to the weight, and Σ bias_scale * grad_output to the bias.

        Both sums run over each expert's own rows, so an empty expert's are zero.
        """


# For code that only passes a backend's groups, rows and weights from one kernel to the next.
AnyKernels = Kernels[Any, Any, Any]
