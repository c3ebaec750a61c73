"""One micro-batch through TE's operations, in an autograd graph of its own.

The layer's autograd function stays in charge of the real parameters, so hooks, DDP and the wgrad
queue see the same under every backend.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from moe_plugin.backends.gpu.limits import wgrad_of_no_rows
from moe_plugin.backends.interface import Destination
from moe_plugin.backends.te.gradients import DelayedGemm, Remainder, accumulators
from moe_plugin.backends.te.operations import Operations
from moe_plugin.backends.te.rows import FittedRows
from moe_plugin.backends.te.streams import in_turn

if TYPE_CHECKING:
    from moe_plugin.backends.te.engine import TEEngine


class Step:
    """Forward once, then backward at most once: TE discards its state as it goes."""

    def __init__(self, engine: "TEEngine", operations: Operations) -> None:
        self._engine, self._operations = engine, operations
        self._saved: list[Tensor] = []

    def forward(
        self, x: Tensor, probs: Tensor, counts: Tensor, for_backward: bool
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return y, a clamped copy of the counts, and the tensors that backward must be given."""
        problem, on_device = self._engine.problem, self._engine.counts_on_device
        rows = self._rows = FittedRows.of(problem, on_device, counts, len(x))
        if not rows.given:
            return torch.zeros_like(x), rows.counts, []
        self._inputs = [rows.cut(x), rows.cut(probs.float())]
        for tensor in self._inputs:
            tensor.requires_grad_(for_backward)
        with self._as_configured(x), torch.set_grad_enabled(for_backward), _saving_to(self._saved):
            y = self._operations(self._inputs[0], rows.splits, self._inputs[1])
        self._output = get_gradient_edge(y) if for_backward else None
        saved = self._saved.copy()
        self._saved.clear()
        if rows.surplus is not None:  # a recomputation must replace it, as it does TE's counts
            saved.append(rows.surplus)
        return rows.completed(y.detach()), rows.counts, saved

    def fits(self, counts: Tensor) -> bool:
        """Whether backward may be given what a forward with these clamped counts saved.

        On the host, the counts have fixed how rows are cut, padded and split.
        """
        return self._engine.counts_on_device or torch.equal(counts, self._rows.counts)

    def backward(
        self, dy: Tensor, saved: Sequence[Tensor], weights: Sequence[Destination | None] = ()
    ) -> tuple[Tensor, Tensor, list[Remainder]]:
        """Return dx, dp, and what remains of each projection's gradients.

        Unless the engine delays them, the two wgrads go to `weights` now.
        """
        rows, linears = self._rows, self._operations.linears
        if not rows.given:
            wgrad_of_no_rows(*weights)
            return torch.zeros_like(dy), dy.new_zeros(len(dy)), [Remainder(), Remainder()]
        assert self._output is not None, "forward was told that no backward would follow"
        if rows.surplus is not None:
            rows = rows._replace(surplus=saved[-1])
        biases = [linear.biases if linear.trained else [] for linear in linears]
        self._saved.extend(saved)
        with self._as_configured(dy), self._sending_wgrads_to(weights, dy.dtype):
            dx, dp, *bias_grads = torch.autograd.grad(
                [self._output], [*self._inputs, *biases[0], *biases[1]], [rows.cut(dy)]
            )
        self._saved.clear()

        remainders, split = [], len(biases[0])
        for linear, grads in zip(linears, (bias_grads[:split], bias_grads[split:]), strict=True):
            delayed = self._engine.delay_wgrad and linear.trained
            gemm = DelayedGemm.taken_from(linear.operation, dy.dtype) if delayed else None
            remainders.append(Remainder(gemm, torch.stack(grads) if grads else None))
        return rows.completed(dx), rows.completed(dp), remainders

    @contextlib.contextmanager
    def _as_configured(self, rows: Tensor) -> Iterator[None]:
        """TE takes its device and its precision from its surroundings. The layer's must win."""
        te, recipe = self._engine.te, self._engine.recipe
        precision: Any = contextlib.nullcontext()
        if recipe is not None or te.quantization.FP8GlobalStateManager.is_fp8_enabled():
            precision = te.autocast(enabled=recipe is not None, recipe=recipe)
        with (
            in_turn(rows),
            torch.autocast(rows.device.type, enabled=False),
            precision,
        ):
            yield

    @contextlib.contextmanager
    def _sending_wgrads_to(
        self, weights: Sequence[Destination | None], dtype: torch.dtype
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for linear, destination in zip(self._operations.linears, weights, strict=False):
                if not linear.trained:
                    continue
                if destination is None:  # TE computes it even if this pass does not want it
                    destination = Destination(tuple(map(torch.empty_like, linear.weights)), False)
                linear.add_wgrads_to(stack.enter_context(accumulators(destination, dtype)))
                stack.callback(linear.add_wgrads_to, None)
            yield


def _saving_to(saved: list[Tensor]) -> saved_tensors_hooks:
    """Lets the caller keep TE's activations, where checkpointing and offloading can see them."""

    def pack(tensor: Tensor) -> Tensor | int:
        if isinstance(tensor, nn.Parameter):
            return tensor
        saved.append(tensor.detach())
        return len(saved) - 1

    return saved_tensors_hooks(pack, lambda key: saved[key] if isinstance(key, int) else key)
