"""Where a rank's expert parameters lie within the whole model: for initialising and for saving.

Checkpoint keys and shapes are those that `SequentialMLP` and `TEGroupedMLP` share:
`experts.linear_fc1.weight` is `[experts, 2F, H]`, with all gate rows before all linear rows.
Interleaved rows are cut as they lie, as by `TEGroupedMLP`: Megatron's trainers reorder them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron.core.utils import to_local_if_dtensor
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from moe_plugin.backends.interleaving import gate_first, interleaved
from moe_plugin.errors import SettingError

# For each leading axis of a checkpoint tensor: (axis, this rank's index, number of indices).
Offsets = tuple[tuple[int, int, int], ...]
# In the metadata of a trainer that does not reorder them, and leaves that to the experts.
GATE_FIRST = "moe_plugin_gate_first"


@dataclass(frozen=True)
class Shard:
    """One parameter: some experts' weights or biases, cut by expert tensor parallelism."""

    parameter: Tensor
    experts: range  # their global indices
    num_experts: int  # in the whole model
    stacked: bool
    axis: int  # of one expert's tensor, along which it is cut
    halves: int  # gate and linear rows are each cut on their own
    interleave: int | None
    tp_rank: int
    tp_size: int
    dp_rank: int

    @torch.no_grad()
    def initialize(self, init_method: Callable[[Tensor], Any], seed: int) -> None:
        """Draw each expert whole, from a seed of its own, so that no layout changes its values."""
        parameter, device = self.parameter, self.parameter.device
        target = parameter
        if isinstance(parameter, DTensor):
            target = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        on_gpu = device.type == "cuda"
        generator = (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
        state = generator.get_state()
        for expert, local in zip(self.experts, target if self.stacked else [target], strict=True):
            shape = list(local.shape)
            shape[self.axis] *= self.tp_size
            whole = torch.empty(shape, dtype=torch.float32, device=device)
            generator.manual_seed(seed + expert)
            init_method(whole)
            pieces = whole.chunk(self.halves * self.tp_size, self.axis)
            ours = torch.cat(pieces[self.tp_rank :: self.tp_size], self.axis)
            local.copy_(interleaved(ours, self.interleave) if self.interleave else ours)
        generator.set_state(state)
        if isinstance(parameter, DTensor):
            places = parameter.device_mesh, parameter.placements
            parameter.copy_(distribute_tensor(target, *places, src_data_rank=None))

    def extra_states(
        self, key: str, offsets: Offsets, singleton: bool, value: Any
    ) -> Iterator[tuple[int, ShardedObject]]:
        """By expert. Megatron's own experts cannot load a checkpoint that lacks these."""
        replica_id = (0, self.tp_rank, self.dp_rank)
        for expert in self.experts:
            name, leading = _locate(key, offsets, expert, self.num_experts, singleton)
            _, indices, sizes = zip(*leading or [(0, 0, 1)], strict=True)
            yield expert, ShardedObject(name, value, sizes, indices, replica_id)

    def factory(
        self, key: str, offsets: Offsets, singleton: bool, reorder: bool
    ) -> ShardedTensorFactory:
        """The checkpoint entry. It holds the parameter itself: optimizers find it by identity."""
        data, block = to_local_if_dtensor(self.parameter), self.interleave if reorder else None
        part, parts = self._part_under_fsdp()

        # Megatron calls this again on each optimizer state, with another key and tensor.
        @torch.no_grad()
        def split(key: str, tensor: Tensor, replica_id: Any, flattened_range: Any) -> list[Any]:
            if flattened_range is not None:
                raise ValueError(f"{key} is flattened; save the optimizer as fully_reshardable.")
            tensor = gate_first(tensor, block, int(self.stacked)) if block else tensor
            pieces = []
            for expert, piece, row, rows in self._pieces(tensor, part, parts):
                name, leading = _locate(key, offsets, expert, self.num_experts, singleton)
                half, row, rows = *divmod(row, rows // self.halves), rows // self.halves
                cuts = [(row, rows), (0, 1)][: piece.dim()]
                index, count = cuts[self.axis]
                cuts[self.axis] = (self.tp_rank * count + index, self.tp_size * count)
                if singleton and self.halves == 2:
                    name += ("_w", "_v")[half]
                else:
                    cuts[0] = (half * cuts[0][1] + cuts[0][0], self.halves * cuts[0][1])
                pieces.append(
                    ShardedTensor.from_rank_offsets(
                        name,
                        piece,
                        *leading,
                        *((len(leading) + axis, *cut) for axis, cut in enumerate(cuts)),
                        replica_id=replica_id,
                        prepend_axis_num=len(leading),
                    )
                )
            return pieces

        @torch.no_grad()
        def merge(pieces: list[Tensor]) -> Tensor:
            tensor = torch.cat(pieces).view(data.shape)
            return interleaved(tensor, block, int(self.stacked)) if block else tensor

        replica_id = (0, 0, self.dp_rank if parts == 1 else 0)
        return ShardedTensorFactory(key, data, split, merge, replica_id)

    def _pieces(
        self, tensor: Tensor, part: int, parts: int
    ) -> Iterator[tuple[int, Tensor, int, int]]:
        """Views, end to end, that each lie in one half: (expert, piece, its place, of how many)."""
        if self.stacked:
            for expert, local in zip(self.experts[part * len(tensor) :], tensor, strict=False):
                for half, piece in enumerate(local.chunk(self.halves)):
                    yield expert, piece, half, self.halves
            return
        count = math.lcm(parts, self.halves)
        for index, piece in enumerate(tensor.chunk(count // parts)):
            yield self.experts[0], piece, part * count // parts + index, count

    def _part_under_fsdp(self) -> tuple[int, int]:
        """FSDP2 cuts the first axis once more: this rank's part, and the number of parts."""
        if not isinstance(self.parameter, DTensor):
            return 0, 1
        mesh, size = self.parameter.device_mesh, self.parameter.shape[0]
        if size % mesh.size():
            raise SettingError(
                f"FSDP2 cuts the experts' {tuple(self.parameter.shape)} parameter unevenly over "
                f"{mesh.size()} ranks, which cannot be saved; use a number that divides {size}."
            )
        return mesh.get_local_rank(), mesh.size()


def _locate(
    key: str, offsets: Offsets, expert: int, num_experts: int, singleton: bool
) -> tuple[str, Offsets]:
    """An expert is an index along one more leading axis or, as a singleton, a part of the key."""
    if singleton:
        stem, linear, kind = key.rsplit(".", 2)
        return f"{stem}.{expert}.{linear}.{kind}", offsets
    return key, (*offsets, (len(offsets), expert, num_experts))
