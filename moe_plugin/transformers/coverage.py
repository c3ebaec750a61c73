"""Tells a job how many of its MoE layers are ours, and refuses a model that would ignore us.

transformers accepts any registered implementation for any model, and has no hook for a check.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from wrapt import wrap_function_wrapper

from moe_plugin.errors import SettingError
from moe_plugin.notices import is_first_process, say_once
from moe_plugin.transformers.packed import packed_experts, refuse

NAME = "moe_plugin"

is_expected = False  # Whether the plugin is on for the whole job.
has_reported = False
_counts = (0, 0)  # Our layers and all MoE layers, in the last model that has any of ours.


@functools.cache
def watch_models() -> None:
    """Check a model when it is built, when it is switched, and when it is quantised."""
    models, quantisers = "transformers.modeling_utils", "transformers.quantizers.base"
    wrap_function_wrapper(models, "PreTrainedModel.post_init", _on_build)
    wrap_function_wrapper(models, "PreTrainedModel.set_experts_implementation", _on_switch)
    wrap_function_wrapper(quantisers, "HfQuantizer.preprocess_model", _on_quantise)


def report(backend: str) -> None:
    global has_reported
    has_reported = True
    if any(_counts):
        ours, total = _counts
        _say(f"moe_plugin runs {ours} of the model's {total} MoE layers, on the {backend} backend.")


def _on_build(post_init: Callable, model: Any, args: tuple, kwargs: dict) -> None:
    post_init(*args, **kwargs)
    _check(model, asks=model.config._experts_implementation == NAME)


def _on_switch(switch: Callable, model: Any, args: tuple, kwargs: dict) -> None:
    previous = model.get_experts_implementation() if packed_experts(model) else None
    switch(*args, **kwargs)  # A model that cannot switch ignores this.
    if previous and not all(map(is_ours, packed_experts(model).values())):
        switch(previous)
        refuse("run on another experts_implementation")
    [requested] = (*args, *kwargs.values())
    if NAME in (requested.values() if isinstance(requested, dict) else [requested]):
        _check(model, asks=True)


def _on_quantise(replace_modules: Callable, _: Any, args: tuple, kwargs: dict) -> None:
    replace_modules(*args, **kwargs)
    model = args[0] if args else kwargs["model"]
    _check(model, asks=model.config._experts_implementation == NAME)
    if packed_experts(model):
        _say(
            "moe_plugin keeps the experts' weights packed and frozen. To train them, and not only "
            "adapters on them, set dequantize=True in quantization_config."
        )


def _check(model: Any, asks: bool) -> None:
    global _counts
    experts = [each for name, each in model.named_modules() if name.endswith(".experts")]
    # peft may have wrapped the modules.
    if ours := sum(any(map(is_ours, each.modules())) for each in experts):
        _counts = ours, len(experts)
    elif experts and asks:
        raise refusal(experts[0], "it bypasses transformers' registry of experts")
    elif experts and is_expected:
        _say(
            f"moe_plugin runs none of the MoE layers of a {model.config.model_type} model, unless "
            f'that is given experts_implementation="{NAME}".'
        )


def _say(message: str) -> None:
    if is_first_process():
        say_once(message)


def is_ours(module: Any) -> bool:
    """The registry's decorator sets `is_transposed`."""
    return hasattr(module, "is_transposed") and module.config._experts_implementation == NAME


def refusal(experts: nn.Module, reason: str) -> SettingError:
    return SettingError(
        f"{type(experts).__name__} cannot run on experts_implementation={NAME!r}: {reason}. "
        "Use 'eager', or leave the choice to transformers."
    )
