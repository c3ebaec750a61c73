"""`training.init_from`: finds the weights, and completes the config from what they say."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.core.transformer import TransformerConfig

from moe_plugin.errors import SettingError
from moe_plugin.files import replace_file, writing
from moe_plugin.training import checkpoint
from moe_plugin.training.checkpoint import folders, storage
from moe_plugin.training.checkpoint.compatibility import ARCHITECTURE
from moe_plugin.training.config import Config, load_config
from moe_plugin.training.config.megatron_config import MODEL_OPTIONS
from moe_plugin.training.config.megatron_fields import typed_section
from moe_plugin.training.config.validation import is_null, shown
from moe_plugin.training.weights import published
from moe_plugin.training.weights.architecture import Model, canonical, differences, recorded
from moe_plugin.training.weights.families import Json
from moe_plugin.training.weights.saved import Saved, find_checkpoint
from moe_plugin.training.weights.source import Source

# In the run folder: what the run and its export need of the origin, but for its weights.
KEPT = "origin.kept"
_DEFAULTS = "defaults.json"
_PRECISION = ("bf16", "fp16", "params_dtype")
# Megatron-LM's arguments of these names mean something else, or are of another type.
_UNLIKE_ARGUMENTS = ("vocab_size", "activation_func", "num_query_groups", "rotary_base")
# How a run of ours was trained, where a new one would otherwise get Megatron's defaults.
_HABITS = (
    *(*_PRECISION, "hidden_dropout", "attention_dropout", "moe_token_dispatcher_type"),
    *("moe_router_dtype", "moe_router_load_balancing_type", "moe_aux_loss_coeff"),
)


@dataclasses.dataclass(frozen=True)
class Origin:
    name: str
    defaults: Model
    companions: Path | None = None  # the folder of its config.json and tokenizer
    checkpoint: Path | None = None

    def open(self) -> Source:
        """Every rank must call it."""
        if self.checkpoint:
            checkpoint.require_undamaged(self.checkpoint)
            return Saved(self.checkpoint)
        path = Path(self.name).expanduser()
        shards = (*published.COMPANIONS, published.INDEX, "model*.safetensors")
        return published.Published(path if path.exists() else _download(self.name, shards))


def keep_origin(origin: Origin | None, run: Path) -> None:
    """For a run that has no checkpoint yet. What an earlier start kept no longer holds."""
    kept, files = run / KEPT, {}
    if origin:
        files = {path.name: path.read_bytes() for path in companions_in(origin.companions)}
        files[_DEFAULTS] = json.dumps(origin.defaults).encode()
    with writing(kept):
        if (kept / _DEFAULTS).exists():
            for stale in (*companions_in(kept), kept / _DEFAULTS):
                stale.unlink()
        for name, content in files.items():
            kept.mkdir(exist_ok=True)
            replace_file(kept / name, content)


def companions_in(folder: Path | None) -> list[Path]:
    found = (
        path for each in published.COMPANIONS for path in (folder.glob(each) if folder else ())
    )
    return [path for path in found if path.is_file()]


def completed(config: Config, weights: str | None = None) -> tuple[Config, Origin | None]:
    """With the defaults of these weights or of `training.init_from`, unless the run has begun."""
    if not (name := weights or config.training.init_from):
        return config, None
    run = Path(config.training.output_dir).expanduser()
    if not weights and folders.latest(run / "checkpoints"):
        if not (run / KEPT / _DEFAULTS).exists():
            return config, None
        return _with(config, published.read_json(run / KEPT / _DEFAULTS)), None
    _refuse_interleaving(config)
    path = Path(name).expanduser()
    if saved := find_checkpoint(path):
        origin = _checkpoint(name, saved, config)
    elif path.is_dir() or (not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        folder = path if path.is_dir() else _download(name, published.COMPANIONS)
        if not (folder / "config.json").exists():
            raise SettingError(f"{name} holds no config.json and no checkpoint; {_REMEDY}")
        theirs, model = published.read_config(folder)
        origin = Origin(name, model | _habits_of(theirs), folder)
    else:
        raise SettingError(f"{name} is not a folder; {_REMEDY}")
    _refuse_contradictions(config, origin)
    return _with(config, origin.defaults), origin


_REMEDY = (
    "name a transformers folder, a model on the Hugging Face Hub as OWNER/NAME, a run folder or a "
    "torch_dist checkpoint."
)


def model_of_run(folder: Path, settings: dict[str, Any]) -> tuple[Model, Model]:
    """Of a checkpoint of ours: its architecture, and its `model` section as written."""
    if not settings:  # the earliest have none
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


def kept_beside(folder: Path) -> Path | None:
    """What a checkpoint's run has kept of its own origin."""
    kept = folder.absolute().parent.parent / KEPT
    return kept if (kept / _DEFAULTS).exists() else None


def _checkpoint(name: str, folder: Path, config: Config) -> Origin:
    common = storage.read_common(folder)
    if ours := common.get("moe_plugin"):
        checkpoint.require_known_format(folder, ours)
        model, written = model_of_run(folder, ours.get("settings", {}))
        habits = {key: written[key] for key in _HABITS if key in written}
        return Origin(name, model | habits, kept_beside(folder), folder)
    if arguments := common.get("args"):
        _refuse_other_arguments(config, name, vars(arguments))
    return Origin(name, {}, checkpoint=folder)


def _habits_of(config: Json) -> Model:
    coefficient = config.get("router_aux_loss_coef", 0)
    habits = {
        "hidden_dropout": 0.0,
        "attention_dropout": config.get("attention_dropout", 0.0),
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "aux_loss" if coefficient else "none",
        "moe_aux_loss_coeff": coefficient,
    }
    if jitter := config.get("router_jitter_noise"):
        habits["moe_input_jitter_eps"] = jitter
    # gpt-oss as published names no dtype.
    dtype = config.get("dtype") or ("bfloat16" if config.get("quantization_config") else None)
    return habits | ({"params_dtype": dtype} if dtype in ("bfloat16", "float16") else {})


def _with(config: Config, defaults: Model) -> Config:
    """A default gives way to a key that says the same thing in other words."""
    stated = config.model.keys() | config.optimizer.keys()
    dropped = {*_PRECISION} if stated & {*_PRECISION} else set()
    if "aux_loss" not in str(config.model.get("moe_router_load_balancing_type", "aux_loss")):
        dropped.add("moe_aux_loss_coeff")
    if "moe_aux_loss_coeff" in stated and defaults.get("moe_aux_loss_coeff") == 0:
        dropped.add("moe_router_load_balancing_type")
    kept = {key: value for key, value in defaults.items() if key not in dropped}
    return dataclasses.replace(config, model=kept | config.model)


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
        # Only the config's own keys: the others follow from them.
        _refuse({key: found[key] for key in config.model if key in found}, origin.name)


def _refuse_other_arguments(config: Config, name: str, arguments: dict[str, Any]) -> None:
    """Shapes show in the tensors, but what they compute only in Megatron-LM's arguments."""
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
    if canonical(model)["multi_latent_attention"]:  # whose YaRN has other arguments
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
    except Exception as error:  # those of its HTTP client too
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SettingError(
            f"{name} is no folder here, and the Hugging Face Hub does not give it ({cause}); "
            f"{_REMEDY}"
        ) from error
