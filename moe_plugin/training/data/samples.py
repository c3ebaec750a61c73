"""Batches from Megatron's `GPTDataset`, in an order that depends only on the seed."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from torch import Tensor
from torch.utils.data import default_collate

from moe_plugin.files import sync, writing
from moe_plugin.training import ranks
from moe_plugin.training.data.corpus import Corpus, check_tokens

Batch = dict[str, Tensor]


class _PartConfig(GPTDatasetConfig):
    """Selects one part of each file. Given `split`, Megatron would index the other parts too."""

    split_matrix: Any = None  # It is read-only in 0.21.


class _WithStarts(GPTDataset):
    """Marks the tokens that start a document or the sample."""

    def __getitem__(self, index: int) -> Batch:
        sample, place = super().__getitem__(index), self.shuffle_index[index]
        (first, offset), (last, _) = self.sample_index[place : place + 2]
        ends = self.dataset.sequence_lengths[self.document_index[first:last]].cumsum() - offset
        starts = np.isin(np.arange(len(sample["tokens"])), [0, *ends])
        return sample | {"starts": torch.from_numpy(starts)}


class Samples:
    """An endless run of samples: one Megatron dataset per epoch, each shuffled by its own seed.

    One dataset for the whole run would be shuffled differently whenever the run is lengthened.
    """

    def __init__(self, corpus: Corpus, seed: int, folder: Path) -> None:
        self._corpus, self._seed, self._folder = corpus, seed, folder
        self._epoch: int | None = None
        self._dataset: Any = None

    def micro_batches(self, first: int, count: int, size: int) -> list[Batch]:
        """This data-parallel rank's share of `count` samples. Every rank must call it.

        A `SettingError` is this rank's alone, and comes after the last collective.
        """
        own = []
        for position in range(count):
            epoch, index = divmod(first + position, self._corpus.samples)
            if epoch != self._epoch:
                self._epoch = epoch
                self._dataset = _shuffled(self._corpus, self._seed, epoch, self._folder)
            if _is_own(position, size):
                own.append((self._dataset, index))
        return _collate([_read(self._corpus, *place) for place in own], size)


class ValidationSamples:
    """The same global batches each time: as many as the data fills, up to `batches`."""

    def __init__(
        self, corpus: Corpus, seed: int, folder: Path, batches: int, count: int, size: int
    ) -> None:
        self._corpus, self._count, self._size = corpus, count, size
        self._batches = max(1, min(batches, corpus.samples // count))
        self._dataset = _shuffled(corpus, seed, 0, folder)
        ranks.on_each(lambda: sum(1 for _ in self))  # A bad token must show now, not hours in.

    def __iter__(self) -> Iterator[list[Batch]]:
        for first in range(0, self._batches * self._count, self._count):
            own = (first + i for i in range(self._count) if _is_own(i, self._size))
            samples = [_read(self._corpus, self._dataset, i % self._corpus.samples) for i in own]
            yield _collate(samples, self._size)


def _is_own(position: int, micro_batch_size: int) -> bool:
    replicas = parallel_state.get_data_parallel_world_size()
    return position // micro_batch_size % replicas == parallel_state.get_data_parallel_rank()


def _read(corpus: Corpus, dataset: Any, index: int) -> Batch:
    sample = dataset[index]
    prefix = corpus.prefixes[sample.pop("dataset_id", 0)]
    lowest, highest = torch.cat([sample["tokens"][:1], sample["labels"]]).aminmax()
    check_tokens(prefix, int(lowest), int(highest), corpus.vocab_size)
    return sample


def _collate(samples: list[Batch], size: int) -> list[Batch]:
    device = torch.cuda.current_device()
    batches = [default_collate(samples[i : i + size]) for i in range(0, len(samples), size)]
    for batch in batches:
        if (starts := batch.pop("starts", None)) is not None:
            batch["bounds"] = torch.cat([starts.flatten(), starts[0, :1]]).nonzero().flatten().int()
    return [{k: v.to(device, non_blocking=True) for k, v in batch.items()} for batch in batches]


def _shuffled(corpus: Corpus, seed: int, epoch: int, folder: Path) -> Any:
    # Megatron tells its cached indices apart by the files' names, but not by their contents.
    cache = folder / "index" / f"{zlib.crc32(corpus.contents.encode()):08x}-{epoch}"
    # Megatron needs no more of a tokenizer. `eod` is no real token: the index marks the documents.
    size = corpus.vocab_size
    tokenizer = SimpleNamespace(vocab_size=size, eod=size, unique_identifiers={"vocab_size": size})
    config = _PartConfig(
        random_seed=int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]),
        sequence_length=corpus.data.sequence_length,
        blend=(corpus.prefixes, corpus.weights),
        split="1,0,0",
        path_to_cache=str(cache),
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        # Megatron rounds each file's share up, and its own margin covers that in large blends only.
        mid_level_dataset_surplus=max(0.005, 2 * len(corpus.prefixes) / corpus.samples),
    )
    config.split_matrix = [corpus.part, None, None]
    sizes = [corpus.samples if corpus.weights else None, 0, 0]
    kind = _WithStarts if corpus.data.mask_documents else GPTDataset
    with _whole_or_absent(cache), writing(cache):
        return BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()[0]


@contextlib.contextmanager
def _whole_or_absent(cache: Path) -> Iterator[None]:
    """Megatron writes its indices in place, and would trust those that a kill had cut short."""
    mark = cache / "unfinished"

    def begin() -> None:
        with writing(cache):
            if mark.exists():
                for file in set(cache.iterdir()) - {mark}:
                    file.unlink()
            cache.mkdir(parents=True, exist_ok=True)
            mark.touch()
            sync(cache)

    def end() -> None:
        with writing(cache):
            sync(*cache.iterdir())
            mark.unlink()

    ranks.on_first(begin)
    yield
    ranks.on_first(end)
