"""One projection of the experts, with what Megatron asks of a module that owns parameters."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moe_plugin.backends.interface import whole_tensors
from moe_plugin.layer.grouped_linear import GroupedLinear
from moe_plugin.megatron import settings
from moe_plugin.megatron.sharding import Shard


class ExpertLinear(GroupedLinear):
    # With `partition_dim`, how Megatron-FSDP and Megatron-Bridge learn that a module is split.
    tensor_model_parallel = True
    partition_dim: int
    explicit_expert_comm = True  # which tells Bridge's adapters that the dispatcher communicates

    def __init__(
        self,
        *arguments: Any,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        replaces_grouped: bool,
    ) -> None:
        super().__init__(*arguments)
        self.config, self.tp_group, self._dp_rank = config, groups.expt_tp, groups.expt_dp.rank()
        self.replaces_grouped = replaces_grouped
        self.num_gemms = self.num_experts  # Bridge reads it by Transformer Engine's name.
        self.seed = 0  # the experts draw it, so that when they are materialised changes nothing
        first = groups.ep.rank() * self.num_experts
        self.global_experts = range(first, first + self.num_experts)
        self._is_fc1 = self.partition_dim == 0
        self._gated = self._is_fc1 and config.gated_linear_unit
        remat = (getattr(config, f"{kind}gtp_weight_remat_size", 1) for kind in ("", "expert_"))
        self._reduced_like_dense = (
            groups.ep.size() == 1
            and self.tp_group.size() == groups.tp.size()
            and len(set(remat)) == 1
        )
        self._mark_parameters()

    def forward(self, passing: Tensor | None = None) -> Tensor | None:  # type: ignore[override]
        """Only for its hooks. FSDP's would replace parameters that it returned with views."""
        return passing

    def reset_parameters(self) -> None:
        """FSDP calls this when it has taken the parameters off the meta device."""
        self._mark_parameters()
        config = self.config
        if not config.perform_initialization or self.first_weight().is_meta:
            return
        method = config.init_method if self._is_fc1 else config.output_layer_init_method
        for name, shard in self.shards():
            if name.startswith("bias"):
                torch.nn.init.zeros_(shard.parameter)
            else:
                shard.initialize(method, self.seed)

    def shards(self) -> Iterator[tuple[str, Shard]]:
        experts = self.global_experts
        for kind, tensors in zip(("weight", "bias"), self.projection().parameters(), strict=True):
            for index, parameter in enumerate(whole_tensors(tensors)):
                shard = Shard(
                    parameter,
                    experts=experts if self.stacked else experts[index : index + 1],
                    num_experts=self.config.num_moe_experts,
                    stacked=self.stacked,
                    axis=self.partition_dim if kind == "weight" else 0,
                    halves=2 if self._gated else 1,
                    interleave=settings.interleave_size(self.config) if self._gated else None,
                    tp_rank=self.tp_group.rank(),
                    tp_size=self.tp_group.size(),
                    dp_rank=self._dp_rank,
                )
                yield f"{kind}{'' if self.stacked else index}", shard

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._mark_parameters()  # leaving the meta device makes new ones
        return self

    def _mark_parameters(self) -> None:
        """Without these, gradients are reduced over the wrong ranks or miscounted in their norm."""
        for _, shard in self.shards():
            if not hasattr(shard.parameter, "allreduce"):
                shard.parameter.allreduce = self._reduced_like_dense  # type: ignore[attr-defined]
                axis = shard.axis + shard.stacked
                set_tensor_model_parallel_attributes(shard.parameter, True, axis, shard.halves)


class ColumnExpertLinear(ExpertLinear):
    """fc1, which expert tensor parallelism cuts along its outputs."""

    partition_dim = 0


class RowExpertLinear(ExpertLinear):
    """fc2, which it cuts along its inputs."""

    partition_dim = 1
