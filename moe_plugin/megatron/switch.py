"""Gives MoE layers the fused experts as they are built, whoever made their spec.

Some families make their spec inside the model, where no wrapper of a spec can reach it. All of
them construct a `MoELayer`, so the choice of class is made there.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from wrapt import register_post_import_hook

from moe_plugin.layer.options import Options
from moe_plugin.megatron import coverage
from moe_plugin.megatron.adapter_libraries import patch_adapter_libraries
from moe_plugin.megatron.compat import Scope, apply_patches, patch_megatron
from moe_plugin.megatron.compat.registry import wrap
from moe_plugin.megatron.moe_layer import FusedMoELayer, fused_layer_class

# An attribute of a config. Copies keep it, and as it is no field, checkpoints do not record it.
_REQUEST = "_moe_plugin_request"
_options_for_every_layer: Options | None = None


class _Request:
    """Making one applies the patches, and so does unpickling one in another process."""

    __slots__ = ("options",)  # Megatron-Bridge rewrites whatever in a config has a `__dict__`.

    def __init__(self, options: Options) -> None:
        self.options = options
        watch_models()
        _watch_providers()

    def __reduce__(self) -> tuple:
        return _Request, (self.options,)


def fuse_every_layer(options: Options) -> None:
    global _options_for_every_layer
    _options_for_every_layer = options
    watch_models()


def fuse_layers_of(config: TransformerConfig, options: Options) -> None:
    vars(config)[_REQUEST] = _Request(options)


@functools.cache
def watch_models() -> None:
    """From now on, a model that should have the fused experts is an error without them."""
    patch_megatron()
    apply_patches(Scope.SWITCH)
    patch_adapter_libraries()


@functools.cache
def _watch_providers() -> None:
    register_post_import_hook(_follow_providers, "megatron.bridge.models.model_provider")


# On the base class, so that `inspect.signature(MoELayer)` still describes its `__init__`.
@wrap(Scope.SWITCH, BaseMoELayer, "__new__")
def _choose_class(original: Callable, kind: Any, /, *args: Any, **kwargs: Any) -> BaseMoELayer:
    """A layer becomes ours if its config or `enable()` asks for that."""
    config = args[0] if args else kwargs.get("config")
    if config is None:  # It is being copied.
        return original(kind)
    request = getattr(config, _REQUEST, None)
    options = request.options if request else _options_for_every_layer
    if options and not issubclass(kind, FusedMoELayer):
        kind = fused_layer_class(kind, options)
    layer = original(kind)
    coverage.LAYERS.add(layer)
    return layer


@wrap(Scope.SWITCH, LanguageModule, "__call__")
@wrap(Scope.SWITCH, GPTModel, "build_schedule_plan")  # The 1F1B overlap never calls the model.
def _check_model(original: Callable, model: LanguageModule, /, *args: Any, **kwargs: Any) -> Any:
    """A model's first call is an error if the plugin was asked for and did not reach it."""
    coverage.check_once(model, is_named=hasattr(model.config, _REQUEST))
    return original(model, *args, **kwargs)


def _follow_providers(providers: ModuleType) -> None:
    @wrap(
        Scope.BRIDGE,
        providers.ModelProviderMixin,
        "provide_distributed_model",
        when=lambda provider: hasattr(provider, _REQUEST),
    )
    def provide(original: Callable, provider: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Some providers make a new config from their fields, which loses the request."""
        global _options_for_every_layer
        before = _options_for_every_layer
        _options_for_every_layer = getattr(provider, _REQUEST).options
        try:
            return original(provider, *args, **kwargs)
        finally:
            _options_for_every_layer = before

    apply_patches(Scope.BRIDGE)
