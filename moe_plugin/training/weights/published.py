"""Reads a transformers folder: its config, and its tensors as Megatron's."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from moe_plugin.errors import SettingError
from moe_plugin.training.weights.architecture import Json, Model, canonical
from moe_plugin.training.weights.families import FAMILIES, family_named, model_of
from moe_plugin.training.weights.source import Source, say_left_out
from moe_plugin.training.weights.tensors import Address

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
# What is kept with a run, and exported with its weights.
COMPANIONS = (
    *("config.json", "generation_config.json", "chat_template.*", "special_tokens_map.json"),
    *("tokenizer*", "added_tokens.json", "vocab.json", "merges.txt"),
)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the magnitudes of MXFP4's values


def require_transformers_5() -> None:
    if int(transformers.__version__.split(".")[0]) < 5:
        raise SettingError(
            f"transformers {transformers.__version__} is too old to map a model's config; "
            "pip install 'moe_plugin[transformers]'."
        )


def read_config(folder: Path) -> tuple[Json, Model]:
    """config.json with transformers' defaults, and the `model` section that it describes."""
    require_transformers_5()
    written = read_json(path := folder / "config.json")
    family = family_named(written.pop("model_type", None), str(path))
    if (method := (written.get("quantization_config") or {}).get("quant_method")) not in (
        None,
        "fp8",
        "mxfp4",
    ):
        raise SettingError(
            f"{path} has quant_method={method!r}, and only fp8 and mxfp4 can be read; start from "
            "the model that it was quantised from."
        )
    try:
        config = transformers.AutoConfig.for_model(family.name, **written).to_dict()
    except Exception as error:  # its validators raise types of their own
        raise SettingError(
            f"transformers refuses {path}: {' '.join(str(error).split())}"
        ) from error
    return config, model_of(family, config, str(path))


def read_json(path: Path) -> dict[str, Any]:
    _require_file(path)
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise SettingError(f"{path} is not valid JSON ({error}); fetch it again.") from error
    if not isinstance(document, dict):
        raise SettingError(f"{path} holds no JSON object; fetch it again.")
    return document


class Published(Source):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config, model = read_config(folder)
        self._files = _files_by_tensor(folder)
        self._block = (config.get("quantization_config") or {}).get("weight_block_size")
        stacked = any(name.endswith(".experts.gate_up_proj") for name in self._files)
        self._rules = dict(FAMILIES[config["model_type"]].rules(canonical(model), stacked))
        self.addresses = self._rules.keys()
        self._check_names(config["num_hidden_layers"])

    def read(self, address: Address) -> Tensor:
        rule = self._rules[address]
        parts = [self._dequantised(name, rule.expert) for name in rule.names]
        try:
            return rule.ours(parts)
        except RuntimeError as error:
            shapes = " and ".join(str(tuple(part.shape)) for part in parts)
            raise SettingError(
                f"{self.folder} holds {' and '.join(rule.names)} as {shapes}, which its "
                "config.json does not describe; fetch both again."
            ) from error

    def _check_names(self, layers: int) -> None:
        needed = {name for rule in self._rules.values() for name in rule.names}
        present = {re.sub("_(blocks|scales|scale_inv)$", "", name) for name in self._files}
        if missing := sorted(needed - present):
            raise SettingError(
                f"{self.folder} lacks {missing[0]} ({len(missing)} such in all), which its "
                "config.json calls for; fetch the whole model again."
            )
        # Some writers save RoPE's frequencies, or a tied output layer.
        spare = {name for name in present - needed if not re.search("inv_freq$|^lm_head", name)}
        # The layers after the last predict further tokens.
        further = {name for name in spare if _layer_of(name) >= layers}
        predicts = read_json(self.folder / "config.json").get("num_nextn_predict_layers")
        if others := sorted(spare - further if predicts else spare):
            raise SettingError(
                f"{self.folder} holds {others[0]} ({len(others)} such in all), which its "
                "config.json has no place for; fetch the whole model again."
            )
        say_left_out(self.folder, len(further))

    def _dequantised(self, name: str, index: int | None) -> Tensor:
        if name not in self._files:  # MXFP4: two values to a byte, and a power of two for 32
            blocks, scales = (self._raw(f"{name}_{part}", index) for part in ("blocks", "scales"))
            values = torch.tensor([*_E2M1, *(-float(each) for each in _E2M1)])
            codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
            return values[codes.int()].ldexp_(scales.int()[..., None] - 127).flatten(-2).mT
        tensor = self._raw(name, index)
        if tensor.dtype.itemsize > 1 and tensor.is_floating_point():
            return tensor
        if f"{name}_scale_inv" not in self._files or not self._block:
            raise SettingError(
                f"{self.folder} holds {name} in {tensor.dtype} with no scales by block; convert "
                "the model to bfloat16."
            )
        rows, columns = (
            torch.arange(n) // each for n, each in zip(tensor.shape, self._block, strict=True)
        )
        return tensor.float().mul_(self._raw(f"{name}_scale_inv", index)[rows][:, columns])

    def _raw(self, name: str, index: int | None) -> Tensor:
        # Opened for each tensor, or all the pages that were read would stay mapped.
        with safetensors.safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name) if index is None else file.get_slice(name)[index]


def _layer_of(name: str) -> int:
    return int(found[1]) if (found := re.match(r"model\.layers\.(\d+)\.", name)) else -1


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    names = [SINGLE]
    if not (folder / SINGLE).exists():  # transformers prefers it too
        if not (folder / INDEX).exists():
            raise SettingError(
                f"{folder} has neither {SINGLE} nor {INDEX}; fetch them or, if the weights are in "
                "another format, write them with transformers' save_pretrained."
            )
        names = sorted({*read_json(folder / INDEX).get("weight_map", {}).values()})
    files: dict[str, Path] = {}
    for path in (folder / name for name in names):
        _require_file(path)
        try:
            with safetensors.safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        except safetensors.SafetensorError as error:
            raise SettingError(
                f"{path} is cut short or damaged ({error}); fetch it again."
            ) from error
    return files


def _require_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}; fetch it again.") from error
    if start.startswith(b"version https://git-lfs"):
        raise SettingError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
