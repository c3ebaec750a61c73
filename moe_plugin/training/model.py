"""Builds Megatron's `GPTModel`, with the chosen experts, inside its DDP; and its optimizer."""

import dataclasses
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import MegatronOptimizer, get_megatron_optimizer
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from moe_plugin.errors import SettingError
from moe_plugin.megatron import with_fused_experts
from moe_plugin.megatron.compat import Scope, apply_patches, patch_megatron
from moe_plugin.megatron.compat.local_layers import fix_block_spec
from moe_plugin.megatron.settings import megatron_runs_wgrad
from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.training.balancing import balance_across_layers
from moe_plugin.training.config import Config
from moe_plugin.training.config.megatron_config import MegatronConfig, megatron_refusals
from moe_plugin.training.config.sections import ExpertsSection
from moe_plugin.training.document_mask import mask_documents
from moe_plugin.training.step import connect_schedule
from moe_plugin.training.vocabulary import mask_vocabulary_padding, padded_vocab_size


def build_model(config: Config, megatron: MegatronConfig) -> list[DistributedDataParallel]:
    """This rank's model chunks, ready to train."""
    chunks = build_chunks(config, megatron)
    with megatron_refusals("ddp"):
        return [_wrapped(chunk, megatron, first=index == 0) for index, chunk in enumerate(chunks)]


def build_optimizer(
    megatron: MegatronConfig, model: list[DistributedDataParallel]
) -> MegatronOptimizer:
    with megatron_refusals("optimizer"):
        optimizer = get_megatron_optimizer(megatron.optimizer, model)
    connect_schedule(megatron.transformer, model, optimizer)
    return optimizer


def build_chunks(config: Config, megatron: MegatronConfig) -> list[GPTModel]:
    """One bare model, or one for each virtual pipeline stage."""
    patch_megatron()
    apply_patches(Scope.CRASHES, Scope.TRAINER)
    stages = megatron.transformer.virtual_pipeline_model_parallel_size
    with megatron_refusals("model"):
        return [_chunk(config, megatron, stage) for stage in (range(stages) if stages else [None])]


def _chunk(config: Config, megatron: MegatronConfig, stage: int | None) -> GPTModel:
    transformer, experts = megatron.transformer, config.experts
    if not transformer.fp8:  # which the experts would read for themselves
        experts = dataclasses.replace(experts, fp8=megatron.experts_fp8)
    place = {"ignore_virtual": False, "vp_stage": stage}
    arguments = megatron.gpt.as_arguments(transformer.multi_latent_attention)
    vocab_size = megatron.gpt.vocab_size
    arguments["vocab_size"] = padded_vocab_size(vocab_size, transformer.tensor_model_parallel_size)
    model = GPTModel(
        config=transformer,
        transformer_layer_spec=_block_spec(experts, transformer, stage),
        max_sequence_length=config.data.sequence_length,
        pre_process=parallel_state.is_pipeline_first_stage(**place),
        post_process=parallel_state.is_pipeline_last_stage(**place),
        vp_stage=stage,
        **arguments,
    )
    mask_vocabulary_padding(model, vocab_size)
    if megatron.gpt.moe_aux_loss_across_layers:
        balance_across_layers(model)
    if config.data.mask_documents:
        mask_documents(model)
    for parameter in model.parameters():
        set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return model


def _wrapped(model: GPTModel, megatron: MegatronConfig, first: bool) -> DistributedDataParallel:
    transformer = megatron.transformer
    if torch.cuda.is_available():
        model.cuda()
    if transformer.bf16 or transformer.fp16:
        model = Float16Module(transformer, model)
    return DistributedDataParallel(transformer, megatron.ddp, model, disable_bucketing=not first)


def _block_spec(experts: ExpertsSection, config: TransformerConfig, stage: int | None) -> Any:
    spec = get_gpt_decoder_block_spec(
        config,
        use_transformer_engine=config.transformer_impl == "transformer_engine",
        normalization=config.normalization,
        qk_l2_norm=config.qk_l2_norm,
        vp_stage=stage,
    )
    fix_block_spec(spec, config)
    if experts.backend != "megatron":
        return with_fused_experts(spec, **vars(experts))
    for name in ("delay_wgrad", "fp8", "verify"):
        if value := getattr(experts, name):
            raise SettingError(
                f"experts.{name}={value} needs a backend other than megatron; unset one."
            )
    if megatron_runs_wgrad(config):
        raise SettingError(
            "In this trainer, experts.backend=megatron cannot delay its wgrad; unset "
            "model.delay_wgrad_compute and model.overlap_dispatch_backward_with_experts_wgrad."
        )
    if (
        config.expert_model_parallel_size == 1
        and config.expert_tensor_parallel_size != config.tensor_model_parallel_size
        and not megatron_at_least("0.19")
    ):
        raise SettingError(
            "Before megatron-core 0.19, experts.backend=megatron gets wrong gradients when "
            "model.expert_tensor_parallel_size differs from model.tensor_model_parallel_size "
            "without expert parallelism; make them equal, or use experts.backend=auto."
        )
    return spec
