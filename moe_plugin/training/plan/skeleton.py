"""Builds a rank's share of the real model with no memory behind it and no other rank beside it."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import distributed
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend too

from moe_plugin.megatron.compat.cpu import run_megatron_on_cpu
from moe_plugin.training.config import Config, layout
from moe_plugin.training.config.megatron_config import MegatronConfig
from moe_plugin.training.model import build_chunks
from moe_plugin.training.ranks import divide_ranks

_UNSPLIT = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "sequence_parallel": False,
    **dict.fromkeys(layout.UNEVEN_PIPELINE),
}


def stage_skeleton(config: Config, megatron: MegatronConfig, stage: int) -> list[GPTModel]:
    """The chunks that each rank of a pipeline stage holds."""
    run_megatron_on_cpu()
    megatron = _with_fields(
        megatron, perform_initialization=False, use_cpu_initialization=False, config_logger_dir=""
    )
    model = megatron.transformer
    if model.moe_token_dispatcher_type == "flex":  # it needs DeepEP, and has no parameters
        model.moe_token_dispatcher_type = "alltoall"
    # More replicas would not change a rank's share. The stage varies slowest among the ranks.
    ranks = layout.fewest_ranks(model)
    rank = stage * ranks // model.pipeline_model_parallel_size
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        divide_ranks(model, create_gloo_process_groups=False)
        with _OnMeta():
            return build_chunks(config, megatron)
    finally:
        parallel_state.destroy_model_parallel()
        distributed.destroy_process_group()


def whole_skeleton(config: Config, megatron: MegatronConfig) -> GPTModel:
    """The model as one rank would hold it, with each parameter once."""
    experts = dataclasses.replace(config.experts, backend="torch", layout="stacked")  # the quickest
    config = dataclasses.replace(config, experts=experts)
    return stage_skeleton(config, _with_fields(megatron, **_UNSPLIT), 0)[0]


def _with_fields(megatron: MegatronConfig, **fields: Any) -> MegatronConfig:
    transformer = copy.copy(megatron.transformer)  # not `replace`, which would validate it again
    vars(transformer).update(fields)
    return dataclasses.replace(megatron, transformer=transformer)


class _OnMeta(TorchFunctionMode):
    """Unlike `torch.device("meta")`, this overrules the devices that Megatron names."""

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # By name: CPU mode has wrapped the functions that `torch` now holds.
        if getattr(function, "__name__", None) in ("empty", "zeros", "ones", "full"):
            kwargs = kwargs | {"device": torch.device("meta")}
        return function(*args, **kwargs)
