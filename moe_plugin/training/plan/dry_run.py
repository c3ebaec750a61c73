"""What a run would build and how it would fit, found with no GPU, no data and little memory."""

import dataclasses
import functools
from typing import NamedTuple

from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import nn

from moe_plugin.backends import BACKENDS
from moe_plugin.backends.fp8 import BLOCKWISE, RECIPES
from moe_plugin.training.config import Config, layout
from moe_plugin.training.config.effects import NUMERICS, is_met
from moe_plugin.training.config.megatron_config import MegatronConfig, build_megatron_config
from moe_plugin.training.config.saved_runs import was_ignored_before
from moe_plugin.training.config.sections import ExpertsSection
from moe_plugin.training.config.sources import flattened
from moe_plugin.training.plan import memory
from moe_plugin.training.plan.skeleton import stage_skeleton, whole_skeleton
from moe_plugin.training.weights.origin import completed

_HALVES = ("bfloat16", "float16")
_TE_RECIPES = tuple(recipe for recipe in RECIPES if recipe not in BLOCKWISE)
# Values that a machine with no GPU refuses, though the run's own may not. The plan does without.
_FOR_THE_GPU = {
    "experts.backend": tuple(name for name in BACKENDS if name != "torch"),
    "experts.fp8": _TE_RECIPES,
    "model.fp8_recipe": _TE_RECIPES,
    "model.transformer_impl": ("transformer_engine",),
    "model.cpu_offloading": ("true",),
    "model.fp32_residual_connection": ("true",),
    "optimizer.optimizer_cpu_offload": ("true",),
    "optimizer.use_precision_aware_optimizer": ("true",),
    "optimizer.main_params_dtype": _HALVES,
    "optimizer.exp_avg_dtype": _HALVES,
    "optimizer.exp_avg_sq_dtype": _HALVES,
}


class Parameters(NamedTuple):
    total: int
    active: int  # those that one token uses, counting the embeddings whole
    embedding: int  # of the input alone: 0 if the output layer shares it


class Stage(NamedTuple):
    """One rank of a pipeline stage."""

    layers: int
    parameters: int
    state: memory.State
    activations: int
    attention_scores: int  # kept besides, if attention is not fused

    @property
    def total(self) -> int:
        return sum(self.state) + self.activations


class Plan(NamedTuple):
    config: Config
    model: TransformerConfig
    ranks: int
    batch_size: int
    micro_batches: int
    parameters: Parameters
    stages: list[Stage]
    unchecked: list[str]


def plan_run(config: Config, ranks: int | None = None) -> Plan:
    """Refuses what the run would. By default, it plans for the layout's minimum of ranks."""
    config, origin = completed(config)
    on_gpu = {"a GPU": True} | flattened(config.sections())
    is_local = str(config.model.get("transformer_impl")).lower() == "local"
    saved = functools.partial(was_ignored_before, config, origin.checkpoint if origin else None)

    def is_excused(key: str) -> bool:
        """With no GPU, a setting may be idle here and not in the run."""
        takes_effect = not is_local if key == "model.fp8" else is_met(NUMERICS[key], on_gpu)
        return takes_effect or saved(key)

    config, unchecked = _without_gpu_settings(config)
    megatron = build_megatron_config(config, is_excused)
    model = megatron.transformer
    if model.moe_token_dispatcher_type == "flex":
        unchecked.append("model.moe_token_dispatcher_type=flex")
    if "model.fp8" in megatron.ignored and not is_local:
        unchecked.append("Transformer Engine for model.fp8")
    if not config.data.uses_sample_text:
        unchecked.append("the data files")
    if origin:
        unchecked.append(f"the tensors of {origin.name}")
    ranks = ranks or layout.fewest_ranks(model)
    layout.check_ranks(model, ranks)
    batch_size = layout.global_batch_size(model, config.training, ranks)
    micro_batches = batch_size // config.training.micro_batch_size // layout.replicas(model, ranks)
    stages = [
        _stage(config, megatron, stage, ranks, micro_batches)
        for stage in range(model.pipeline_model_parallel_size)
    ]
    parameters = count_parameters(whole_skeleton(config, megatron))
    return Plan(config, model, ranks, batch_size, micro_batches, parameters, stages, unchecked)


def count_parameters(whole: GPTModel) -> Parameters:
    total, model = _count(whole), whole.config
    routed = _count(*(part for name, part in whole.named_modules() if name.endswith(".experts")))
    idle = routed // model.num_moe_experts * (model.num_moe_experts - model.moe_router_topk)
    embedding = 0 if whole.share_embeddings_and_output_weights else _count(whole.embedding)
    return Parameters(total, total - idle, embedding)


def _count(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _stage(
    config: Config, megatron: MegatronConfig, stage: int, ranks: int, micro_batches: int
) -> Stage:
    chunks = stage_skeleton(config, megatron, stage)
    fused, plain = (
        memory.activation_bytes(chunks, config, stage, micro_batches, fused_attention)
        for fused_attention in (True, False)
    )
    if str(config.model.get("transformer_impl")).lower() == "local":
        fused = plain
    return Stage(
        layers=sum(len(chunk.decoder.layers) for chunk in chunks),
        parameters=_count(*chunks),
        state=memory.state_bytes(chunks, megatron, ranks),
        activations=fused,
        attention_scores=plain - fused,
    )


def _without_gpu_settings(config: Config) -> tuple[Config, list[str]]:
    sections, dropped = config.sections(), []
    for name, values in _FOR_THE_GPU.items():
        section, key = name.split(".")
        if (value := str(sections[section].get(key)).lower()) in values:
            dropped.append(f"{name}={value}")
            del sections[section][key]
            if name == "model.fp8_recipe":  # or Megatron's default recipe would take its place
                sections[section].pop("fp8", None)
    experts = ExpertsSection(**sections["experts"])
    model, optimizer = sections["model"], sections["optimizer"]
    return dataclasses.replace(config, experts=experts, model=model, optimizer=optimizer), dropped
