"""`routed_experts`: the layer as a function, for weights that someone else's module owns."""

import functools

from torch import Tensor

from moe_plugin.backends import BACKEND_CHOICES, Needs
from moe_plugin.backends.activation import Activation, Softcaps
from moe_plugin.backends.interface import Projection, Weights
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.errors import require_choice
from moe_plugin.functional import experts
from moe_plugin.functional.choice import EngineChoice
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
) -> Tensor:
    """`GroupedMLP.routed`, over these parameters. The options are `GroupedMLP`'s.

    Args:
        tokens: `[T, H]`.
        indices: `[T, K]` experts. -1 is a dropped slot.
        weights: `[T, K]` router probabilities.
        w1: `[E, 2F, H]` with the gate's rows first, or `[E, F, H]` for an ungated activation.
        w2: `[E, H, F]`.
        b1: `[E, 2F]` or `[E, F]`. Give both biases, or neither.
        b2: `[E, H]`.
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
    choice = EngineChoice(backend, (*w2.shape,), function, Needs(bias=b1 is not None))
    batch = Batch(tokens, weights, Routing(indices))
    parameters = Weights(Projection(w1, b1), Projection(w2, b2))
    if not prefers_op(parameters):
        return _eagerly(choice, batch, parameters)
    obstacle = MAIN_GRAD.obstacle_to_tracing(parameters)
    return through_op(choice, batch, parameters, obstacle, functools.partial(_eagerly, choice))


def _eagerly(choice: EngineChoice, batch: Batch, parameters: Weights) -> Tensor:
    return experts(choice.engine_for(parameters.first), batch, parameters, MAIN_GRAD)
