"""Reads the model's tensors from a `torch_dist` checkpoint, with no ranks."""

import collections
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, LoadPlan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from moe_plugin.errors import SettingError
from moe_plugin.training.checkpoint import folders, storage
from moe_plugin.training.weights.source import Source, address_of, say_left_out
from moe_plugin.training.weights.tensors import EMBEDDING, OUTPUT_LAYER, Address

_MODEL = ("embedding.", "decoder.", "output_layer.")


def find_checkpoint(path: Path) -> Path | None:
    """The folder itself, or the latest of a run's. None if it is of another kind."""
    if (path / ".metadata").is_file() and folders.is_whole(path):
        return path
    for root in (path / "checkpoints", path):
        if (root / folders.TRACKER).is_file():
            step = (root / folders.TRACKER).read_text("utf-8-sig", "replace").strip()
            if step == "release":  # Megatron-LM's word for converted weights
                return find_checkpoint(root / step)
        if any(root.glob("iter_*/mp_rank_*")):
            path = next(root.glob("iter_*/mp_rank_*")).parent
        elif root.is_dir() and (latest := folders.latest(root)):
            return latest
    if any(path.glob("mp_rank_*")):
        raise SettingError(
            f"{path} is in Megatron-LM's legacy format; convert it with its "
            "--ckpt-convert-format torch_dist."
        )
    return None


class Saved(Source):
    def __init__(self, folder: Path) -> None:
        self.folder, self._reader = folder, FileSystemReader(folder)
        with storage.reading(folder):
            metadata = self._reader.read_metadata()
            self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self._entries: dict[str, Any] = {
            key: entry
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata) and "_extra_state" not in key
        }
        say_left_out(folder, sum(key.startswith("mtp.") for key in self._entries))
        # PyTorch would search all of a key's chunks for each layer and expert.
        self._chunks: dict[Address, list[Any]] = collections.defaultdict(list)
        self._keys: dict[Address, tuple[str, int]] = {}
        for key in (key for key in self._entries if key.startswith(_MODEL)):
            for chunk in self._entries[key].chunks:
                address, axes = address_of(key, chunk.offsets)
                self._chunks[address].append(chunk)
                self._keys[address] = key, axes
        self.addresses = self._keys.keys()
        # Rows beyond this are padding. In Megatron-LM's checkpoints, every row is a token.
        settings = storage.read_common(folder).get("moe_plugin", {}).get("settings", {})
        self._vocab_size = settings.get("shapes", {}).get("model.vocab_size")

    def read(self, address: Address) -> Tensor:
        (key, axes), chunks = self._keys[address], self._chunks[address]
        entry = self._entries[key]
        shape = entry.size[axes:]
        corner = torch.Size([*chunks[0].offsets[:axes], *[0] * len(shape)])
        whole = ChunkStorageMetadata(corner, torch.Size([*[1] * axes, *shape]))
        stored = TensorStorageMetadata(entry.properties, entry.size, chunks)
        tensor = torch.empty(whole.sizes, dtype=entry.properties.dtype)
        plan = LoadPlan(create_read_items_for_chunk_list(key, stored, [whole]))
        with storage.reading(self.folder):
            self._reader.read_data(plan, _Into(tensor)).wait()
        tensor = tensor.view(shape)
        return tensor[: self._vocab_size] if address in (EMBEDDING, OUTPUT_LAYER) else tensor


class _Into(DefaultLoadPlanner):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def lookup_tensor(self, index: Any) -> Tensor:
        return self._tensor
