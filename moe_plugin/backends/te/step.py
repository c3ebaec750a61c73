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
    """Forward, then backward. It holds no activation: the caller does."""

    def __init__(self, engine: "TEEngine", operations: Operations) -> None:
        self._engine, self.operations = engine, operations
        self._saved: list[Tensor] = []

    def forward(
        self, x: Tensor, probs: Tensor, counts: Tensor, for_backward: bool
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return y, a copy of the counts, and the tensors that backward must be given."""
        rows = self._rows = self._fitted(counts, len(x))
        if not rows.given:
            return torch.zeros_like(x), rows.counts, []
        inputs = [rows.cut(x), rows.cut(probs.float())]
        with self._as_configured(x), torch.set_grad_enabled(for_backward), _saving_to(self._saved):
            if for_backward:
                inputs = _Entry.apply(x.new_empty(0).requires_grad_(), *inputs)
            y = self.operations(inputs[0], rows.splits, inputs[1])
            self._inputs = [*map(get_gradient_edge, inputs)] if for_backward else []
        self._output = get_gradient_edge(y) if for_backward else None
        saved = self._saved.copy()
        self._saved.clear()
        if rows.is_padding is not None:  # a recomputation must replace it, as it does TE's counts
            saved.append(rows.is_padding)
        return rows.completed(y.detach()), rows.counts, saved

    def refit(self, counts: Tensor) -> bool:
        """Prepare for what a forward with these counts saved, if backward can take that.

        On the host, the counts have fixed how TE splits the rows.
        """
        rows = self._rows
        if self._engine.counts_on_device or torch.equal(counts, rows.counts):
            return True
        if fits := torch.equal((refitted := self._fitted(counts, rows.total)).splits, rows.splits):
            self._rows = refitted
        return fits

    def _fitted(self, counts: Tensor, total: int) -> FittedRows:
        engine = self._engine
        device, alignment = engine.problem.device, engine.row_alignment
        return FittedRows.of(counts, total, device, engine.counts_on_device, alignment)

    def backward(
        self, dy: Tensor, saved: Sequence[Tensor], weights: Sequence[Destination | None] = ()
    ) -> tuple[Tensor, Tensor, list[Remainder]]:
        """Return dx, dp, and what remains of each projection's gradients.

        Unless the engine delays them, the two wgrads go to `weights` now.
        """
        rows, linears = self._rows, self.operations.linears
        if not rows.given:
            wgrad_of_no_rows(*weights)
            return torch.zeros_like(dy), dy.new_zeros(len(dy)), [Remainder(), Remainder()]
        assert self._output is not None, "forward was told that no backward would follow"
        if rows.is_padding is not None:
            rows = rows._replace(is_padding=saved[-1])
        biases = [linear.biases if linear.trained else [] for linear in linears]
        self._saved.extend(saved)
        with (
            self._as_configured(dy),
            self._sending_wgrads_to(weights, dy.dtype),
            _state_kept(self._output.node),
        ):
            inputs: list[Any] = [*self._inputs, *biases[0], *biases[1]]
            dx, dp, *bias_grads = torch.autograd.grad(
                [self._output], inputs, [rows.cut(dy)], retain_graph=True
            )
        self._saved.clear()

        remainders, split = [], len(biases[0])
        for linear, grads in zip(linears, (bias_grads[:split], bias_grads[split:]), strict=True):
            delayed = self._engine.build.delay_wgrad and linear.trained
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
        with in_turn(rows), torch.autocast(rows.device.type, enabled=False), precision:
            yield

    @contextlib.contextmanager
    def _sending_wgrads_to(
        self, weights: Sequence[Destination | None], dtype: torch.dtype
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for linear, destination in zip(self.operations.linears, weights, strict=False):
                if not linear.trained:
                    continue
                if destination is None:  # TE computes it even if this pass does not want it
                    destination = Destination(tuple(map(torch.empty_like, linear.weights)), False)
                linear.add_wgrads_to(stack.enter_context(accumulators(destination, dtype)))
                stack.callback(linear.add_wgrads_to, None)
            yield


class _Entry(torch.autograd.Function):
    """Starts the graph. Leaves in its place would keep their memory until backward."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in inputs)


@contextlib.contextmanager
def _state_kept(node: Any) -> Iterator[None]:
    """TE's backward uses up its contexts. It gets copies, so that `retain_graph=True` works."""
    names = ("basic_op_ctxs", "tensor_objects")
    kept = {name: getattr(node, name) for name in names}
    for name, objects in kept.items():
        setattr(node, name, [_shallow_copy(each) for each in objects])
    yield
    for name, objects in kept.items():
        setattr(node, name, objects)


def _shallow_copy(instance: Any) -> Any:
    """Not `copy.copy`, which TE's storage classes answer by building from their arguments."""
    if instance is None or isinstance(instance, Tensor):
        return instance
    duplicate = object.__new__(type(instance))
    vars(duplicate).update(vars(instance))
    return duplicate


def _saving_to(saved: list[Tensor]) -> saved_tensors_hooks:
    """Lets the caller keep TE's activations, where checkpointing and offloading can see them."""

    def pack(tensor: Tensor) -> Tensor | int:
        if isinstance(tensor, nn.Parameter):
            return tensor
        saved.append(tensor.detach())
        vars(saved[-1]).update(vars(tensor))  # TE's marks for offloading
        return len(saved) - 1

    def unpack(key: Tensor | int) -> Tensor:
        return saved[key].detach() if isinstance(key, int) else key  # TE empties what it gets

    return saved_tensors_hooks(pack, unpack)
