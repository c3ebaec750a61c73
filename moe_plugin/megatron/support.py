"""Megatron's settings that the experts warn of or refuse. The docs show this table."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from megatron.core.transformer import TransformerConfig

from moe_plugin.errors import SettingError
from moe_plugin.megatron import fsdp


class Rule(NamedTuple):
    # Fields of `TransformerConfig`, flags of Megatron-LM's trainer, or environment variables.
    # Those that the installed release does not have are skipped.
    names: str
    verdict: Literal["warned", "refused", "refused if stacked"]
    note: str
    applies: Callable[[Any], bool] = bool  # to the setting's value


RULES = (
    Rule(
        "use_transformer_engine_op_fuser moe_use_grouped_tensor",
        "warned",
        "it has the dispatcher pad rows, which only TE's fused MLP needs",
    ),
    Rule(
        "moe_use_legacy_grouped_gemm",
        "warned",
        "the experts have TEGroupedMLP's parameters, not weight1 and weight2",
    ),
    Rule("cpu_offloading", "warned", "the experts' activations may stay on the GPU"),
    Rule("activation_func_fp8_input_store", "refused", "the experts keep h unquantised"),
    Rule(
        "fp8_recipe_attrs fp4_recipe_attrs use_kitchen quant_recipe",
        "refused",
        "the experts have only the standard recipes",
    ),
    Rule(
        "moe_dispatch_fwd_dtype moe_combine_bwd_dtype",
        "refused",
        "only bf16 is supported",
        lambda dtype: dtype != "bf16",
    ),
    Rule("batch_invariant_mode", "refused", "the experts do not give the inference kernels' bits"),
    Rule(
        "moe_megakernel_backend moe_virtual_expert_load_balance moe_ncclep_zero_copy "
        "moe_training_matches_inference --moe-use-upcycling",
        "refused",
        "it depends on the internals of Megatron's own experts",
    ),
    Rule(
        "expert_gtp_weight_remat_size",
        "refused",
        "above 1, it needs Megatron's own experts",
        lambda size: size > 1,
    ),
    Rule(
        "transformer_impl",
        "refused",
        "inference_optimized needs Megatron's own experts",
        lambda name: name == "inference_optimized",
    ),
    Rule(
        "moe_paged_stash",
        "refused",
        "it pages the buffers of Megatron's own experts; to save memory, lower "
        "moe_expert_rank_capacity_factor or add fused_group_mlp to offload_modules",
    ),
    Rule(
        "OPEN_TRAINING_INT4_FAKE_QAT_FLAG",
        "refused",
        "slime's INT4 training rounds the weights inside Megatron's own experts",
        lambda flag: flag == "1",
    ),
    Rule("--megatron-fsdp-version", "refused", fsdp.SECOND_VERSION, lambda version: version == 2),
    Rule(
        "--optimizer",
        "refused if stacked",
        "all but adam and sgd, such as Muon, pick parameters by their shape",
        lambda name: name not in ("adam", "sgd"),
    ),
)


def job_flags() -> Any:
    """The command line of Megatron-LM's own trainer, or None under any other."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


def _value_of(name: str, config: TransformerConfig) -> Any:
    if name.startswith("--"):
        return getattr(job_flags(), name.removeprefix("--").replace("-", "_"), None)
    return os.environ.get(name) if name.isupper() else getattr(config, name, None)


def check_settings(config: TransformerConfig, layout: str) -> None:
    for names, verdict, note, applies in RULES:
        for name in names.split():
            value = _value_of(name, config)
            if value is None or not applies(value):
                continue
            problem = f"{name}={value!r} is not supported by the fused experts: {note}."
            if verdict == "warned":
                warnings.warn(f"{problem} Results are unaffected.", stacklevel=1)
            elif verdict == "refused":
                raise SettingError(f"{problem} Unset it, or use Megatron's own experts.")
            elif layout == "stacked":
                raise SettingError(f"{problem} Use layout='per_expert'.")
