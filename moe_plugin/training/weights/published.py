"""Reads a transformers folder: its config, and its tensors as Megatron's."""

import contextlib
import os
from pathlib import Path

import torch
from torch import Tensor

from moe_plugin.errors import SettingError
from moe_plugin.training.weights.architecture import Json, Model, canonical
from moe_plugin.training.weights.config_json import checked_config, read_json
from moe_plugin.training.weights.families import FAMILIES, Family
from moe_plugin.training.weights.source import Source, say_left_out
from moe_plugin.training.weights.tensor_files import INDEX, SINGLE, TensorFiles
from moe_plugin.training.weights.tensors import EMBEDDING, OUTPUT_LAYER, Address, Rule

TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "tokenization_*.py", "tiktoken.model"),
)
# What a run keeps of its source, for its export. The code is copied and never run.
DESCRIPTION_FILES = (
    *("config.json", "generation_config.json", "configuration_*.py", "modeling_*.py"),
    *TOKENIZER_FILES,
)
_ADAPTER = "adapter_config.json"
WEIGHT_FILES = ("model*.safetensors", INDEX, _ADAPTER)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
BALANCING, COEFFICIENT = "moe_router_load_balancing_type", "moe_aux_loss_coeff"
ACROSS_LAYERS = "moe_aux_loss_across_layers"


def holds_weights(folder: Path) -> bool:
    return os.path.lexists(folder / SINGLE) or os.path.lexists(folder / INDEX)


def read_config(folder: Path) -> tuple[Json, Model]:
    """config.json with transformers' defaults, and the `model` section that it describes."""
    written = read_json(path := folder / "config.json")
    if not (family := FAMILIES.get(str(name := written.get("model_type")))):
        raise SettingError(
            f"{path} has model_type={name!r}, whose weights this trainer cannot map; use a model "
            f"of {', '.join(FAMILIES)}."
        )
    config = checked_config(family, written, path)
    if config["tie_word_embeddings"]:
        # A dry run needs no weights. `Published` reports whatever is wrong with them.
        with contextlib.suppress(SettingError):
            files = TensorFiles(folder, config.get("quantization_config"))
            config["tie_word_embeddings"] = not _has_own_head(files)
    return config, family.to_model(config)


def training_defaults(config: Json, stated: Model) -> Model:
    """Settings that train as transformers would. `stated` is the user's own `model` section."""
    defaults = {
        "hidden_dropout": 0.0,
        "attention_dropout": config["attention_dropout"] or 0.0,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
    }
    # gpt-oss as published names no dtype.
    dtype = config.get("dtype") or ("bfloat16" if config.get("quantization_config") else None)
    if dtype in ("bfloat16", "float16"):
        defaults["params_dtype"] = dtype
    family = FAMILIES[config["model_type"]]
    return defaults | _balancing(family, config, stated) | family.training_defaults(config)


def asks_for_balancing(stated: Model) -> bool:
    return bool(stated.get(ACROSS_LAYERS)) or "aux_loss" in str(stated.get(BALANCING))


def _balancing(family: Family, config: Json, stated: Model) -> Model:
    """transformers has a balancing loss only if `output_router_logits` is set."""
    asked = asks_for_balancing(stated)
    layers = sum(canonical(family.to_model(config))["moe_layer_freq"])
    coefficient = config.get("router_aux_loss_coef")
    if asked and not coefficient and COEFFICIENT not in stated:
        raise SettingError(
            f"model.{BALANCING}={stated.get(BALANCING, 'aux_loss')} has no coefficient, as "
            f"transformers has no balancing loss for this model; set model.{COEFFICIENT}."
        )
    if not (coefficient and layers and (asked or config["output_router_logits"])):
        return {BALANCING: "none", COEFFICIENT: 0}
    # Megatron sums over the layers and divides by top-k. transformers does neither.
    coefficient *= config["num_experts_per_tok"] / layers
    defaults = {BALANCING: "aux_loss", COEFFICIENT: coefficient}
    return defaults if stated.keys() & defaults.keys() else defaults | {ACROSS_LAYERS: True}


def _has_own_head(files: TensorFiles) -> bool:
    """transformers unties an output layer that is stored with other values than the embedding."""
    if not {_EMBEDDING, _HEAD} <= files.names:
        return False
    return not torch.equal(files.read(_EMBEDDING), files.read(_HEAD))


class Published(Source):
    remedy = "fetch the weights and the config.json of one model"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config, model = read_config(folder)
        if (folder / _ADAPTER).exists():
            raise SettingError(
                f"{folder} holds a PEFT adapter, which transformers would apply; merge it into "
                f"the weights, or name a folder without {_ADAPTER}."
            )
        self._family, self._model = FAMILIES[config["model_type"]], canonical(model)
        self._files = TensorFiles(folder, config.get("quantization_config"))
        self._rules = self._find_tensors()
        self.addresses = self._rules.keys()
        self._check_other_tensors()

    def read(self, address: Address) -> Tensor:
        rule = self._rules[address]
        parts = [self._files.read(name, rule.expert) for name in rule.names]
        if not rule.fits(parts, self._model):
            shapes = " and ".join(str(tuple(part.shape)) for part in parts)
            raise SettingError(
                f"{self.folder} holds {self.name_of(address)} as {shapes}, which its config.json "
                f"does not describe; {self.remedy}."
            )
        return rule.ours(parts)

    def name_of(self, address: Address) -> str:
        rule = self._rules.get(address)
        return " and ".join(rule.names) if rule else str(address)

    def require_only(self, used: set[Address]) -> None:
        # A model on the Hub is configured before its weights are here to be compared.
        if OUTPUT_LAYER in self.addresses and OUTPUT_LAYER not in used:
            raise SettingError(
                f"{self.folder} has tie_word_embeddings=true, but its {_HEAD} differs from its "
                "embedding; name that folder as training.init_from, which unties them."
            )
        super().require_only(used)

    def _find_tensors(self) -> dict[Address, Rule]:
        names, rules = self._files.names, {}
        stacked = any(name.endswith(".experts.gate_up_proj") for name in names)
        is_tied = self._model["share_embeddings_and_output_weights"]
        for address, rule in self._family.rules(self._model, stacked):
            if address == EMBEDDING and is_tied and _EMBEDDING not in names and _HEAD in names:
                rule = Rule((_HEAD,))
            if missing := [name for name in rule.names if name not in names]:
                raise SettingError(
                    f"{self.folder} lacks {missing[0]}, which its config.json calls for; "
                    f"{self.remedy}."
                )
            if rule.expert == 0:
                self._files.require_experts(rule.names[0], self._model["num_moe_experts"])
            rules[address] = rule
        return rules

    def _check_other_tensors(self) -> None:
        needed = {name for rule in self._rules.values() for name in rule.names}
        spare = self._files.names - needed
        # transformers too recomputes RoPE's frequencies. A spare head is a copy of the embedding.
        spare = {name for name in spare - {_HEAD} if not name.endswith(".rotary_emb.inv_freq")}
        prefixes = self._family.prediction_layers(spare)
        predicting = {name for name in spare if name.startswith(prefixes)}
        if others := sorted(spare - predicting):
            raise SettingError(
                f"{self.folder} holds {others[0]} ({len(others)} such in all), which its "
                f"config.json has no place for; {self.remedy}."
            )
        say_left_out(self.folder, len(predicting))
