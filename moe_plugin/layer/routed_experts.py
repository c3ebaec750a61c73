"""`routed_experts`: the layer as a function, for weights that someone else's module owns."""

import functools
from collections.abc import Sequence

from torch import Tensor

from moe_plugin.backends import BACKEND_CHOICES, Needs
from moe_plugin.backends.activation import Activation, Softcaps
from moe_plugin.backends.interface import Factors, Projection, Weights
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.errors import require_choice
from moe_plugin.functional import experts
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.functional.inputs import dtype_source
from moe_plugin.functional.tracing import prefers_op, through_op
from moe_plugin.layer.main_grad import MAIN_GRAD


def routed_experts(
    tokens: Tensor,
    indices: Tensor,
    weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    activation: str = "swiglu",
    clamp: float | None = None,
    linear_offset: float = 0.0,
    softcaps: Softcaps | None = None,
    backend: str = "auto",
    lora: tuple[tuple[Tensor, Tensor] | None, tuple[Tensor, Tensor] | None] | None = None,
) -> Tensor:
    """Run each token on its experts, and return the weighted sums, `[T, H]`.

    This is `GroupedMLP.routed` for weights that you own, and the activation's arguments and
    `backend` are the same as there. T tokens of width H each choose K of E experts of width F.

    Args:
        tokens: `[T, H]`, in any order.
        indices: `[T, K]`, the experts that each token chose. -1 drops a choice.
        weights: `[T, K]`, the router probabilities.
        w1: The first projection. It is `[E, 2F, H]` with the gate's rows first, or `[E, F, H]` for
            an ungated activation.
        w2: The second projection, `[E, H, F]`.
        b1: The first bias, `[E, 2F]` or `[E, F]`. Pass both biases or neither.
        b2: The second bias, `[E, H]`.
        lora: Low-rank factors `(A, B)` for `w1` and for `w2`, or None for either. The result is
            that of the weight `W + B @ A`, so multiply one factor by LoRA's scale. A is
            `[E, rank, in]` and B is `[E, out, rank]`; leave out E if the experts share a factor.
    """
    require_choice("backend", backend, BACKEND_CHOICES)
    if w1.dim() != 3 or w2.dim() != 3:
        raise ValueError(
            f"w1 has shape {tuple(w1.shape)} and w2 {tuple(w2.shape)}; pass each as "
            "[experts, out, in]."
        )
    if (b1 is None) != (b2 is None):
        raise ValueError("One of b1 and b2 is None; pass zeros for it, or neither.")
    function = Activation.named(activation, clamp, linear_offset, softcaps)
    batch = Batch(tokens, weights, Routing(indices))
    factors1, factors2 = (None, None) if lora is None else _as_factors(lora)
    parameters = Weights(Projection(w1, b1, factors1), Projection(w2, b2, factors2))
    needs = Needs(bias=b1 is not None)
    choice = EngineChoice(backend, (*w2.shape,), function, needs, ranks=parameters.ranks)
    return run_experts(choice, batch, parameters)


def run_experts(choice: EngineChoice, batch: Batch, parameters: Weights) -> Tensor:
    """For the package's own integrations, whose weights may be in any order or `Storage`."""
    if not prefers_op(parameters):
        return _eagerly(choice, batch, parameters)
    obstacle = MAIN_GRAD.obstacle_to_tracing(parameters)
    return through_op(choice, batch, parameters, obstacle, functools.partial(_eagerly, choice))


def _as_factors(lora: Sequence[Sequence[Tensor] | None]) -> list[Factors | None]:
    """Their shapes are checked against the weights' later."""

    def is_pair(value: object) -> bool:
        return isinstance(value, tuple | list) and len(value) == 2

    if not is_pair(lora) or not all(each is None or is_pair(each) for each in lora):
        raise TypeError(
            "lora is not two pairs; pass ((A1, B1), (A2, B2)), with None in place of a pair for a "
            "projection that has no factors."
        )
    for factor in (*(lora[0] or ()), *(lora[1] or ())):
        if not isinstance(factor, Tensor) or factor.dim() < 2 or 0 in factor.shape:
            found = tuple(factor.shape) if isinstance(factor, Tensor) else type(factor).__name__
            raise ValueError(
                f"lora has a factor of {found}; pass A as [experts, rank, in] and B as "
                "[experts, out, rank], with a rank of at least 1."
            )
    return [None if each is None else Factors(*each) for each in lora]


def _eagerly(choice: EngineChoice, batch: Batch, parameters: Weights) -> Tensor:
    engine = choice.engine_for(dtype_source(batch, parameters))
    return experts(engine, batch, parameters, MAIN_GRAD)
