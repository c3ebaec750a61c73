"""One shape's random weights and rows, which every contestant gets, and the check of results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from moe_plugin.backends.engine import Destinations
from moe_plugin.backends.interface import Projection, Weights
from moe_plugin.bench.results import FP8_SUFFIX
from moe_plugin.bench.shapes import Shape
from moe_plugin.bench.worker import largest_of_ranks
from moe_plugin.layer.grouped_mlp import GroupedMLP

# Two right implementations differ by up to a third of this, and a wrong one by far more.
TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.005, torch.float32: 1e-4}
FP8_TOLERANCE = 0.15  # the recipe itself is 0.06 to 0.1 from unquantised results


class Counts(NamedTuple):
    name: str
    host: Tensor
    device: Tensor


class Workload:
    """All contestants read `weights`. Their gradients are checked in the fp32 `main_grads`."""

    fp32_router = True
    top_k: int | None = None
    _is_collecting = False

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        fp8: str | None = None,
        layout: str = "stacked",
        seed: int = 0,
    ) -> None:
        """`fp8` and `layout` are for our contestants. The weights here are always stacked."""
        self.shape, self.dtype, self.device = shape, dtype, device
        self.fp8, self.layout = fp8, layout
        self.problem = shape.problem(dtype, device)
        forbid_tf32(dtype)
        torch.manual_seed(seed)
        self.layer = build_layer(shape, "torch", dtype, device)
        self.parameters: dict[str, Tensor] = dict(self.layer.named_parameters())
        self.main_grads: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            self.main_grads[name] = torch.zeros_like(parameter, dtype=torch.float32)
            parameter.main_grad = self.main_grads[name]  # type: ignore[attr-defined]
        # The same as an engine takes them, outside autograd.
        linears = [(f"{name}.weight", f"{name}.bias") for name in ("linear_fc1", "linear_fc2")]
        values, sums = (
            [Projection(*map(cast(Any, tensors).get, names)) for names in linears]
            for tensors in (self.layer.state_dict(), self.main_grads)
        )
        self.weights, self.destinations = Weights(*values), Destinations.adding_to(sums)
        self.x = torch.randn(shape.rows, shape.hidden_size, dtype=dtype, device=device)
        self.dy = torch.randn_like(self.x)
        self.probs = torch.rand(shape.rows, device=device)
        self.balanced = self.counts("balanced", shape.counts(skewed=False))
        self.skewed = self.counts("skewed", shape.counts(skewed=True))

    def counts(self, name: str, counts: Tensor) -> Counts:
        return Counts(name, counts.cpu(), counts.to(self.device))

    def tolerance_for(self, contestant: str) -> float:
        return FP8_TOLERANCE if contestant.endswith(FP8_SUFFIX) else TOLERANCES[self.dtype]

    def zero_grads(self) -> None:
        for grad in self.main_grads.values():
            grad.zero_()

    @contextlib.contextmanager
    def collecting_grads(self) -> Iterator[None]:
        """`main_grads` gets the gradients of the step inside, wherever its contestant puts them."""
        self.zero_grads()
        self._is_collecting = True
        try:
            yield
        finally:
            self._is_collecting = False

    def lend(self, leaf: Tensor, name: str, index: int | slice, uses_grad: bool = False) -> Tensor:
        """Make `leaf` a view of a parameter, whose gradient moves as under Megatron's DDP.

        With `uses_grad`, the gradient is dropped after each step instead, as by `zero_grad()`.
        """
        leaf.data, main_grad = self.parameters[name].data[index], self.main_grads[name][index]
        if uses_grad:
            return move_grad(leaf, main_grad, when=lambda: self._is_collecting)
        leaf.main_grad = main_grad  # type: ignore[attr-defined]
        return move_grad(leaf, main_grad)


def forbid_tf32(dtype: torch.dtype) -> None:
    """NVIDIA's images turn it on, and the tolerance for fp32 does not allow it."""
    if dtype == torch.float32:
        torch.set_float32_matmul_precision("highest")


def move_grad(leaf: Tensor, total: Tensor, when: Callable[[], bool] = lambda: True) -> Tensor:
    def move(leaf: Tensor) -> None:
        if leaf.grad is not None and when():  # It is None if a fused GEMM has added it already.
            total.add_(leaf.grad)
        leaf.grad = None

    leaf.requires_grad_().register_post_accumulate_grad_hook(move)
    return leaf


def build_layer(
    shape: Shape, backend: str, dtype: torch.dtype, device: torch.device, **options: Any
) -> GroupedMLP:
    options |= {name: value for name, value in vars(shape).items() if name != "rows"}
    return GroupedMLP(**options, backend=backend, dtype=dtype, device=device)


def checked_error(actual: Sequence[Tensor], reference: Sequence[Tensor], limit: float) -> float:
    """The worst relative error among the tensors. Raises if it is beyond the limit."""
    errors = [
        (ours - theirs).norm(dtype=torch.float32)
        / theirs.norm(dtype=torch.float32).clamp(min=1e-30)
        for ours, theirs in zip(actual, reference, strict=True)
    ]
    worst = float(torch.stack(errors).max())  # unlike Python's `max`, this keeps a NaN
    worst = largest_of_ranks(worst, errors[0].device)
    if not worst <= limit:
        raise ArithmeticError(f"wrong by {worst:.2g}, where {limit:g} is allowed")
    return worst


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    """New tensors start as NaN. A recycled one could hold the right answer from the last run."""
    # The public switch for this would import the whole compiler.
    was = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was, warn_only=warned)
