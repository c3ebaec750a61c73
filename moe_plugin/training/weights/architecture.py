"""What decides a model's weights and what they compute, as keys of the `model` section."""

import dataclasses
from typing import Any

from megatron.core.transformer import TransformerConfig

from moe_plugin.megatron.settings import ACTIVATION_FUNCS
from moe_plugin.training.checkpoint.compatibility import ARCHITECTURE, Record
from moe_plugin.training.config.attention import Latent, Yarn
from moe_plugin.training.config.megatron_config import GPTOptions

Model = dict[str, Any]  # a `model` section
Json = dict[str, Any]  # such as a config.json

_DEFAULTS: Model = {
    field.name: None if field.default is dataclasses.MISSING else field.default
    for schema in (TransformerConfig, GPTOptions, Yarn, Latent)
    for field in dataclasses.fields(schema)
    if field.name in ARCHITECTURE
}
_ACTIVATION_NAMES = {function: name for name, function in ACTIVATION_FUNCS.items()}
# These say how the weights lie in memory or on disk.
_STORAGE = ("moe_mlp_glu_interleave_size", "hetereogenous_dist_checkpoint")


def recorded(settings: Record) -> Model:
    """The section that a checkpoint's settings describe, less idle keys of a later Megatron."""
    saved = settings.get("shapes", {}) | settings.get("mathematics", {})
    model = {key.removeprefix("model."): v for key, v in saved.items() if key.startswith("model.")}
    return {key: value for key, value in model.items() if value or key in _DEFAULTS}


def canonical(section: Model) -> Model:
    """The same values for any two sections that describe one model. Idle keys are None."""
    model = _DEFAULTS | {key: value for key, value in section.items() if key in ARCHITECTURE}
    layers, hidden, heads = (
        model[key] for key in ("num_layers", "hidden_size", "num_attention_heads")
    )
    activation = model["activation_func"]
    model["activation_func"] = _ACTIVATION_NAMES.get(activation, activation)
    for key, default in (
        ("ffn_hidden_size", 4 * hidden),
        ("moe_ffn_hidden_size", model["ffn_hidden_size"] or 4 * hidden),
        ("num_query_groups", heads),
        ("kv_channels", hidden // heads),
        ("moe_router_topk_scaling_factor", 1.0),
        ("attention_latent_norm_epsilon", model["layernorm_epsilon"]),
    ):
        model[key] = model[key] or default
    model["add_qkv_bias"] |= model["add_bias_linear"]
    if isinstance(period := model["moe_layer_freq"], int):
        model["moe_layer_freq"] = [int(layer % period == 0) for layer in range(layers)]
    if not isinstance(period := model["window_attn_skip_freq"], list):
        numbers = range(1, layers + 1)
        model["window_attn_skip_freq"] = [int(not period or n % period != 0) for n in numbers]
    model["window_size"] = model["window_size"] and [*model["window_size"]]

    is_latent = model["multi_latent_attention"]
    for is_idle, keys in (
        (True, _STORAGE),
        (all(model["moe_layer_freq"]), ["ffn_hidden_size"]),
        (is_latent, ["kv_channels"]),
        (not is_latent, vars(Latent())),
        (model["position_embedding_type"] != "yarn", vars(Yarn())),
        (model["moe_router_score_function"] != "softmax", ["moe_router_pre_softmax"]),
        (
            model["moe_router_group_topk"] in (None, model["moe_router_num_groups"]),
            ["moe_router_group_topk", "moe_router_num_groups"],
        ),
        (
            not (model["window_size"] and any(model["window_attn_skip_freq"])),
            ["window_size", "window_attn_skip_freq"],
        ),
    ):
        model |= dict.fromkeys(keys if is_idle else ())
    return model


def differences(first: Model, second: Model) -> dict[str, tuple[Any, Any]]:
    first, second = canonical(first), canonical(second)
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if (pair[0] or None) != (pair[1] or None)}
