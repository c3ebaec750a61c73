"""Fills a rank's share of a model from whole tensors, one at a time."""

import abc
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.utils import unwrap_model
from torch import Tensor, nn
from tqdm import tqdm

from moe_plugin.errors import SettingError
from moe_plugin.megatron.sharding import GATE_FIRST
from moe_plugin.training import ranks
from moe_plugin.training.weights.tensors import EMBEDDING, OUTPUT_LAYER, Address

logger = logging.getLogger(__name__)

_TENSORS = (ShardedTensor, ShardedTensorFactory)
# A norm may be saved as part of the linear that follows it.
_SPELLINGS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "mlp.experts.experts.": "mlp.experts.",
}


def address_of(key: str, offset: Sequence[int]) -> tuple[Address, int]:
    """The address of the part at this offset, and how many leading axes it accounts for."""
    if not (inside := re.fullmatch(r"decoder\.layers\.(?:(\d+)\.)?(.*)", key)):
        return Address(key), 0
    number, name = inside.groups()
    axes = [*offset[: (number is None) + name.startswith("mlp.experts.experts.")]]
    for spelling, usual in _SPELLINGS.items():
        name = name.replace(spelling, usual)
    return Address(name, *([] if number is None else [int(number)]), *axes), len(axes)


class Source(abc.ABC):
    folder: Path
    addresses: Collection[Address]
    remedy = "describe the same model in the config"  # for a tensor that does not fit

    @abc.abstractmethod
    def read(self, address: Address) -> Tensor: ...

    def name_of(self, address: Address) -> str:
        return str(address)

    def fill(self, model: list[nn.Module]) -> None:
        """Every rank must call it. Each tensor must find its place, and each place its tensor."""
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"singleton_local_shards": False, "dp_cp_group": group, GATE_FIRST: True}
        states = {
            chunk: chunk.sharded_state_dict(metadata=metadata) for chunk in unwrap_model(model)
        }
        entries = [entry for state in states.values() for entry in state.values()]
        vocab_size = next(iter(states)).unpadded_vocab_size
        self.require_only(set().union(*ranks.on_each(lambda: self._fill(entries, vocab_size))))
        for chunk, state in states.items():  # in case a module has given out copies
            filled = {name: each.data for name, each in state.items() if isinstance(each, _TENSORS)}
            chunk.load_state_dict(filled, strict=False)

    def require_only(self, used: set[Address]) -> None:
        if spare := [address for address in self.addresses if address not in used]:
            raise SettingError(
                f"{self.folder} holds {self.name_of(spare[0])}, which this model has no place for "
                f"({len(spare)} such in all); {self.remedy}."
            )

    @torch.no_grad()
    def _fill(self, entries: list[Any], vocab_size: int) -> set[Address]:
        used: set[Address] = set()
        held: dict[Address, Tensor] = {}  # gate and up are two pieces of one tensor

        def filled(piece: ShardedTensor) -> Tensor:
            address, axes = address_of(piece.key, piece.global_offset)
            if address not in held:
                held.clear()
                held[address] = self._whole(
                    address, piece.global_shape[axes:], piece.dtype, vocab_size
                )
                used.add(address)
            spans = zip(piece.global_offset[axes:], piece.data.shape, strict=True)
            return piece.data.copy_(held[address][tuple(slice(at, at + n) for at, n in spans)])

        quiet = None if ranks.is_first_rank() else True
        for entry in tqdm(entries, "loading", unit="tensor", disable=quiet, leave=False):
            if isinstance(entry, ShardedTensor):
                filled(entry)
            elif isinstance(entry, ShardedTensorFactory):
                entry.data.copy_(entry.merge_fn(dict_list_map_outplace(filled, entry.build())))
        return used

    def _whole(
        self, address: Address, shape: Sequence[int], dtype: torch.dtype, vocab_size: int
    ) -> Tensor:
        """The tensor in the shape that the model has it, checked to be usable."""
        where = f"{self.folder} holds {self.name_of(address)}"
        if address not in self.addresses:
            raise SettingError(
                f"{self.folder} lacks {address}, which this model needs; {self.remedy}."
            )
        tensor = self.read(address)
        rows = vocab_size if address in (EMBEDDING, OUTPUT_LAYER) else shape[0]
        if tensor.shape != (rows, *shape[1:]):
            raise SettingError(
                f"{where} as {tuple(tensor.shape)}, but in this model it is {(rows, *shape[1:])}; "
                f"{self.remedy}."
            )
        extremes = torch.stack(torch.aminmax(tensor))
        if not extremes.isfinite().all():
            raise SettingError(
                f"{where} with a NaN or an infinity in it; start from an undamaged copy."
            )
        if not extremes.to(dtype).isfinite().all():
            raise SettingError(
                f"{where} with the magnitude {extremes.abs().max():g}, which {dtype} cannot hold; "
                "train in bfloat16 or float32."
            )
        if padding := shape[0] - rows:
            return torch.cat([tensor, tensor.new_zeros(padding, *shape[1:])])
        return tensor


def say_left_out(folder: Path, count: int) -> None:
    if count and (not torch.distributed.is_initialized() or ranks.is_first_rank()):
        logger.warning("%s: multi-token prediction is left out (%d tensors)", folder, count)
