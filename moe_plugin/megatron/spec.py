"""Puts the fused experts into a Megatron spec."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec

from moe_plugin.errors import SettingError
from moe_plugin.layer.options import Options
from moe_plugin.megatron.compat import patch_megatron
from moe_plugin.megatron.in_place_of import InPlaceOf
from moe_plugin.megatron.moe_layer import class_and_submodules, fused_layer_class
from moe_plugin.megatron.versions import megatron_at_least

Spec = TypeVar("Spec")
_SPEC_FIELD = "transformer_layer_spec"


def with_fused_experts(
    spec: Spec,
    backend: str = "auto",
    *,
    layout: str | None = None,
    delay_wgrad: bool = False,
    fp8: str | None = None,
    fused_routing: bool = True,
) -> Spec:
    """Return a copy of a spec or a model config in which every MoE layer has the fused experts.

    Sizes, activation, bias, dtype and initialisation come from the `TransformerConfig` when the
    model is built. Routers and shared experts stay Megatron's own.

    Args:
        spec: A `ModuleSpec`, a block's submodules, or a list of them; or a model config or
            provider of Megatron's or Megatron-Bridge's.
        backend: As for `GroupedMLP`.
        layout: As for `GroupedMLP`. By default "per_expert", which has `TEGroupedMLP`'s
            parameters, unless the config sets `moe_single_grouped_weight` or `_bias`.
        delay_wgrad: Run each layer's wgrad beside its dispatch backward. Megatron's own switches
            for delayed wgrad are honoured without this.
        fp8: As for `GroupedMLP`. By default the config's `fp8` and `fp8_recipe`, or `fp4`, decide.
        fused_routing: Let the experts sort the tokens, where that spares the dispatcher a copy.
    """
    options = Options(backend, layout, delay_wgrad, fp8, fused_routing)
    patch_megatron()  # Here, because a pipeline stage may build no MoE layer.
    if dataclasses.is_dataclass(spec) and _SPEC_FIELD in vars(spec):
        return _copy_with(spec, {_SPEC_FIELD: _fused_field(vars(spec)[_SPEC_FIELD], options)})
    return _fused(spec, options)


def _fused(spec: Any, options: Options) -> Any:
    fused = _replace_layers(spec, options)
    if fused is spec and not _is_pipeline_stage(spec):
        raise SettingError(
            f"The {type(spec).__name__} given to with_fused_experts has no MoE layer; "
            "build it with num_experts (num_moe_experts in the config)."
        )
    return copy.copy(fused)


def _fused_field(field: Any, options: Options) -> Any:
    """A model config holds a spec, a function that makes one, or None for Megatron's."""
    if isinstance(field, InPlaceOf):
        field = field.original
    if field is None:
        from megatron.training.models.gpt import default_layer_spec

        field = default_layer_spec
    if isinstance(field, ModuleSpec) or not callable(field):
        return _fused(field, options)
    return InPlaceOf(field).calling(functools.partial(_fused_result, field, options))


def _fused_result(make: Callable, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    return _fused(make(*args, **kwargs), options)


class _GptSpec:
    """For `--spec moe_plugin.megatron gpt_spec`: the spec that the job has anyway, fused.

    The environment variable MOE_PLUGIN_OPTIONS holds the arguments of `with_fused_experts`, as in
    "backend=triton,delay_wgrad=true".
    """

    # Not a function, whose name a checkpoint's run_config.yaml would hold and its loaders refuse.
    # An object with no name is left out, so they take Megatron's default, which has the same keys.

    def __call__(self, model_config: Any, vp_stage: int | None = None) -> Any:
        if not megatron_at_least("0.19"):
            raise SettingError(
                "gpt_spec needs megatron-core 0.19 or later; call with_fused_experts in the job's "
                "model builder instead."
            )
        if not hasattr(model_config, "transformer"):
            raise SettingError(
                f"gpt_spec would take the place of this {type(model_config).__name__}'s own "
                "layers; write cfg.model = with_fused_experts(cfg.model) instead."
            )
        from megatron.training.models.gpt import default_layer_spec

        if not model_config.transformer.num_moe_experts:
            raise SettingError(
                "gpt_spec has no MoE layer to fuse; pass --num-experts, or drop --spec."
            )
        options = vars(Options.from_environment())
        return with_fused_experts(default_layer_spec(model_config, vp_stage), **options)


gpt_spec = _GptSpec()


def _is_pipeline_stage(spec: Any) -> bool:
    """A block is one pipeline stage's share of the layers, and may rightly have no experts."""
    return (
        hasattr(spec, "layer_specs")
        and parallel_state.model_parallel_is_initialized()
        and parallel_state.get_pipeline_model_parallel_world_size() > 1
    )


def _replace_layers(spec: Any, options: Options) -> Any:
    """Copy the path down to each MoE layer. What leads to none is returned as it is.

    Specs nest differently in every release and model family, so this follows any container.
    """
    kind, submodules = class_and_submodules(spec)
    if isinstance(submodules, MoESubmodules):
        fused = fused_layer_class(kind, options)
        if isinstance(spec, ModuleSpec):
            return _copy_with(spec, {"module": fused})
        return functools.partial(fused, *spec.args, **spec.keywords)
    if isinstance(spec, functools.partial):
        keywords = _replace_layers(spec.keywords, options)
        unchanged = keywords is spec.keywords
        return spec if unchanged else functools.partial(spec.func, *spec.args, **keywords)

    is_dataclass = dataclasses.is_dataclass(spec) and not isinstance(spec, type)
    if is_dataclass or isinstance(spec, dict):
        children = dict(vars(spec) if is_dataclass else spec)
    elif type(spec) in (list, tuple):
        children = dict(enumerate(spec))
    else:
        return spec
    replaced = {key: _replace_layers(child, options) for key, child in children.items()}
    if all(replaced[key] is child for key, child in children.items()):
        return spec
    if is_dataclass:
        return _copy_with(spec, replaced)
    return replaced if isinstance(spec, dict) else type(spec)(replaced.values())


def _copy_with(instance: Any, fields: dict[str, Any]) -> Any:
    duplicate = copy.copy(instance)
    vars(duplicate).update(fields)
    return duplicate
