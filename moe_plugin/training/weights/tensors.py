"""Converts between transformers' tensors and Megatron's."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.interleaving import gate_first, interleaved
from moe_plugin.training.weights.architecture import Model

FC1, FC2 = "mlp.experts.linear_fc1", "mlp.experts.linear_fc2"


class Address(NamedTuple):
    """One of Megatron's tensors, whole, whichever way a spec or a checkpoint keys it."""

    name: str
    layer: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        places = (
            f" of {kind} {n}"
            for kind in ("expert", "layer")
            if (n := getattr(self, kind)) is not None
        )
        return self.name + "".join(places)


class Rule(NamedTuple):
    names: tuple[str, ...]  # of their tensors, whose rows follow each other in ours
    expert: int | None = None  # if theirs holds them all
    groups: int = 1  # the rows are joined within each of this many
    transposed: bool = False
    alternating: bool = False  # gate and up, row by row

    def ours(self, parts: list[Tensor]) -> Tensor:
        tensor = parts[0]
        if len(parts) > 1:
            grouped = [part.unflatten(0, (self.groups, -1)) for part in parts]
            tensor = torch.cat(grouped, dim=1).flatten(0, 1)
        tensor = tensor.mT if self.transposed else tensor
        return gate_first(tensor, 1) if self.alternating else tensor

    def theirs(self, tensor: Tensor, model: Model) -> list[Tensor]:
        tensor = interleaved(tensor, 1) if self.alternating else tensor
        tensor = tensor.mT if self.transposed else tensor
        shares = [1] * len(self.names)
        if len(shares) == 3:  # each group's queries, key and value
            shares[0] = model["num_attention_heads"] // self.groups
        grouped = tensor.unflatten(0, (self.groups, sum(shares), -1))
        return [part.flatten(0, 2) for part in grouped.split(shares, dim=1)]
