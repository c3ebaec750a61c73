"""Puts the fused experts into a Megatron spec or model config."""

import copy
import dataclasses
import functools
from typing import Any, TypeVar

from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec

from moe_plugin.errors import SettingError
from moe_plugin.layer.options import Options
from moe_plugin.megatron.compat import patch_megatron
from moe_plugin.megatron.moe_layer import class_and_submodules, fused_layer_class
from moe_plugin.megatron.switch import fuse_layers_of, watch_models
from moe_plugin.megatron.versions import megatron_at_least

Spec = TypeVar("Spec")


def with_fused_experts(
    spec: Spec,
    backend: str = "auto",
    *,
    layout: str | None = None,
    delay_wgrad: bool = False,
    fp8: str | None = None,
    fused_routing: bool = True,
    verify: int = 0,
) -> Spec:
    """Return a copy of a spec or a model config in which every MoE layer has the fused experts.

    The experts take their sizes, activation, bias, dtype and initialisation from the
    `TransformerConfig` when the model is built. Routers and shared experts stay Megatron's own.

    Args:
        spec: A `ModuleSpec`, a block's submodules or a list of those, or a model config or provider
            from Megatron or Megatron-Bridge. It must have an MoE layer, unless it is the block of
            one pipeline stage.
        backend: The kernels to run: "cuda", "triton", "te", "torch" or "auto".
        layout: "per_expert" for `TEGroupedMLP`'s parameters, or "stacked" for one weight and bias
            per projection. The default is "per_expert", unless the config sets
            `moe_single_grouped_weight` or `moe_single_grouped_bias`.
        delay_wgrad: Whether to compute the weight gradients while the dispatcher communicates in
            backward. Megatron's own switches for delaying them work without this.
        fp8: An FP8 recipe for the experts alone, as in `GroupedMLP`. By default they follow the
            config's `fp8` and `fp8_recipe`, or its `fp4`.
        fused_routing: Whether the experts sort the tokens themselves, where that saves the
            dispatcher a copy. False keeps Megatron's dispatchers.
        verify: The number of micro-batches on which to compare each layer's output and gradients
            with a plain reference. The job stops if they differ, and is otherwise unaffected.
    """
    options = Options(backend, layout, delay_wgrad, fp8, fused_routing, verify)
    patch_megatron()  # Here, because a pipeline stage may build no MoE layer.
    if _transformer_configs(spec):
        return _fused_config(spec, options)
    fused = _replace_layers(spec, options)
    if fused is not spec:
        watch_models()
    elif not _is_pipeline_stage(spec):
        raise SettingError(
            f"The {type(spec).__name__} given to with_fused_experts has no MoE layer; "
            "build it with num_experts (num_moe_experts in the config)."
        )
    return copy.copy(fused)


def _transformer_configs(config: Any) -> dict[str | None, TransformerConfig]:
    """By field. A provider is such a config itself, and has the key None."""
    fields: dict = vars(config) if dataclasses.is_dataclass(config) else {}
    candidates = {None: config, **fields}
    return {name: each for name, each in candidates.items() if isinstance(each, TransformerConfig)}


def _fused_config(config: Any, options: Options) -> Any:
    """The config's spec stays as it is. A family may ignore it, or insist on Megatron's classes."""
    copies = {name: copy.copy(each) for name, each in _transformer_configs(config).items()}
    for each in copies.values():
        fuse_layers_of(each, options)
    return _copy_with(copies.pop(None, config), copies)


class _GptSpec:
    """The default GPT spec with the fused experts, for `--spec moe_plugin.megatron gpt_spec`.

    It reads the options of `with_fused_experts` from the environment variable MOE_PLUGIN_OPTIONS,
    as in "backend=triton,delay_wgrad=true".
    """

    # Not a function, whose name a checkpoint's run_config.yaml would hold and its loaders refuse.
    # An object with no name is left out, so they take Megatron's default, which has the same keys.

    def __call__(self, model_config: Any, vp_stage: int | None = None) -> Any:
        if not megatron_at_least("0.19"):
            raise SettingError(
                "gpt_spec needs megatron-core 0.19 or later; drop --spec, and start the job with "
                "moe-plugin run."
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
        fuse_layers_of(model_config.transformer, Options.from_environment())
        return default_layer_spec(model_config, vp_stage)


gpt_spec = _GptSpec()


class _HybridSpec(ModuleSpec):
    def to_cfg_dict(self) -> None:
        """A checkpoint records it as the default spec. Megatron cannot load one spelt out."""


def default_hybrid_spec() -> ModuleSpec:
    """For `--spec moe_plugin.megatron hybrid_spec`, with its options from MOE_PLUGIN_OPTIONS."""
    if megatron_at_least("0.18"):
        from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec as spec
    else:
        from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec as spec
    return _HybridSpec(**vars(with_fused_experts(spec, **vars(Options.from_environment()))))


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


def _copy_with(instance: Any, fields: dict) -> Any:
    duplicate = copy.copy(instance)
    vars(duplicate).update(fields)
    return duplicate
