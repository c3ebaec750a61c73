"""Writes a checkpoint as a transformers folder, which appears whole or not at all."""

import itertools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers
from torch import Tensor
from tqdm import tqdm

from moe_plugin.errors import RunError, SettingError
from moe_plugin.files import rename, sync
from moe_plugin.training import checkpoint
from moe_plugin.training.checkpoint import storage
from moe_plugin.training.data.tokenizer import DocumentTokenizer
from moe_plugin.training.weights import published
from moe_plugin.training.weights.architecture import Json, Model, canonical
from moe_plugin.training.weights.config_json import require_transformers_5
from moe_plugin.training.weights.families import Family, family_of
from moe_plugin.training.weights.origin import companions_in, kept_beside, model_of_run
from moe_plugin.training.weights.saved import Saved, find_checkpoint
from moe_plugin.training.weights.tensors import Address, Rule

logger = logging.getLogger(__name__)

# What a config.json says that the weights and their settings do not.
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_INHERITED = (*_SPECIAL_TOKENS, "max_position_embeddings", "router_aux_loss_coef")


def export(
    path: Path, output: Path, tokenizer: str | None, shard_bytes: int
) -> tuple[Path, Family]:
    """Returns the checkpoint that it took, and the family."""
    require_transformers_5()
    _require_free(output)
    if not (folder := find_checkpoint(path)):
        raise SettingError(f"{path} holds no checkpoint; name a run folder, or one of its iter_*.")
    checkpoint.require_undamaged(folder, map)
    if not (ours := storage.read_common(folder).get("moe_plugin")):
        raise SettingError(
            f"{folder} was not written by this trainer; start a run from it with "
            "training.init_from and training.steps=0, and export that."
        )
    checkpoint.require_known_format(folder, ours)
    model, written = model_of_run(folder, settings := ours.get("settings", {}))
    _check_routing(written)
    family = family_of(model)
    config = family.to_config(model)
    source, table = Saved(folder), dict(family.rules(model := canonical(model)))
    source.require_only(table)
    words, kept = tokenizer and DocumentTokenizer(tokenizer), kept_beside(folder)
    length = settings.get("order", {}).get("data.sequence_length", 4096)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f"{output.name}.", output.parent) as scratch:
            (partial := Path(scratch, "model")).mkdir()  # with the usual permissions
            config = _describe(partial, config, length, kept, words or None)
            config["dtype"] = source.read(Address("decoder.final_layernorm.weight")).dtype
            config["architectures"] = [family.model_class]
            transformers.AutoConfig.for_model(family.name, **config).save_pretrained(partial)
            _write_shards(_tensors(source, table, model), partial, shard_bytes)
            sync(*partial.iterdir(), partial)
            _require_free(output)  # again: hours may have passed
            rename(partial, output)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(
            f"--output {output} cannot be written: {getattr(error, 'strerror', error)}; choose "
            "another place."
        ) from error
    return folder, family


def _require_free(output: Path) -> None:
    if os.path.lexists(output):
        raise SettingError(f"{output} exists; remove it, or choose another --output.")


def _check_routing(written: Model) -> None:
    """Settings that leave no trace in the weights' shapes, or in a resumed run's checks."""
    kind = "moe_router_load_balancing_type"
    others = {kind: written[kind]} if str(written.get(kind)).lower() == "sinkhorn" else {}
    others |= {key: v for key, v in written.items() if key.startswith("moe_router_force_") and v}
    for key, value in others.items():
        raise SettingError(
            f"No family of transformers routes as model.{key}={value} does; only a model that "
            "was trained without it can be exported."
        )
    if factor := written.get("moe_expert_capacity_factor"):
        logger.warning("model.moe_expert_capacity_factor=%s is left out: none is dropped", factor)


def _describe(
    folder: Path, config: Json, length: int, kept: Path | None, words: DocumentTokenizer | None
) -> Json:
    """Write the tokenizer, and return the config with its special tokens and its context."""
    rope = config["rope_parameters"]
    stretched = rope.get("factor", 0) * rope.get("original_max_position_embeddings", 0)
    known: dict[str, Any] = dict.fromkeys(_SPECIAL_TOKENS)
    known["max_position_embeddings"] = int(max(length, stretched))
    for path in companions_in(kept):
        if path.name == "config.json":
            known |= {k: v for k, v in published.read_json(path).items() if k in _INHERITED}
        elif not words:
            shutil.copyfile(path, folder / path.name)
    if words:
        known |= words.save(folder)
    elif not any(folder.glob("tokenizer*")):
        logger.warning("the run's tokenizer is not known: to include it, pass --tokenizer")
    return config | known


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
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        shutil.copymode(folder / "config.json", (folder / str(number)).rename(folder / file))
        places |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / published.INDEX).write_text(json.dumps(index, indent=2))
