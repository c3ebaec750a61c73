"""Has `from_pretrained` keep packed the experts of a model that asks for our implementation.

`register_quantizer` cannot serve: it refuses the names of transformers' own methods, and would
replace their quantisers for every model in the process.
"""

import functools
from collections.abc import Callable
from typing import Any

from wrapt import wrap_function_wrapper

from moe_plugin.transformers.coverage import NAME


@functools.cache
def watch_loading() -> None:
    from transformers.quantizers import HfQuantizer

    if hasattr(HfQuantizer, "serialized_names"):  # Ours build on it, and earlier releases lack it.
        wrap_function_wrapper("transformers.modeling_utils", "get_hf_quantizer", _choose_quantiser)


def _choose_quantiser(choose: Callable, _: None, args: tuple, kwargs: dict) -> Any:
    config, requested, device_map, *_others = args
    text = config.get_text_config(decoder=True)
    if getattr(text, "_experts_implementation", None) != NAME:
        return choose(*args, **kwargs)
    stored: Any = getattr(config, "quantization_config", None)
    stored = stored or getattr(text, "quantization_config", None)
    if dict(stored or {}).get("quant_method") in ("fp8", "mxfp4"):
        from transformers.quantizers import AutoHfQuantizer

        from moe_plugin.transformers.quantisers import quantiser_for

        merged = AutoHfQuantizer.merge_quantization_configs(stored, requested)
        if quantiser := quantiser_for(merged, text.model_type):
            config.quantization_config = merged
            return quantiser, config, device_map
    return choose(*args, **kwargs)
