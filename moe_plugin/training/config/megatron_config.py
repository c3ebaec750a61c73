"""Turns the `model`, `optimizer` and `ddp` sections into Megatron's own config objects."""

import contextlib
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Literal

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from pydantic import Field, PositiveInt

from moe_plugin.errors import SettingError
from moe_plugin.megatron.precision import recipe_named
from moe_plugin.training.config import Config
from moe_plugin.training.config.attention import Latent, Yarn, latent_fields
from moe_plugin.training.config.effects import NEEDS, NUMERICS, is_met
from moe_plugin.training.config.layout import check_splits
from moe_plugin.training.config.megatron_fields import Size, changed_fields, typed_section
from moe_plugin.training.config.sections import TrainingSection
from moe_plugin.training.config.sources import flattened
from moe_plugin.training.stack import find_stack

logger = logging.getLogger(__name__)

_SHORT_SEQUENCE = 1024
_REQUIRED = ["model.num_layers", "model.hidden_size", "model.num_attention_heads"]
_REQUIRED += ["model.num_moe_experts", "optimizer.lr"]


@dataclass(frozen=True)
class GPTOptions:
    """The keys of `model` that describe the whole `GPTModel` and are not fields of its config."""

    vocab_size: Size
    position_embedding_type: Literal["rope", "yarn", "learned_absolute", "none"] = "rope"
    rotary_base: PositiveInt = 10000
    rotary_percent: Annotated[float, Field(gt=0, le=1)] = 1.0
    share_embeddings_and_output_weights: bool = False
    moe_aux_loss_across_layers: bool = False

    def as_arguments(self, latent: bool) -> dict[str, Any]:
        """The arguments of `GPTModel`."""
        arguments = asdict(self)
        del arguments["moe_aux_loss_across_layers"]
        if latent:  # Latent attention applies YaRN itself, and refuses the model's.
            arguments["position_embedding_type"] = "rope"
        return arguments


MODEL_OPTIONS = (GPTOptions, Yarn, Latent)


@dataclass(frozen=True)
class MegatronConfig:
    transformer: TransformerConfig
    gpt: GPTOptions
    optimizer: OptimizerConfig
    ddp: DistributedDataParallelConfig
    experts_fp8: str | None
    per_token_loss: bool  # as asked for
    ignored: dict[str, str]  # The settings that take no effect, each with what it needs.


def build_megatron_config(
    config: Config, is_excused: Callable[[str], bool] = lambda key: False
) -> MegatronConfig:
    """Refuses a numerics setting that would take no effect, unless `is_excused` says otherwise."""
    model = typed_section("model", config.model, TransformerConfig, *MODEL_OPTIONS)
    optimizer = typed_section("optimizer", config.optimizer, OptimizerConfig)
    ddp = typed_section("ddp", config.ddp, DistributedDataParallelConfig)
    changed = [
        *changed_fields("model", model, TransformerConfig, *MODEL_OPTIONS),
        *changed_fields("optimizer", optimizer, OptimizerConfig),
        *changed_fields("ddp", ddp, DistributedDataParallelConfig),
        *changed_fields("training", asdict(config.training), TrainingSection),
    ]
    given = flattened({"model": model, "optimizer": optimizer})
    for key in _REQUIRED:
        if given.get(key) is None:
            raise SettingError(f"{key} is missing; set it to a positive number.")

    gpt, yarn, latent = (_taken(model, schema) for schema in MODEL_OPTIONS)
    is_yarn, is_latent = gpt.position_embedding_type == "yarn", model.get("multi_latent_attention")
    if is_latent:
        model |= latent_fields(model, gpt, latent, yarn)
    _share_precision(model, optimizer)
    for key in ("use_distributed_optimizer", "overlap_param_gather"):
        _share_with_ddp(key, "optimizer", optimizer, ddp)
    ddp.setdefault("grad_reduce_in_fp32", model["bf16"])
    optimizer["min_lr"] = optimizer.get("min_lr") or 0.0
    _check_optimizer(optimizer, ddp)
    _check_architecture(model, gpt)
    _check_balancing(model)
    _fit_to_stack(model, ddp)
    _recompute_long_attention(model, config.data.sequence_length)
    model_fp8 = _take_fp8(model)
    # Every sample here is full, so the mean of a token is the same either way. Megatron's other way
    # of taking it would scale the auxiliary losses wrongly (before 0.19).
    per_token_loss = model.pop("calculate_per_token_loss", False)
    if not torch.cuda.is_available():
        # On gloo, 0.16 mixes up the batched sends of an interleaved pipeline, with no error.
        model.setdefault("batch_p2p_comm", False)

    with megatron_refusals("model"):
        transformer = _transformer_config(model)
    check_splits(transformer, config.data.sequence_length)
    vars(transformer).update(asdict(yarn) if is_yarn else {})
    megatron = MegatronConfig(
        transformer,
        gpt,
        _validated("optimizer", OptimizerConfig, optimizer),
        _validated("ddp", DistributedDataParallelConfig, ddp),
        config.experts.fp8 or model_fp8,
        per_token_loss,
        ignored={},
    )
    megatron.ignored.update(_idle_settings(changed, config, megatron))
    for key, need in megatron.ignored.items():
        if key == "model.fp8" and not is_excused(key):
            raise SettingError(
                f"{key} needs Transformer Engine's layers ({find_stack().no_te or 'not in use'}). "
                f"For FP8 in the experts alone, use experts.fp8={model_fp8} in place of model.fp8 "
                "and model.fp8_recipe."
            )
        if key in NUMERICS and not (key in config.turned_off or is_excused(key)):
            raise SettingError(f"{key} has no effect without {need}; provide it, or remove {key}.")
    return megatron


def _idle_settings(changed: list[str], config: Config, megatron: MegatronConfig) -> dict[str, str]:
    """Those of the changed settings that take no effect, each with what it needs."""
    model = megatron.transformer
    resolved = {"optimizer": vars(megatron.optimizer), "ddp": vars(megatron.ddp)}
    resolved["model"] = vars(model) | vars(megatron.gpt)
    settings = flattened(config.sections() | resolved)
    settings["model.fp8"] = config.model.get("fp8")
    settings["pipeline parallelism"] = model.pipeline_model_parallel_size > 1
    settings["a GPU"] = torch.cuda.is_available()
    idle = {key: need for key in changed if (need := NEEDS.get(key)) and not is_met(need, settings)}
    if "model.fp8" in changed and not model.fp8:
        idle["model.fp8"] = "Transformer Engine's layers, except on the experts"
    return idle


def _taken(section: dict[str, Any], schema: Any) -> Any:
    return schema(**{f.name: section.pop(f.name) for f in fields(schema) if f.name in section})


def _validated(section: str, schema: type, values: dict[str, Any]) -> Any:
    with megatron_refusals(section):
        config = schema(**values)
        if hasattr(config, "validate"):  # 0.21 would wait until the model is built
            config.validate()
    return config


def _check_optimizer(optimizer: dict[str, Any], ddp: dict[str, Any]) -> None:
    if optimizer["min_lr"] > optimizer["lr"]:
        raise SettingError(
            f"optimizer.min_lr={optimizer['min_lr']} is above optimizer.lr={optimizer['lr']}; "
            "lower it."
        )
    settings = flattened({"optimizer": optimizer, "ddp": ddp})
    for key, need in (
        ("ddp.overlap_param_gather", "ddp.use_distributed_optimizer"),
        ("ddp.overlap_param_gather", "ddp.overlap_grad_reduce"),
        ("optimizer.optimizer_cpu_offload", "optimizer.use_precision_aware_optimizer"),
    ):
        if settings.get(key) and not settings.get(need):
            raise SettingError(f"{key}=True needs {need}=true; change one.")
    if optimizer.get("use_precision_aware_optimizer") and (no_te := find_stack().no_te):
        raise SettingError(
            f"optimizer.use_precision_aware_optimizer=True cannot run ({no_te}); unset it."
        )


def _check_architecture(model: dict[str, Any], gpt: GPTOptions) -> None:
    """Megatron would round these, or fail in the first step."""
    experts, topk = model["num_moe_experts"], model.get("moe_router_topk", 2)
    if topk > experts:
        raise SettingError(
            f"model.moe_router_topk={topk} is above model.num_moe_experts={experts}; lower it."
        )
    groups, chosen = model.get("moe_router_num_groups"), model.get("moe_router_group_topk")
    if groups and chosen and not chosen <= topk <= experts * chosen // groups:
        raise SettingError(
            f"model.moe_router_topk={topk} does not suit model.moe_router_group_topk={chosen} of "
            f"{groups} groups; keep it from {chosen} to {experts * chosen // groups}."
        )
    hidden, heads = model["hidden_size"], model["num_attention_heads"]
    if not model.get("kv_channels") and hidden % heads:
        raise SettingError(
            f"model.hidden_size={hidden} is not a multiple of model.num_attention_heads={heads}; "
            "change one, or set model.kv_channels."
        )
    width = model.get("kv_channels") or hidden // heads
    if gpt.position_embedding_type == "yarn":
        # Megatron's YaRN would ignore these, fail in the first step, or leave out its scale.
        given = {key: model.get(key) for key in ("rotary_interleaved", "fused_single_qkv_rope")}
        for key, value in (given | {"rotary_percent": gpt.rotary_percent % 1}).items():
            if value:
                raise SettingError(f"model.{key}={value} is not supported with YaRN; remove it.")
    if gpt.position_embedding_type in ("rope", "yarn") and gpt.rotary_percent == 1 and width % 2:
        raise SettingError(
            f"An attention head has {width} channels, but RoPE turns them in pairs; "
            "set model.kv_channels to an even number."
        )
    for key in ("moe_layer_freq", "window_attn_skip_freq", "no_rope_freq"):
        if isinstance(pattern := model.get(key), list) and len(pattern) != model["num_layers"]:
            raise SettingError(
                f"model.{key} has {len(pattern)} entries, but model.num_layers="
                f"{model['num_layers']}; give a 0 or a 1 for each layer."
            )


def _check_balancing(model: dict[str, Any]) -> None:
    """Megatron would fail in the first step, or drop a coefficient."""
    kinds, weights = model.get("moe_router_load_balancing_type"), model.get("moe_aux_loss_coeff", 0)
    if kinds == "sinkhorn" and weights:
        raise SettingError(
            f"model.moe_router_load_balancing_type=sinkhorn takes no auxiliary loss, but "
            f"model.moe_aux_loss_coeff={weights}; make it 0."
        )
    if isinstance(kinds, list) and not all(kind.endswith("aux_loss") for kind in kinds):
        raise SettingError(
            f"model.moe_router_load_balancing_type={kinds} may list only auxiliary losses; name "
            "any other kind alone."
        )
    if isinstance(weights, list) and not isinstance(kinds, list):
        raise SettingError(
            f"model.moe_aux_loss_coeff={weights} needs a list in "
            "model.moe_router_load_balancing_type; give one number, or list both."
        )


def _fit_to_stack(model: dict[str, Any], ddp: dict[str, Any]) -> None:
    """Take what Transformer Engine and Apex offer, so that one config serves with and without."""
    no_te, no_apex = find_stack()
    implementation = model.setdefault(
        "transformer_impl", "local" if no_te else "transformer_engine"
    )
    on_te = implementation == "transformer_engine"
    if on_te and no_te:
        raise SettingError(
            f"model.transformer_impl=transformer_engine cannot run ({no_te}); unset it."
        )
    if model.get("fp32_residual_connection") and (model["bf16"] or model["fp16"]) and not on_te:
        raise SettingError(
            "model.fp32_residual_connection=True needs Transformer Engine's layers, because "
            "Megatron's own do not cast their input to 16 bits; unset it."
        )
    fuses_loss = model.get("cross_entropy_loss_fusion")
    if fuses_loss and model.get("cross_entropy_fusion_impl", "native") != "native" and no_te:
        logger.warning("model.cross_entropy_fusion_impl is turned to native: %s", no_te)
        model["cross_entropy_fusion_impl"] = "native"
    model.setdefault("moe_permute_fusion", on_te)
    model.setdefault("gradient_accumulation_fusion", not no_apex)
    # These change the speed alone, so a machine without the library can still run the config.
    for key, obstacle in (
        ("moe_permute_fusion", no_te),
        ("moe_router_fusion", no_te),
        ("moe_router_aux_loss_fusion", no_te),
        ("apply_rope_fusion", no_te),
        ("fused_single_qkv_rope", no_te),
        ("gradient_accumulation_fusion", no_apex),
        ("persist_layer_norm", None if on_te else no_apex),
    ):
        if model.get(key) and obstacle:
            logger.warning("model.%s is turned off: %s", key, obstacle)
            model[key] = False
    if on_te and model.get("delay_wgrad_compute"):
        # TE's dense linears delay their wgrads too, and DDP would reduce before they have run.
        _share_with_ddp("delay_wgrad_compute", "model", model, ddp)


def _recompute_long_attention(model: dict[str, Any], sequence_length: int) -> None:
    """The local attention is not fused, and its scores would dwarf all other activations."""
    is_chosen = any("recompute" in key for key in model) or model.get("cpu_offloading")
    if model["transformer_impl"] == "local" and sequence_length > _SHORT_SEQUENCE and not is_chosen:
        model.update(recompute_granularity="selective", recompute_modules=["core_attn"])


def _take_fp8(model: dict[str, Any]) -> str | None:
    """The recipe that `model.fp8` asks for. Megatron keeps the setting only for TE's layers."""
    if not (fp8_format := model.get("fp8")):
        return None
    # Delayed scaling has state, which checkpoints here would drop.
    scaling = model.get("fp8_recipe") or "delayed"
    if (recipe := recipe_named(scaling, fp8_format)) is None:
        raise SettingError(
            f"model.fp8_recipe={scaling!r} is not supported by this trainer; use blockwise."
        )
    if model["transformer_impl"] != "transformer_engine":
        del model["fp8"]
    return recipe


def _transformer_config(model: dict[str, Any]) -> TransformerConfig:
    # Megatron demands Transformer Engine for this switch, for the sake of its own experts only.
    switch = "overlap_dispatch_backward_with_experts_wgrad"
    wanted = model.pop(switch, False)
    schema = MLATransformerConfig if model.get("multi_latent_attention") else TransformerConfig
    config = schema(**model)
    if wanted:
        if config.overlap_moe_expert_parallel_comm:
            raise SettingError(
                f"model.{switch}=True excludes model.overlap_moe_expert_parallel_comm; keep one."
            )
        setattr(config, switch, True)
    return config


@contextlib.contextmanager
def megatron_refusals(section: str) -> Iterator[None]:
    """Megatron checks its settings with assertions. Report those as the user errors they are."""
    try:
        yield
    except (AssertionError, ImportError, NotImplementedError, ValueError) as error:
        # Each module on the way out has added its own name.
        reason = re.sub(r",?\s* when instantiating \w+", "", str(error))
        if isinstance(error, SettingError):
            raise SettingError(reason) from error
        reason = reason or f"`{traceback.extract_tb(error.__traceback__)[-1].line}` fails."
        raise SettingError(f"Megatron refuses the {section} settings: {reason}") from error


def _share_precision(model: dict[str, Any], optimizer: dict[str, Any]) -> None:
    """Megatron states the precision in six places. Any one of them is enough here."""
    stated = {}
    for name, section in (("model", model), ("optimizer", optimizer)):
        if "params_dtype" in section:
            stated[f"{name}.params_dtype"] = section["params_dtype"]
        for flag, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            if section.get(flag):
                stated[f"{name}.{flag}"] = dtype
    if len(set(stated.values())) > 1:
        conflict = ", ".join(f"{key} asks for {dtype}" for key, dtype in stated.items())
        raise SettingError(f"The precision is stated in two ways ({conflict}); keep one.")
    dtype = next(iter(stated.values()), torch.float32)
    for section in (model, optimizer):
        section.update(
            params_dtype=dtype, bf16=dtype == torch.bfloat16, fp16=dtype == torch.float16
        )
    passed = torch.float32 if model.get("fp32_residual_connection") else dtype
    wire = model["pipeline_dtype"] = model.get("pipeline_dtype") or passed
    # A stage would read the bytes that it is sent as the wrong type.
    has_stages = model.get("pipeline_model_parallel_size", 1) > 1
    if has_stages and wire not in (dtype, passed) and not model.get("enable_autocast"):
        raise SettingError(
            f"model.pipeline_dtype={wire} is not the {passed} that stages pass on; unset it."
        )


def _share_with_ddp(key: str, name: str, section: dict[str, Any], ddp: dict[str, Any]) -> None:
    """A switch that two configs must agree on may be set in either."""
    value = section.setdefault(key, ddp.get(key, False))
    if ddp.setdefault(key, value) != value:
        raise SettingError(f"{name}.{key}={value} contradicts ddp.{key}={ddp[key]}; keep one.")
