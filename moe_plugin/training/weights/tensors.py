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
        places = ("expert", self.expert), ("layer", self.layer)
        return self.name + "".join(f" of {kind} {n}" for kind, n in places if n is not None)


EMBEDDING = Address("embedding.word_embeddings.weight")
OUTPUT_LAYER = Address("output_layer.weight")
FINAL_NORM = Address("decoder.final_layernorm.weight")


class Rule(NamedTuple):
    """How one of Megatron's tensors ("ours") is made from transformers' ("theirs")."""

    names: tuple[str, ...]  # their tensors, whose rows follow each other in ours
    expert: int | None = None  # the index to take, if their tensor holds all experts
    groups: int = 1  # the rows are joined within each of this many query groups
    transposed: bool = False
    alternating: bool = False  # their gate rows and up rows alternate

    def fits(self, parts: list[Tensor], model: Model) -> bool:
        """Whether the parts are in proportion. The joined shape alone would not show that."""
        first, shares = parts[0], self._shares(model)
        if first.dim() == 0 or (self.transposed and first.dim() != 2):
            return False
        if self.alternating:
            return first.shape[-1] % 2 == 0
        unit = len(first) // (self.groups * shares[0]) * self.groups
        return [part.shape for part in parts] == [(unit * n, *first.shape[1:]) for n in shares]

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
        shares = self._shares(model)
        grouped = tensor.unflatten(0, (self.groups, sum(shares), -1))
        return [part.flatten(0, 2) for part in grouped.split(shares, dim=1)]

    def _shares(self, model: Model) -> list[int]:
        if len(self.names) == 3:  # each group's queries, key and value
            return [model["num_attention_heads"] // self.groups, 1, 1]
        return [1] * len(self.names)
