"""`GroupedMLP` as the experts of Megatron's `MoELayer`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moe_plugin.backends.interface import whole_tensors
from moe_plugin.errors import SettingError
from moe_plugin.layer.grouped_mlp import GroupedMLP
from moe_plugin.megatron import precision, settings
from moe_plugin.megatron.adoption import when_adopted
from moe_plugin.megatron.compat.refit import explain_stacked_refits
from moe_plugin.megatron.dispatch_overlap import run_wgrad_beside_dispatch
from moe_plugin.megatron.flat_optimizer import FlatOptimizerGuard
from moe_plugin.megatron.sharding import Offsets, Shard, extra_state
from moe_plugin.megatron.support import check_settings

_LINEARS = ("linear_fc1", "linear_fc2")


class FusedExperts(GroupedMLP):
    """One rank's experts. All communication is the dispatcher's, under tensor parallelism too."""

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        name: str | None = None,  # Megatron's key for per-module quantisation, which is refused
        *,
        backend: str,
        layout: str | None,
        delay_wgrad: bool,
        fp8: str | None,
        replaces_grouped: bool,  # whether the spec had TEGroupedMLP
    ) -> None:
        layout = settings.resolve_layout(config, layout)
        check_settings(config, layout)
        self._flat_optimizer = FlatOptimizerGuard(layout == "stacked", replaces_grouped)
        self.config = config
        self._deterministic = config.deterministic_mode
        self.ep_group = pg_collection.ep
        self.tp_group = pg_collection.expt_tp
        self.dp_group = pg_collection.expt_dp
        _check_tensor_parallel(config, self.tp_group.size())

        on_gpu = torch.cuda.is_available() and not config.use_cpu_initialization
        super().__init__(
            num_local_experts,
            config.moe_latent_size or config.hidden_size,
            config.moe_ffn_hidden_size // self.tp_group.size(),
            **settings.activation_options(config),
            bias=config.add_bias_linear,
            delay_wgrad=delay_wgrad or settings.megatron_runs_wgrad(config),
            fp8=precision.resolve_recipe(config, fp8),
            backend=backend,
            layout=layout,
            dtype=config.params_dtype,
            device=torch.cuda.current_device() if on_gpu else "cpu",
        )

        # Without these, gradients are reduced over the wrong ranks or miscounted in their norm.
        replicated_like_dense = (
            self.ep_group.size() == 1 and self.tp_group.size() == pg_collection.tp.size()
        )
        for _, shard in self._shards():
            shard.parameter.allreduce = replicated_like_dense  # type: ignore[attr-defined]
            axis = shard.axis + shard.stacked
            set_tensor_model_parallel_attributes(shard.parameter, True, axis, shard.halves)

        if layout == "stacked":
            explain_stacked_refits()
        self.register_load_state_dict_pre_hook(_drop_extra_state)
        changes_to_layer: list[Callable[[Any], None]] = []
        if delay_wgrad and not settings.megatron_runs_wgrad(config):
            changes_to_layer.append(partial(run_wgrad_beside_dispatch, self))
        if self._fp8 and config.first_last_layers_bf16:
            changes_to_layer.append(partial(precision.spare_first_and_last_layers, self, config))
        when_adopted(self, changes_to_layer)

    def reset_parameters(self) -> None:
        if not self.config.perform_initialization:
            return
        # The CPU generator is in step across a pipeline stage, as Megatron's router needs too.
        seeds = torch.randint(2**62, (2,), device="cpu").tolist()
        methods = (self.config.init_method, self.config.output_layer_init_method)
        for name, shard in self._shards():
            linear, kind = name.split(".")
            if kind.startswith("bias"):
                torch.nn.init.zeros_(shard.parameter)
            else:
                shard.initialize(methods[_LINEARS.index(linear)], seeds[_LINEARS.index(linear)])

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, tokens_per_expert: Tensor, probs: Tensor
    ) -> tuple[Tensor, None]:
        """Return the output, and None for the bias that `MoELayer` would otherwise have to add."""
        if hasattr(self.linear_fc1.first_weight(), "__fsdp_param__"):
            raise SettingError("use_megatron_fsdp is not supported by the fused experts; use DDP.")
        if self.config.moe_apply_probs_on_input:
            hidden_states = (hidden_states * probs[:, None]).to(hidden_states.dtype)
            probs = torch.ones_like(probs)
        elif self.config.overlap_moe_expert_parallel_comm and self.num_experts == 1:
            # With nothing to sort, this is the dispatch's own buffer, which the schedule frees.
            hidden_states = hidden_states.clone()
        return super().forward(hidden_states, tokens_per_expert, probs), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        metadata = metadata or {}
        singleton = metadata.get("singleton_local_shards", False)
        self._flat_optimizer.note_format(metadata)

        state: dict[str, Any] = {}
        for name, shard in self._shards():
            key = f"{prefix}experts.{name.rstrip('0123456789')}"
            replica_id = (0, 0, self.dp_group.rank())
            state[prefix + name] = shard.factory(key, sharded_offsets, replica_id, singleton)
        for linear in _LINEARS:
            for expert in self._global_experts():
                state[f"{prefix}{linear}._extra_state{expert}"] = extra_state(
                    f"{prefix}experts.{linear}._extra_state",
                    self._flat_optimizer.mark(),
                    sharded_offsets,
                    expert,
                    self.config.num_moe_experts,
                    (0, self.tp_group.rank(), self.dp_group.rank()),
                    singleton,
                )
        return state

    def _global_experts(self) -> range:
        first = self.ep_group.rank() * self.num_experts
        return range(first, first + self.num_experts)

    def _shards(self) -> Iterator[tuple[str, Shard]]:
        experts = self._global_experts()
        for linear_name in _LINEARS:
            linear, first = getattr(self, linear_name), linear_name == "linear_fc1"
            for kind, tensors in zip(("weight", "bias"), linear.projection(), strict=True):
                for index, parameter in enumerate(whole_tensors(tensors)):
                    shard = Shard(
                        parameter,
                        experts=experts if linear.stacked else experts[index : index + 1],
                        num_experts=self.config.num_moe_experts,
                        stacked=linear.stacked,
                        axis=1 if kind == "weight" and not first else 0,
                        halves=self._activation.halves if first else 1,
                        tp_rank=self.tp_group.rank(),
                        tp_size=self.tp_group.size(),
                    )
                    yield f"{linear_name}.{kind}{'' if linear.stacked else index}", shard


def _check_tensor_parallel(config: TransformerConfig, size: int) -> None:
    if config.moe_ffn_hidden_size % size:
        raise SettingError(
            f"moe_ffn_hidden_size={config.moe_ffn_hidden_size} is not a multiple of "
            f"expert_tensor_parallel_size={size}; change one of them."
        )
    if config.add_bias_linear and size > 1:
        raise SettingError(
            f"add_bias_linear=True with expert_tensor_parallel_size={size} would add the second "
            "bias once per rank; set the first to False or the second to 1."
        )


def _drop_extra_state(module: FusedExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Besides our mark, it holds FP8 scales at most, which mean nothing here."""
    keys = [key for key in state if key.startswith(prefix) and "._extra_state" in key]
    module._flat_optimizer.check_loading(state[key] for key in keys)
    for key in keys:
        del state[key]
