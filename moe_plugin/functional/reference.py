"""The experts as a plain loop under PyTorch's autograd, to check a backend on a user's own model.

It works in higher precision than the layer, and holds one expert's tensors at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.activation import QUICK_GELU_SLOPE, Activation
from moe_plugin.backends.interface import ExpertTensors, Weights, whole_tensors
from moe_plugin.backends.interleaving import gate_first
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.torch.mover import listed

# A result's name, the expert that it belongs to (None for a whole tensor), and its value.
Piece = tuple[str, int | None, Tensor]
Linear = Callable[[Tensor, Tensor], Tensor]


def named_parameters(weights: Weights) -> dict[str, ExpertTensors]:
    """Those that exist among W1, b1, A1, B1, W2, b2, A2 and B2. A and B are LoRA's factors."""
    named: dict[str, ExpertTensors] = {}
    for number, projection in enumerate(weights, 1):
        a, b = projection.factors or (None, None)
        each = {"W": projection.weight, "b": projection.bias, "A": a, "B": b}
        named |= {f"{name}{number}": value for name, value in each.items() if value is not None}
    return named


def reference_step(
    batch: Batch,
    weights: Weights,
    dy: Tensor,
    activation: Activation,
    interleave: int | None = None,
    dtype: torch.dtype | None = None,
    linear: Linear = F.linear,
) -> Iterator[Piece]:
    """Yield each expert's "dW1", "db1" and so on, where they are trained, then "y", "dx" and "dp".

    A factor that all experts share has one gradient, which comes last too. The dtype is by
    default the next wider than the weights'. `linear` multiplies rows by a base weight.
    """
    dtype = dtype or (torch.float32 if weights.first.itemsize < 4 else torch.float64)
    parameters = named_parameters(weights)
    shared = {n for n, each in parameters.items() if n[0] in "AB" and each[0].dim() == 1}
    trained = [n for n, each in parameters.items() if whole_tensors(each)[0].requires_grad]
    x, probs = batch.x.detach(), batch.probs.detach()
    sums: dict[str, ExpertTensors] = {"y": x, "dx": x, "dp": probs}
    sums |= {f"d{name}": parameters[name] for name in trained if name in shared}
    totals = {name: torch.zeros_like(whole_tensors(t)[0], dtype=dtype) for name, t in sums.items()}

    for expert, (rows, places) in enumerate(_rows_by_expert(batch, len(weights.fc1.weight))):
        own = {n: each if n in shared else each[expert] for n, each in parameters.items()}
        own |= {"x": x[rows], "p": probs[places]}
        leaves = {name: whole_tensors(each)[0].detach().to(dtype) for name, each in own.items()}
        wanted = {name: leaves[name].requires_grad_() for name in ("x", "p", *trained)}
        with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            y = _one_expert(leaves, activation, interleave, linear)
            dx, dp, *gradients = torch.autograd.grad(y, [*wanted.values()], dy[rows].to(dtype))
        totals["y"].index_add_(0, rows, y.detach())
        totals["dx"].index_add_(0, rows, dx)
        totals["dp"][places] = dp
        for name, gradient in zip(trained, gradients, strict=True):
            if name in shared:
                totals[f"d{name}"] += gradient
            else:
                yield f"d{name}", expert, gradient
    for name, total in totals.items():
        yield name, None, total


def _rows_by_expert(batch: Batch, num_experts: int) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
    """Each expert's rows of x, and where their probabilities are."""
    x, probs, assignment = batch
    if not isinstance(assignment, Routing):
        counts = assignment.tolist()
        for rows in torch.arange(sum(counts), device=x.device).split(counts):
            yield rows, (rows,)
        return
    indices, top_k = assignment.indices, assignment.top_k
    indices = listed(indices, probs, top_k) if top_k else indices
    for expert in range(num_experts):
        tokens, slots = (indices == expert).nonzero().unbind(1)
        yield tokens, (tokens, torch.full_like(slots, expert) if top_k else slots)


def _one_expert(
    given: dict[str, Tensor], activation: Activation, interleave: int | None, linear: Linear
) -> Tensor:
    def project(rows: Tensor, number: int, bias_scale: Tensor | int) -> Tensor:
        bias, a, b = (given.get(f"{name}{number}") for name in "bAB")
        result = linear(rows, given[f"W{number}"])
        if a is not None and b is not None:
            result = result + rows @ a.T @ b.T
        return result if bias is None else result + bias_scale * bias

    h, p = project(given["x"], 1, 1), given["p"][:, None]
    h = gate_first(h, interleave, axis=1) if interleave else h
    return project(activate(h, activation) * p, 2, p)


def activate(h: Tensor, activation: Activation) -> Tensor:
    def capped(z: Tensor, cap: float | None) -> Tensor:
        return z if cap is None else cap * torch.tanh(z / cap)

    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "silu": F.silu,
        "gelu": F.gelu,
        "tanh_gelu": lambda z: F.gelu(z, approximate="tanh"),
        "quick_gelu": lambda z: z * torch.sigmoid(QUICK_GELU_SLOPE * z),
        "situ": lambda z: capped(z, activation.gate_softcap) * torch.sigmoid(z),
        "squared_relu": lambda z: F.relu(z) ** 2,
    }
    function, limit = functions[activation.function], activation.clamp
    if not activation.gated:
        return function(h)
    gate, up = h.chunk(2, dim=1)
    gate = function(gate.clamp(max=limit) if limit and not activation.post_clamp else gate)
    gate = gate.clamp(max=limit) if activation.post_clamp else gate
    up = capped(up.clamp(-limit, limit) if limit else up, activation.up_softcap)
    return gate * (up + activation.linear_offset if activation.linear_offset else up)


class Difference(NamedTuple):
    """The norms of a result's error and of its reference, for each expert or for each row."""

    errors: Tensor
    norms: Tensor

    @property
    def overall(self) -> float:
        """The relative error in the Frobenius norm."""
        error = self.errors.norm()
        return float(error / self.norms.norm() if error else error)

    @property
    def worst_part(self) -> float:
        """The same for the worst expert or row. A small one is measured against an average one."""
        if not self.errors.any():
            return 0.0
        return float((self.errors / self.norms.clamp(min=self.norms.square().mean().sqrt())).max())


def differences(
    reference: Iterable[Piece], *results: Mapping[str, ExpertTensors]
) -> list[dict[str, Difference]]:
    """Compare each set of results with the reference, in one pass. A name may be absent."""
    parts: list[dict[str, list[Tensor]]] = [defaultdict(list) for _ in results]
    for name, expert, wanted in reference:
        lengths = (1, wanted.numel()) if expert is not None else (len(wanted), wanted[:1].numel())
        for result, found in zip(results, parts, strict=True):
            if name in result:
                actual = result[name] if expert is None else result[name][expert]
                error = whole_tensors(actual)[0].detach().view_as(wanted) - wanted
                norms = [each.reshape(lengths).norm(dim=1).double() for each in (error, wanted)]
                found[name].append(torch.stack(norms))
    return [
        {name: Difference(*torch.cat(norms, dim=1).cpu()) for name, norms in found.items()}
        for found in parts
    ]
