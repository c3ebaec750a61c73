"""An export's config.json: the source's, with only what training changed."""

from pathlib import Path

import torch

from moe_plugin.training.weights.architecture import Json, Model, differences
from moe_plugin.training.weights.config_json import read_json, with_defaults
from moe_plugin.training.weights.families import FAMILIES, Family

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_DTYPES = ("dtype", "torch_dtype")
_ROPE = ("rope_parameters", "rope_theta", "rope_scaling")


def exported_config(
    family: Family, model: Model, dtype: torch.dtype, length: int, source: Path
) -> Json:
    """`source` is the source's config.json, if it exists. `length` is that of a training sample."""
    wanted = family.to_config(model)
    rope = wanted.pop("rope_parameters")
    config, current = _starting_point(family, source)
    before = current and family.to_model(current)
    if not before or differences(model, before):
        config |= {key: value for key, value in wanted.items() if current.get(key, ...) != value}

    has_new_rope = not before or family.to_config(before)["rope_parameters"] != rope
    if has_new_rope:
        stretched = rope.get("factor", 0) * rope.get("original_max_position_embeddings", 0)
        length = max(length, int(stretched))
    if length > (current | config).get("max_position_embeddings", 0):
        config["max_position_embeddings"] = length
        has_new_rope |= rope["rope_type"] == "yarn"  # whose defaults follow that key
    if has_new_rope or not config.keys() & _ROPE:
        config = {key: value for key, value in config.items() if key not in _ROPE}
        config["rope_parameters"] = rope
    # transformers 4 reads only these two spellings, and silently has defaults for them.
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    config["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        config["rope_scaling"] = config.get("rope_scaling") or scaling
    elif "rope_parameters" in config:
        config.setdefault("rope_scaling", None)

    # The export is not quantised, and has no layers for multi-token prediction.
    config.pop("quantization_config", None)
    config |= family.exported_config
    for other, key in family.synonyms.items():
        if other in config:
            config[other] = config.setdefault(key, config[other])  # transformers 4 has only `key`
    dtypes = [key for key in _DTYPES if key in config] or _DTYPES
    config |= dict.fromkeys(dtypes, str(dtype).removeprefix("torch."))
    if not _has_its_code(config, source.parent):
        del config["auto_map"]
    return config | {"model_type": family.name, "architectures": [family.model_class]}


def _starting_point(family: Family, source: Path) -> tuple[Json, Json]:
    """The keys to keep and, if they describe a model of this family, what they amount to."""
    if not source.exists():
        return dict.fromkeys(TOKEN_IDS), {}  # or the family's default ids would apply
    written = read_json(source)
    complete = with_defaults(FAMILIES[written["model_type"]], written, source)
    if written["model_type"] == family.name:
        return written, family.fixed_config | complete
    return {key: complete.get(key) for key in (*TOKEN_IDS, "max_position_embeddings")}, {}


def _has_its_code(config: Json, folder: Path) -> bool:
    """Earlier releases did not keep the modules that `auto_map` names."""
    classes = [each for each in (config.get("auto_map") or {}).values() if isinstance(each, str)]
    local = [each.partition(".")[0] for each in classes if "--" not in each]
    return all((folder / f"{module}.py").exists() for module in local)
