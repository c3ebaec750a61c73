"""Which FP8 recipe a layer's experts run, by the plugin's option or by Megatron's settings.

It is fixed when the model is built, not read from Transformer Engine's autocast, so a recomputed
forward cannot differ from the first.
"""

import os
import warnings
import weakref
from typing import Any

import torch
from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.transformer import TransformerConfig

from moe_plugin.backends.engine import Engine
from moe_plugin.backends.fp8 import BLOCKWISE, RECIPES
from moe_plugin.errors import SettingError
from moe_plugin.installed import capability_of, current_device
from moe_plugin.layer.grouped_mlp import GroupedMLP
from moe_plugin.notices import say_once

_ANY_SCALES = "NVTE_FP8_BLOCK_SCALING_FP32_SCALES"


def resolve_recipe(config: TransformerConfig, requested: str | None) -> str | None:
    recipe = requested or _megatrons_recipe(config)
    if recipe and not config.fp8_wgrad:
        raise SettingError(
            "fp8_wgrad=False is not supported by the fused experts: all six GEMMs run in FP8. "
            "Unset it, or use Megatron's own experts."
        )
    return recipe


def check_scales(recipe: str | None, engine: Engine) -> None:
    """For a recipe that the experts take from Megatron's settings."""
    if recipe in BLOCKWISE and os.environ.get(_ANY_SCALES) == "1" and engine.kernels is not None:
        raise SettingError(
            f"{_ANY_SCALES}=1 cannot be honoured by the {engine.name!r} backend, whose scales are "
            f"powers of two. Unset it, use backend='te', or accept them with fp8={recipe!r}."
        )


def _megatrons_recipe(config: TransformerConfig) -> str | None:
    if not (config.fp8 or config.fp4):
        return None
    field = "fp8_recipe" if config.fp8 else "fp4_recipe"
    scaling = getattr(config, field)
    scaling = getattr(scaling, "value", scaling)  # an enum or a string
    if (recipe := recipe_named(scaling, config.fp8)) is None:
        raise SettingError(
            f"{field}={scaling!r} is not supported by the fused experts; use tensorwise or "
            "blockwise, keep it for the other layers and give the experts the plugin's option "
            "fp8=blockwise, or use Megatron's own experts."
        )
    return recipe


def point_out_blockwise(recipe: str | None) -> None:
    """Once, from the first rank, and only where it pays. The job's numerics are its own choice."""
    is_tensorwise = (recipe or "").startswith("tensorwise")
    if (
        is_tensorwise
        and capability_of(current_device()) == (9, 0)
        and torch.distributed.get_rank() == 0
    ):
        say_once(
            "Under fp8_recipe=tensorwise the experts run unfused, on Transformer Engine. The "
            "plugin's option fp8=blockwise (MOE_PLUGIN_OPTIONS, with_fused_experts or experts.fp8) "
            "runs them on its fused kernels, with scales by block; other layers keep the recipe."
        )


def recipe_named(scaling: str, fp8_format: str | None) -> str | None:
    """Ours for Megatron's `fp8_recipe` and `fp8`, if we have it."""
    name = f"{scaling}_hybrid" if fp8_format == "hybrid" else scaling
    return name if name in RECIPES else None


def stays_unquantised(
    config: TransformerConfig, layer_number: int | None, is_mtp_layer: bool
) -> bool:
    """Whether the config keeps this layer out of FP8. The number is None until it is set."""
    if is_mtp_layer:  # These are numbered separately.
        return getattr(config, "keep_mtp_in_bf16", False)
    # 0.16 marks multi-token prediction layers only by numbers beyond the last.
    if layer_number is None or layer_number > config.num_layers:
        return False
    return is_first_last_bf16_layer(config, layer_number - 1)


def quantises_parameters(config: TransformerConfig) -> bool:
    return config.fp8_param or getattr(config, "fp4_param", False)


_unreported: "weakref.WeakSet[GroupedMLP]" = weakref.WeakSet()


def report_unquantised_parameters(experts: GroupedMLP, config: TransformerConfig) -> None:
    """Warn once for the whole rank, at the first forward, when all of its layers are built."""

    def report(*_: Any) -> None:
        hook.remove()
        if not _unreported:
            return
        parameters = (each for layer in _unreported for each in layer.named_parameters())
        gib = sum(each.numel() for name, each in parameters if ".weight" in name) / 2**30
        _unreported.clear()
        name, itemsize = ("fp8_param", 1) if config.fp8_param else ("fp4_param", 0.5)
        kept = config.params_dtype.itemsize
        warnings.warn(
            f"{name}=True does not reach the fused experts, whose weights stay "
            f"{config.params_dtype}: {kept * gib:.3g} GiB on each rank of this stage, up to "
            f"{(kept - itemsize) * gib:.3g} GiB more than quantised ones.",
            stacklevel=1,
        )

    _unreported.add(experts)
    hook = experts.register_forward_pre_hook(report)
