"""`enable()`. This file imports nothing large, because every Python under `run` loads it."""

import dataclasses
import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from moe_plugin.layer.options import Options


def enable(backend: str | None = None, **options: Any) -> None:
    """Turn the plugin on for this process.

    Call this before building the model. Every Megatron MoE layer then gets the fused experts, and
    transformers accepts `experts_implementation="moe_plugin"`. This call imports neither library.

    It takes the options of `moe_plugin.megatron.with_fused_experts`, and reads any that you leave
    out from the environment variable MOE_PLUGIN_OPTIONS. Calling it again replaces the options.
    """
    if backend is not None:
        options["backend"] = backend
    resolve = functools.cache(functools.partial(_options, options))
    if options:
        resolve()  # A mistake should point at this call, and not at a later import.

    def in_megatron(_: ModuleType) -> None:
        from moe_plugin.megatron.switch import fuse_every_layer

        fuse_every_layer(resolve())

    def in_transformers(modeling_utils: ModuleType) -> None:
        # A Megatron job may have transformers 4, which has no registry of experts.
        if hasattr(modeling_utils.PreTrainedModel, "set_experts_implementation"):
            from moe_plugin.transformers import register_for_job

            register_for_job(resolve())

    register_post_import_hook(in_megatron, "megatron.core")
    register_post_import_hook(in_transformers, "transformers.modeling_utils")


def _options(given: dict[str, Any]) -> "Options":
    from moe_plugin.layer.options import Options

    return dataclasses.replace(Options.from_environment(), **given)
