"""The layer's FP8 and FP4 recipes in Transformer Engine's terms."""

import importlib
from collections.abc import Iterator
from typing import NamedTuple

from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import Problem
from moe_plugin.installed import Installed

# Of each expert's count. The first is enough for every recipe, on both of TE's unfused paths.
ROW_ALIGNMENT, FUSED_ROW_ALIGNMENT = 128, 256


class _Scaling(NamedTuple):
    recipe_class: str  # in transformer_engine.common.recipe
    availability: str  # in transformer_engine.pytorch
    multiple: int  # of which the widths must be
    since: str = "2.13"  # in its fusible operations


_SCALINGS = {
    # 2.18 has it too, but uses cuBLAS versions that later releases avoid for it.
    "blockwise": _Scaling("Float8BlockScaling", "is_fp8_block_scaling_available", 16, since="2.19"),
    "tensorwise": _Scaling("Float8CurrentScaling", "is_fp8_available", 16),
    "mxfp8": _Scaling("MXFP8BlockScaling", "is_mxfp8_available", 32),
    "nvfp4": _Scaling("NVFP4BlockScaling", "is_nvfp4_available", 32),
}


def te_recipe(recipe: Recipe) -> object:
    module = importlib.import_module("transformer_engine.common.recipe")
    make = getattr(module, _SCALINGS[recipe.scaling].recipe_class)
    if recipe.scaling == "nvfp4":
        return make()
    return make(fp8_format=module.Format.HYBRID if recipe.hybrid else module.Format.E4M3)


def reasons_against(te: Installed, problem: Problem) -> Iterator[str]:
    """On the current GPU."""
    if problem.fp8 is None:
        return
    scaling, setting = _SCALINGS[problem.fp8.scaling], f"fp8={problem.fp8.name!r}"
    if not te.is_at_least(scaling.since):
        yield f"{setting} needs TE {scaling.since}, found {te.version}"
    available, reason = getattr(te.pytorch, scaling.availability)(return_reason=True)
    if not available:
        yield f"TE cannot run {setting} here: {reason.rstrip('.')}"
    for name in ("hidden_size", "ffn_hidden_size"):
        if (size := getattr(problem, name)) % scaling.multiple:
            wanted = f"{name} to be a multiple of {scaling.multiple}"
            yield f"{setting} needs {wanted}, not {size}"
