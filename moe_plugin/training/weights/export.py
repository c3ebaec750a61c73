"""Writes a checkpoint as a transformers folder, which appears whole or not at all."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors.torch
from torch import Tensor
from tqdm import tqdm

from moe_plugin.errors import RunError, SettingError
from moe_plugin.files import staged
from moe_plugin.training import checkpoint
from moe_plugin.training.checkpoint import folders, kept, storage
from moe_plugin.training.weights.architecture import Model, canonical
from moe_plugin.training.weights.config_json import write_json
from moe_plugin.training.weights.export_config import exported_config
from moe_plugin.training.weights.export_tokenizer import export_tokenizer
from moe_plugin.training.weights.families import Family, family_of
from moe_plugin.training.weights.origin import description_files, model_of_run
from moe_plugin.training.weights.saved import Saved, find_checkpoint
from moe_plugin.training.weights.tensor_files import INDEX
from moe_plugin.training.weights.tensors import FINAL_NORM, Address, Rule

logger = logging.getLogger(__name__)


def export(
    path: Path, output: Path, tokenizer: str | None, shard_bytes: int
) -> tuple[Path, Family]:
    """Returns the checkpoint that it took, and the family."""
    if os.path.lexists(output):
        raise SettingError(f"{output} exists; remove it, or choose another --output.")
    if not (folder := find_checkpoint(path)):
        raise SettingError(f"{path} holds no checkpoint; name a run folder, or one of its iter_*.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with staged(output, overwrite=False) as [draft], folders.held(folder):
            draft.mkdir()
            family = _write_model(folder, draft, tokenizer, shard_bytes)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(
            f"--output {output} cannot be written: {getattr(error, 'strerror', error)}; choose "
            "another place."
        ) from error
    return folder, family


def _write_model(folder: Path, draft: Path, tokenizer: str | None, shard_bytes: int) -> Family:
    checkpoint.require_undamaged(folder, map)
    if not (ours := storage.read_common(folder).get("moe_plugin")):
        raise SettingError(
            f"{folder} was not written by this trainer; start a run from it with "
            "training.init_from and training.steps=0, and export that."
        )
    checkpoint.require_known_format(folder, ours)
    section, written = model_of_run(folder, settings := ours.get("settings", {}))
    _check_routing(written)
    family, model, weights = family_of(section), canonical(section), Saved(folder)
    rules = dict(family.rules(model))
    weights.require_only({*rules})

    for path in description_files(kept.find(folder)):
        shutil.copyfile(path, draft / path.name)
    length = settings.get("order", {}).get("data.sequence_length", 4096)
    dtype, config_path = weights.read(FINAL_NORM).dtype, draft / "config.json"
    config = exported_config(family, section, dtype, length, config_path)
    export_tokenizer(draft, tokenizer, settings.get("tokenizer") or {}, config, model["vocab_size"])
    write_json(config_path, config)
    _write_shards(_tensors(weights, rules, model), draft, shard_bytes)
    return family


def _check_routing(written: Model) -> None:
    """Settings that leave no trace in the weights' shapes, or in a resumed run's checks."""
    for key, value in written.items():
        if str(value).lower() == "sinkhorn" or (key.startswith("moe_router_force_") and value):
            raise SettingError(
                f"No family of transformers routes as model.{key}={value} does; only a model that "
                "was trained without it can be exported."
            )
    if factor := written.get("moe_expert_capacity_factor"):
        logger.warning(
            "the export drops no tokens, though the run had a capacity factor of %s", factor
        )


def _tensors(
    source: Saved, table: dict[Address, Rule], model: Model
) -> Iterator[tuple[str, Tensor]]:
    with tqdm(table.items(), "exporting", unit="tensor", mininterval=1) as bar:
        if not bar.fp.isatty():
            bar.mininterval = bar.maxinterval = 30  # in a log, every redraw stays
        # The experts of a stacked tensor follow each other, under one name.
        for names, entries in itertools.groupby(bar, lambda entry: entry[1].names):
            for address, rule in entries:
                parts = rule.theirs(source.read(address), model)
                if rule.expert == 0:
                    stack = parts[0].new_empty(model["num_moe_experts"], *parts[0].shape)
                if rule.expert is not None:
                    stack[rule.expert], parts = parts[0], [stack]
            for name, part in zip(names, parts, strict=True):
                # safetensors refuses two views of one tensor.
                yield name, (part.clone() if len(names) > 1 else part).contiguous()


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, limit: int) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        safetensors.torch.save_file(held, folder / str(len(shards)), {"format": "pt"})
        shards.append([*held])
        held.clear()

    size = total = 0
    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            flush()
            size = 0
        held[name], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
    flush()
    places: dict[str, str] = {}
    for number, names in enumerate(shards):  # Their final names depend on how many there are.
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        shutil.copymode(folder / "config.json", (folder / str(number)).rename(folder / file))
        places |= dict.fromkeys(names, file)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
