"""`training.init_from`: finds the weights, and completes the config from what they say."""

import dataclasses
import filecmp
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.core.transformer import TransformerConfig

from moe_plugin.errors import RunError, SettingError, first_line
from moe_plugin.training import checkpoint
from moe_plugin.training.checkpoint import folders, kept, storage
from moe_plugin.training.checkpoint.compatibility import ARCHITECTURE
from moe_plugin.training.config import Config, load_config
from moe_plugin.training.config.megatron_config import MODEL_OPTIONS
from moe_plugin.training.config.megatron_fields import typed_section
from moe_plugin.training.config.validation import is_null, shown
from moe_plugin.training.weights import published
from moe_plugin.training.weights.architecture import Model, canonical, differences, recorded
from moe_plugin.training.weights.published import ACROSS_LAYERS, BALANCING, COEFFICIENT
from moe_plugin.training.weights.saved import Saved, find_checkpoint
from moe_plugin.training.weights.source import Source

_REMEDY = (
    "name a transformers folder, a model on the Hugging Face Hub as OWNER/NAME, a run folder or a "
    "torch_dist checkpoint."
)
_PRECISION = ("bf16", "fp16", "params_dtype")
# Megatron-LM's arguments of these names mean something else, or are of another type.
_UNLIKE_ARGUMENTS = ("vocab_size", "activation_func", "num_query_groups", "rotary_base")
_BIAS_RATE = "moe_router_bias_update_rate"
# A new run takes these from a run of ours, where it would otherwise get Megatron's defaults.
_TRAINING_DEFAULTS = (
    *(*_PRECISION, "hidden_dropout", "attention_dropout", "moe_token_dispatcher_type"),
    *("moe_router_dtype", BALANCING, COEFFICIENT, ACROSS_LAYERS, _BIAS_RATE),
)


@dataclasses.dataclass(frozen=True)
class Origin:
    name: str
    defaults: Model
    files: Path | None = None  # The folder with its config.json and tokenizer.
    checkpoint: Path | None = None
    tokenizer: dict[str, Any] = dataclasses.field(default_factory=dict)  # A checkpoint's record.

    def open(self) -> Source:
        """Every rank must call this."""
        if self.checkpoint:
            checkpoint.require_undamaged(self.checkpoint)
            return Saved(self.checkpoint)
        path = Path(self.name).expanduser()
        shards = (*published.DESCRIPTION_FILES, *published.WEIGHT_FILES)
        return published.Published(path if path.exists() else _download(self.name, shards))


def description_files(folder: Path | None) -> list[Path]:
    """The files of a model, other than its weights, that an export needs."""
    if folder is None:
        return []
    found = (path for pattern in published.DESCRIPTION_FILES for path in folder.glob(pattern))
    return [path for path in found if path.is_file()]


def completed(config: Config, weights: str | None = None) -> tuple[Config, Origin | None]:
    """Add the defaults of these weights, or of `training.init_from`, to the `model` section.

    A run that has a checkpoint gets the defaults that it began with, and has no origin to read.
    """
    training = config.training
    run = Path(training.output_dir).expanduser()
    if not weights and (latest := folders.latest(run / "checkpoints")):
        _refuse_another_architecture(config, run, files := _kept_by(latest))
        return _with_defaults(config, _saved_defaults(files, config)), None
    if not (name := weights or training.init_from):
        return config, None
    _refuse_interleaving(config)
    origin = _find(name, config)
    _refuse_contradictions(config, origin)
    load = Path(training.load).expanduser() if training.load and not weights else None
    if load and folders.is_whole(load) and (saved := _saved_defaults(_kept_by(load), config)):
        # That run goes on as it was trained, whatever the source's defaults have since become.
        architecture = {key: value for key, value in origin.defaults.items() if key in ARCHITECTURE}
        others = {key: value for key, value in saved.items() if key not in ARCHITECTURE}
        origin = dataclasses.replace(origin, defaults=architecture | others)
    return _with_defaults(config, origin.defaults), origin


def another_source(setting: str, run: Path, began: str | None) -> SettingError:
    history = f"began from other weights, those of {began}" if began else "began otherwise"
    return SettingError(
        f"{setting} starts a new run, but {run} holds one that {history}; name a new "
        "training.output_dir, or unset it to resume that run."
    )


def _find(name: str, config: Config) -> Origin:
    path = Path(name).expanduser()
    if not published.holds_weights(path) and (saved := find_checkpoint(path)):
        return _from_checkpoint(name, saved, config)
    if not (path.is_dir() or (not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))):
        raise SettingError(f"{name} is not a folder; {_REMEDY}")
    folder = path if path.is_dir() else _download(name, published.DESCRIPTION_FILES)
    if not (folder / "config.json").exists():
        raise SettingError(f"{name} holds no config.json and no checkpoint; {_REMEDY}")
    theirs, model = published.read_config(folder)
    return Origin(name, model | published.training_defaults(theirs, config.model), folder)


def _kept_by(folder: Path) -> Path | None:
    """These two files are read before the ranks can share out the check of a whole checkpoint."""
    names = kept.DEFAULTS, kept.SOURCES
    checkpoint.require_undamaged(
        folder, lambda check, lines: (check(line) for line in lines if line.endswith(names))
    )
    return kept.find(folder)


def _saved_defaults(files: Path | None, config: Config) -> Model:
    defaults = kept.read(files, kept.DEFAULTS)
    stated = config.model
    turned_on = published.asks_for_balancing(stated)
    if turned_on and defaults.get(COEFFICIENT) == 0 and files and (files / "config.json").exists():
        # The run began without a balancing loss, so it has no coefficient of its own.
        fresh = published.training_defaults(published.read_config(files)[0], stated)
        defaults |= {key: fresh[key] for key in (BALANCING, COEFFICIENT)}
    return defaults


def _refuse_another_architecture(config: Config, run: Path, files: Path | None) -> None:
    """This much needs no weights, so a dry run checks it too. `provenance` checks the weights."""
    if not ((name := config.training.init_from) and (began := kept.read(files, kept.DEFAULTS))):
        return
    names = kept.read(files, kept.SOURCES).get("init_from", {}).get("names", [])
    is_new = names and name not in names
    if not (is_new or os.path.exists(Path(name, "config.json").expanduser())):
        return
    try:
        origin = _find(name, config)
    except (OSError, RunError, SettingError):  # A resumed run does not depend on its source.
        return
    # The same file may give other defaults in a later release.
    if files and origin.files and filecmp.cmpfiles(files, origin.files, ["config.json"], False)[0]:
        return
    if origin.defaults and differences(origin.defaults, began):
        first = names[0] if names else "a model of another architecture"
        raise another_source(f"training.init_from={name}", run, first)


def model_of_run(folder: Path, settings: dict[str, Any]) -> tuple[Model, Model]:
    """The architecture of a checkpoint of ours, and its `model` section as it was written."""
    if not settings:  # The earliest checkpoints have none.
        written = load_config(folder.resolve().parents[1] / "config.yaml").model
        return {key: value for key, value in written.items() if key in ARCHITECTURE}, written
    model = recorded(settings)
    for key in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
        if model.pop(key, None):
            raise SettingError(
                f"{folder} holds rows in the order of model.{key}, which only training.load reads."
            )
    written = settings["written"].items()
    return model, {key[6:]: value for key, value in written if key.startswith("model.")}


def _from_checkpoint(name: str, folder: Path, config: Config) -> Origin:
    with folders.held(folder):
        common = storage.read_common(folder)
    if ours := common.get("moe_plugin"):
        checkpoint.require_known_format(folder, ours)
        settings = ours.get("settings", {})
        model, written = model_of_run(folder, settings)
        defaults = model | {key: written[key] for key in _TRAINING_DEFAULTS if key in written}
        # That run may have set keys that had no effect, which a new run would refuse.
        if "aux_loss" not in str(written.get(BALANCING, "aux_loss")).lower():
            defaults[COEFFICIENT] = 0
        if not model.get("moe_router_enable_expert_bias"):
            defaults.pop(_BIAS_RATE, None)
        return Origin(name, defaults, kept.find(folder), folder, settings.get("tokenizer", {}))
    if arguments := common.get("args"):
        _refuse_other_arguments(config, name, vars(arguments))
    return Origin(name, {}, checkpoint=folder)


def _with_defaults(config: Config, defaults: Model) -> Config:
    """A default also gives way to a different key that decides the same thing."""
    stated = config.model.keys() | config.optimizer.keys()
    balancing = str(config.model.get(BALANCING, "aux_loss")).lower()
    dropped = {*_PRECISION} if stated & {*_PRECISION} else set()
    if "aux_loss" not in balancing:
        dropped.add(COEFFICIENT)
    if balancing != "aux_loss":
        dropped.add(ACROSS_LAYERS)
    if COEFFICIENT in stated and defaults.get(COEFFICIENT) == 0:
        dropped.add(BALANCING)
    remaining = {key: value for key, value in defaults.items() if key not in dropped}
    return dataclasses.replace(config, model=remaining | config.model)


def _typed(section: Model) -> Model:
    return typed_section("model", section, TransformerConfig, *MODEL_OPTIONS)


def _refuse_interleaving(config: Config) -> None:
    """Megatron's own modules would take gate rows and up rows as they come."""
    keys = ["moe_shared_expert_glu_interleave_size"]
    keys += ["moe_mlp_glu_interleave_size"] if config.experts.backend == "megatron" else []
    for key in keys:
        if not is_null(value := config.model.get(key)):
            raise SettingError(f"model.{key}={value} cannot take weights from elsewhere; unset it.")


def _refuse_contradictions(config: Config, origin: Origin) -> None:
    if origin.defaults:
        found = differences(_typed(origin.defaults | config.model), _typed(origin.defaults))
        # Name only the config's own keys, as the other differences follow from them.
        _refuse({key: found[key] for key in config.model if key in found}, origin.name)


def _refuse_other_arguments(config: Config, name: str, arguments: dict[str, Any]) -> None:
    """The tensors show the shapes, but only Megatron-LM's arguments say what they compute."""
    for key in ("vocab_size", "num_layers", "hidden_size", "num_attention_heads"):
        if key not in config.model:
            raise SettingError(
                f"model.{key} is missing; for Megatron-LM's checkpoint {name}, describe the whole "
                "model in the config."
            )
    model = _typed(config.model)
    theirs = {
        k: v for k, v in arguments.items() if k in ARCHITECTURE and k not in _UNLIKE_ARGUMENTS
    }
    if "swiglu" in arguments:
        flags = {"swiglu": "silu", "quick_geglu": "quick_gelu", "squared_relu": "squared_relu"}
        theirs["activation_func"] = next((f for k, f in flags.items() if arguments.get(k)), "gelu")
    if base := arguments.get("rotary_base"):
        theirs["rotary_base"] = base
    if canonical(model)["multi_latent_attention"]:  # Its YaRN has other arguments.
        theirs.pop("position_embedding_type", None)
    theirs = {key: value for key, value in theirs.items() if value is not None}
    _refuse(differences(model, model | theirs), name)


def _refuse(found: dict[str, tuple[Any, Any]], name: str) -> None:
    if found:
        lines = "".join(
            f"\n  model.{key} is {shown(ours)} in the config, and {shown(theirs)} there"
            for key, (ours, theirs) in found.items()
        )
        raise SettingError(
            f"The config contradicts the weights of {name}:{lines}\nUse the weights' values."
        )


def _download(name: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*patterns]))
    except Exception as error:  # Its HTTP client raises types of its own.
        raise SettingError(
            f"{name} is no folder here, and the Hugging Face Hub does not give it "
            f"({first_line(error)}); {_REMEDY}"
        ) from error
