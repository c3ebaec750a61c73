"""A Triton function together with all that stays the same from one launch to the next."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moe_plugin.backends.gpu.slots import Slots
from moe_plugin.backends.triton import descriptors
from moe_plugin.backends.triton.descriptors import Descriptor
from moe_plugin.backends.triton.tiles import Tile


class Kernel:
    def __init__(self, name: str, function: Any, **constants: Any) -> None:
        """`constants` includes Triton's options, such as `num_warps`."""
        self.name, self.function = name, function
        self.constants = constants | {"enable_fp_fusion": True}  # the default only until 3.9
        self._layouts: list[tuple[int, type[Descriptor]]] = []

    def operands(self, args: Sequence[Any]) -> list[Any]:
        """The run-time arguments as the function takes them."""
        operands = [*args]
        for index, layout in self._layouts:
            if args[index] is not None:
                operands[index] = layout(args[index])
        return operands

    def compiled_for(self, operands: Sequence[Any]) -> Any:
        """The form that Triton would launch for these."""
        return self.function.warmup(*operands, grid=(1,), **self.constants)


class Gemm(Kernel):
    """A persistent kernel. Its matrices go as descriptors or as pointers, as its tile says.

    Args:
        rows: The layout of each parameter that takes a matrix of rows. Launches pass plain
            tensors for these, which must have that dtype and width.
        expert_block: What moves at a time of its per-expert matrices: `(rows, columns)`, or
            `(halves, rows, columns)` of matrices that have `halves`.
    """

    def __init__(
        self,
        name: str,
        function: Any,
        tile: Tile,
        rows: dict[str, type[Descriptor]],
        expert_block: tuple[int, ...] = (),
        halves: int = 1,
        **constants: Any,
    ) -> None:
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        super().__init__(name, function, TILE=tile, **constants, **options)
        self.tile, self._expert_block, self._halves = tile, expert_block, halves
        self._gathering: dict[str, Gemm] = {}
        if tile.descriptors:
            self._layouts = [(function.arg_names.index(name), rows[name]) for name in rows]

    def gathering(self, name: str) -> "Gemm":
        """The form that reads this matrix of rows through a map, and so takes it as a pointer.

        LoRA's rows share its load, so they come as a pointer too.
        """
        if name not in self._gathering:
            form = self._gathering[name] = copy.copy(self)
            names, as_pointers = self.function.arg_names, (name, "term_rows")
            form._layouts = [each for each in self._layouts if names[each[0]] not in as_pointers]
        return self._gathering[name]

    def matrices(self, slots: Slots | None) -> tuple[Tensor | Descriptor | None, Tensor | None]:
        """The descriptor (or base pointer) and slot table of per-expert matrices.

        One descriptor serves all experts, wherever they lie, so kernels never build or switch one.
        """
        if slots is None or not self.tile.descriptors:
            return pointers(slots)
        base, _, coordinates, step, extent, _ = slots
        halves, block = self._halves, self._expert_block
        layout = descriptors.of_experts(base.dtype, base.shape, step, extent, halves, block)
        return layout(base), coordinates


def pointers(slots: Slots | None) -> tuple[Tensor | None, Tensor | None]:
    """The base pointer and slot table of per-expert tensors."""
    return (None, None) if slots is None else (slots.base, slots.distances)
