"""Finds a model's experts in transformers, by building the model with no weights."""

import copy
import functools
import os
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from moe_plugin.backends.activation import Activation
from moe_plugin.bench.shapes import Shape
from moe_plugin.errors import SettingError, first_line
from moe_plugin.functional.reference import activate
from moe_plugin.installed import require_transformers_5
from moe_plugin.transformers import register
from moe_plugin.transformers.activation import Match, match_activation
from moe_plugin.transformers.coverage import NAME
from moe_plugin.transformers.packed import matrices_shape

_REMEDY = (
    "name a transformers folder, its config.json, a model on the Hugging Face Hub as OWNER/NAME, "
    "a recipe or a training YAML."
)
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class Found(NamedTuple):
    experts: Any  # on the meta device
    top_k: int
    layers: int
    dtype: torch.dtype


def read(name: str) -> Found:
    """If the model has MoE layers of several sizes, return the size that most of them have."""
    model = _skeleton(name, config := _config(name))
    by_size = defaultdict(list)
    for path, module in model.named_modules():
        if hasattr(module, "is_transposed"):  # which the registry's decorator sets
            by_size[module.down_proj.shape].append(path)
    if not by_size:
        has_experts = any("expert" in path for path, _ in model.named_modules())
        what = "experts that bypass transformers' registry" if has_experts else "no MoE layer"
        raise SettingError(
            f"{name} is a {config.model_type} model with {what}, so the plugin cannot run it; "
            "name a mixture of experts such as Qwen3-MoE, Mixtral, gpt-oss or DeepSeek-V3."
        )
    paths = max(by_size.values(), key=len)
    experts = model.get_submodule(paths[0])
    block = model.get_submodule(paths[0].rpartition(".")[0])
    dtype = config.dtype if config.dtype in (torch.float16, torch.float32) else torch.bfloat16
    return Found(experts, _top_k(name, block, experts), len(paths), dtype)


def shape_of(experts: Any, rows: int) -> Shape:
    """Experts that the plugin cannot run are refused, as they would be at their first call."""
    count, hidden, width = matrices_shape(experts, "down_proj")
    with torch.device("meta"):
        batch = torch.empty(1, hidden), torch.empty(1, 1, dtype=torch.long), torch.empty(1, 1)
    switched(experts, NAME).float()(*batch)
    return Shape(
        hidden, width, count, rows, **activation_of(experts).options, bias=experts.has_bias
    )


def experts_like(shape: Shape) -> Any:
    """For a training config, which has no family: a plain module in transformers' registry."""
    from transformers.integrations.moe import use_experts_implementation

    problem = shape.problem(torch.float32, torch.device("meta"))
    activation = problem.activation

    @use_experts_implementation(has_bias=shape.bias, has_gate=activation.gated)
    class Experts(nn.Module):
        def __init__(self, _config: object) -> None:
            super().__init__()
            names = "gate_up_proj" if activation.gated else "up_proj", "down_proj"
            for name, sizes in zip(names, problem.weight_shapes(), strict=True):
                setattr(self, name, nn.Parameter(torch.empty(1, *sizes, device="meta")))
            self.act_fn: Any = nn.functional.silu
            if activation != Activation.named("swiglu"):
                self.act_fn = self._apply_gate = functools.partial(activate, activation=activation)

    return Experts(SimpleNamespace(_experts_implementation="grouped_mm"))


def meta_experts(shape: Shape, implementation: str) -> Any:
    """Qwen3's class, or gpt-oss's with its transposed and interleaved weights."""
    from transformers import AutoConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    activation = shape.problem(torch.float32, torch.device("meta")).activation
    kinds: dict[tuple[Activation, bool], tuple[str, Any]] = {
        (Activation.named("swiglu"), False): ("qwen3_moe", Qwen3MoeExperts),
        (Activation.named("quick_geglu", 7.0, 1.0), True): ("gpt_oss", GptOssExperts),
    }
    if (activation, shape.bias) not in kinds:
        raise SettingError(
            f"--mode lora runs plain SwiGLU experts and gpt-oss's, not {shape.activation} with "
            f"clamp={shape.clamp} and bias={shape.bias}; give the sizes as --shape HxFxExR."
        )
    family, experts_class = kinds[activation, shape.bias]
    config = AutoConfig.for_model(
        family,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.ffn_hidden_size,
        moe_intermediate_size=shape.ffn_hidden_size,
        num_local_experts=shape.num_experts,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        return experts_class(config)


def activation_of(experts: Any) -> Match:
    match = match_activation(experts, matrices_shape(experts, "down_proj")[2])
    assert match is not None, "the plugin has this activation"
    return match


def switched(experts: Any, implementation: str) -> Any:
    """A copy of experts that have no weights yet."""
    register()
    experts = copy.deepcopy(experts)
    experts.config._experts_implementation = implementation
    return experts


def _config(name: str) -> Any:
    import transformers

    require_transformers_5(transformers.__version__)
    path = Path(name).expanduser()
    path = (path / "config.json" if path.is_dir() else path) if path.exists() else _download(name)
    if not os.path.isfile(path):
        raise SettingError(f"{name} holds no config.json; {_REMEDY}")
    try:
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # Its validators raise types of their own.
        raise _refusal(name, error) from error


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # Its HTTP client raises types of its own.
        raise SettingError(
            f"{name} is no file or folder here, and the Hugging Face Hub does not give its "
            f"config.json ({first_line(error)}); {_REMEDY}"
        ) from error


def _skeleton(name: str, config: Any) -> Any:
    import transformers

    register()  # A config may name it.
    # Some families, such as those with several modalities, have no entry in `AutoModel`.
    named = (getattr(transformers, kind, None) for kind in config.architectures or ())
    kind = None if type(config) in transformers.MODEL_MAPPING else next(filter(None, named), None)
    try:
        with torch.device("meta"):
            if kind is not None:
                return kind(config)
            return transformers.AutoModel.from_config(config, trust_remote_code=False)
    except Exception as error:  # A model fails on a bad config in any way.
        raise _refusal(name, error) from error


def _refusal(name: str, error: Exception) -> SettingError:
    cause = " ".join(str(error).strip().partition("\n\n")[0].split()).partition(". ")[0].rstrip(".")
    return SettingError(
        f"transformers cannot build {name} with its own code ({cause}); correct the config.json, "
        "upgrade transformers, or describe the model in a training YAML."
    )


def _top_k(name: str, block: Any, experts: Any) -> int:
    """The router knows best, as a config may have one value for each layer."""
    of_modules = [getattr(module, "top_k", None) for module in block.modules()]
    for value in (*of_modules, *(getattr(experts.config, key, None) for key in _TOP_K_KEYS)):
        if isinstance(value, int) and 0 < value <= len(experts.down_proj):
            return value
    raise SettingError(
        f"{name} does not say how many of its {len(experts.down_proj)} experts a token goes to; "
        "set num_experts_per_tok in its config.json."
    )
