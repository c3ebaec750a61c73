"""`GroupedMLP` as the experts of Megatron's `MoELayer`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_plugin.backends import Needs
from moe_plugin.backends.engine import Engine, require_capturable
from moe_plugin.backends.gpu.limits import forced_fused_gather
from moe_plugin.backends.interface import Mover, Weights
from moe_plugin.backends.rows import clamped_counts
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.torch.mover import TorchMover
from moe_plugin.errors import SettingError
from moe_plugin.functional.inputs import counts_as_tensor
from moe_plugin.installed import current_device
from moe_plugin.layer.grouped_linear import unwrapped
from moe_plugin.layer.grouped_mlp import GroupedMLP
from moe_plugin.layer.main_grad import MainGradPolicy
from moe_plugin.layer.options import Options
from moe_plugin.megatron import adapters, fsdp, offloading, precision, settings
from moe_plugin.megatron.cuda_graphs import Capture
from moe_plugin.megatron.ddp import LeadersPolicy
from moe_plugin.megatron.flat_optimizer import FlatOptimizerGuard
from moe_plugin.megatron.gradients import is_under_megatron_fsdp, policy_for
from moe_plugin.megatron.linear import ColumnExpertLinear, ExpertLinear, RowExpertLinear
from moe_plugin.megatron.sharding import GATE_FIRST, Offsets
from moe_plugin.megatron.support import check_settings, job_flags
from moe_plugin.megatron.verification import Verifier

_LINEARS = ("linear_fc1", "linear_fc2")
_OUT_OF_THE_GRAPH = "Set cuda_graph_impl='none'"


class FusedExperts(GroupedMLP):
    """One rank's experts. All communication is the dispatcher's, under tensor parallelism too."""

    verifier: Verifier | None = None
    _leaders_policy: LeadersPolicy | None = None
    _planned_engine: Engine  # the one for the job's device and dtype, without adapters

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        name: str | None = None,  # Megatron's key for per-module quantisation, which is refused
        *,
        options: Options,
        replaces_grouped: bool,  # whether the spec had TEGroupedMLP
        activation_builder: Any = None,  # the spec's, for use_te_activation_func
    ) -> None:
        layout = settings.resolve_layout(config, options.layout)
        check_settings(config, layout)
        _check_tensor_parallel(config, pg_collection.expt_tp.size())
        if getattr(job_flags(), "use_megatron_fsdp", False):
            fsdp.check_checkpoints(config, layout == "stacked")
        same_buffers = replaces_grouped and not precision.quantises_parameters(config)
        self._flat_optimizer = FlatOptimizerGuard(layout == "stacked", same_buffers)
        self.config, self.groups, self._replaces_grouped = config, pg_collection, replaces_grouped
        self.ep_group = pg_collection.ep
        self.tp_group = pg_collection.expt_tp
        self.dp_group = pg_collection.expt_dp
        self._offloads = offloading.is_asked_for(config)
        self._capture = Capture.of(config)
        delayed = options.delay_wgrad or settings.megatron_runs_wgrad(config)
        if delayed and self._capture is Capture.LAYER:
            warnings.warn(
                "delay_wgrad: a layer's CUDA graph ends with its backward pass, so the experts' "
                "gradients are computed there. Results are right.",
                stacklevel=1,
            )
            delayed = False
        if options.verify and self._capture is not Capture.NONE:
            raise SettingError(
                f"verify={options.verify} cannot check experts that are in a CUDA graph. "
                f"{_OUT_OF_THE_GRAPH} for this run, or unset verify."
            )
        if options.verify:
            self.verifier = Verifier(options.verify, reports=self.is_first_of_stage)

        super().__init__(
            num_local_experts,
            config.moe_latent_size or config.hidden_size,
            config.moe_ffn_hidden_size // self.tp_group.size(),
            **settings.activation_options(config, activation_builder),
            bias=config.add_bias_linear,
            delay_wgrad=delayed,
            fp8=precision.resolve_recipe(config, options.fp8),
            backend=options.backend,
            layout=layout,
            dtype=config.params_dtype,
            device=settings.initial_device(config),
            glu_interleave_size=settings.interleave_size(config),
        )

        if options.fp8 is None:
            precision.check_scales(self._fp8, self._planned_engine)
            precision.point_out_blockwise(self._fp8)
        if precision.quantises_parameters(config) and self.is_first_of_stage:
            precision.report_unquantised_parameters(self, config)
        self.register_load_state_dict_pre_hook(_drop_extra_state)

    def __setattr__(self, name: str, value: Any) -> None:
        """Libraries of adapters put a wrapper in a projection's place. None may go unheeded."""
        if name in _LINEARS and not isinstance(value, ExpertLinear):
            self._check_adapter(value)
        super().__setattr__(name, value)

    @property
    def is_first_of_stage(self) -> bool:
        """Whether this is the rank that speaks for its pipeline stage."""
        return not any(group.rank() for group in (self.ep_group, self.tp_group, self.dp_group))

    @property
    def backend_name(self) -> str:
        return self._engine_for(self._adapted_weights()).name

    @property
    def fuses_gather(self) -> bool:
        """Whether the settings have the GEMMs read unsorted tokens where they lie.

        A gather that is fused because it was timed faster does not count. This picks a dispatcher,
        which must be the same on every rank and after every restart.
        """
        by_setting = bool(self._fp8 or forced_fused_gather())
        return self._planned_engine.mover.fuses_gather and by_setting

    def report_to(self, ddp: DistributedDataParallel) -> None:
        """Call this once DDP has wrapped the experts."""
        if not unwrapped(self.linear_fc1).stacked and self._capture is not Capture.LAYER:
            self._leaders_policy = LeadersPolicy(self._held_weights(), ddp)

    def mover_for(self, dtype: torch.dtype) -> Mover:
        """For a dispatcher's own rows. Under autocast, they may not have the kernels' dtype."""
        return self._planned_engine.mover if dtype == self.config.params_dtype else TorchMover()

    def turn_off_fp8(self) -> None:
        if self._fp8:
            self._fp8 = None
            self._check_backend()

    @property
    def is_first_microbatch(self) -> bool:
        """Megatron's schedules set this at each step, on the modules that have it."""
        return False

    @is_first_microbatch.setter
    def is_first_microbatch(self, is_first: bool) -> None:
        if not (is_first and self._fp8):
            return
        # A graph replays with no word to the cache, and FSDP's point is not to hold whole weights.
        # Outside training, no gradient would be read, so nothing would end the cache.
        weight = unwrapped(self.linear_fc1).first_weight()
        sharded = isinstance(weight, DTensor) or is_under_megatron_fsdp(weight)
        unwanted = self.config.disable_parameter_transpose_cache or self._needs.captured or sharded
        if self.training and not unwanted:
            self.cache_fp8_weights()

    def reset_parameters(self) -> None:
        if self.config.perform_initialization:
            # The CPU generator is in step across a pipeline stage, as Megatron's router needs too.
            seeds = torch.randint(2**62, (2,), device="cpu").tolist()
            for name, seed in zip(_LINEARS, seeds, strict=True):
                self._base(name).seed = seed
        super().reset_parameters()

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        tokens_per_expert: Tensor | None,
        probs: Tensor,
        routing: Routing | None = None,
    ) -> tuple[Tensor, None]:
        """Return the output, and None for the bias that `MoELayer` would otherwise have to add."""
        if tokens_per_expert is not None and settings.may_overflow(self.config):
            tokens_per_expert, _ = clamped_counts(tokens_per_expert, len(hidden_states))
        if self.config.moe_apply_probs_on_input:
            hidden_states = (hidden_states * probs.view(-1, 1)).to(hidden_states.dtype)
            probs = torch.ones_like(probs)
        elif not self._fp8 and settings.schedule_frees_input(self.config, self.num_experts):
            hidden_states = hidden_states.clone()  # in FP8, backward has a quantised copy
        run = partial(
            super().forward, tokens_per_expert=tokens_per_expert, probs=probs, routing=routing
        )
        y = self._hooked(run, hidden_states)
        if self.verifier and self.verifier.is_due:
            batch = Batch(hidden_states, probs, routing or counts_as_tensor(tokens_per_expert))
            weights = self._adapted_weights()
            self.verifier.check_experts(self._engine_for(weights), batch, weights, y)
        return y, None

    def routed(self, tokens: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        if self._needs.count_alignment > 1 or self.config.moe_apply_probs_on_input:
            raise SettingError(
                "These experts are set up for their dispatcher; call their MoELayer."
            )
        return super().routed(tokens, indices, weights)[0]

    def _hooked(self, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """With what Megatron's offloading and FSDP need around the call."""
        fsdp.check_wrapped(self)
        y = offloading.offloaded(run, x, self.config) if self._offloads else run(x)
        if is_under_megatron_fsdp((fc1 := unwrapped(self.linear_fc1)).first_weight()):
            fsdp.check_checkpoints(self.config, fc1.stacked)
            # It may gather a module's parameters for backward only when its output has a gradient.
            y = self.linear_fc2(self.linear_fc1(y))
        return y

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        metadata = metadata or {}
        singleton = metadata.get("singleton_local_shards", False)
        self._flat_optimizer.note_format(metadata, self._held_weights().flat())

        state, extra, mark = dict[str, Any](), dict[str, Any](), self._flat_optimizer.mark()
        for linear in _LINEARS:
            key, place = f"{prefix}experts.{linear}.", (sharded_offsets, singleton)
            for name, shard in self._base(linear).shards():
                kind, reorder = name.rstrip("0123456789"), GATE_FIRST in metadata
                state[f"{prefix}{linear}.{name}"] = shard.factory(key + kind, *place, reorder)
                for expert, entry in shard.extra_states(f"{key}_extra_state", *place, mark):
                    extra[f"{prefix}{linear}._extra_state{expert}"] = entry
            if not isinstance(wrapper := getattr(self, linear), ExpertLinear):
                state |= adapters.sharded_state(wrapper, prefix, linear, sharded_offsets, metadata)
        return state | extra

    def _needs_for(self, bias: bool, delay_wgrad: bool) -> Needs:
        return Needs(
            bias,
            delay_wgrad,
            self.config.deterministic_mode,
            captured=self._capture is not Capture.NONE,
            count_alignment=settings.count_alignment(self.config),
        )

    def _make_linear(self, *arguments: Any) -> ExpertLinear:
        kind = RowExpertLinear if hasattr(self, "linear_fc1") else ColumnExpertLinear
        return kind(
            *arguments,
            config=self.config,
            groups=self.groups,
            replaces_grouped=self._replaces_grouped,
        )

    def _base(self, name: str) -> ExpertLinear:
        """The projection of this name, beneath any adapter."""
        return cast(ExpertLinear, unwrapped(getattr(self, name)))

    def _weights(self) -> Weights:
        for linear in (self.linear_fc1, self.linear_fc2):
            if isinstance(linear, ExpertLinear):
                linear()
            elif is_under_megatron_fsdp(unwrapped(linear).first_weight()):
                raise adapters.refusal("Megatron-FSDP", "Use DDP")
            else:
                adapters.run_pre_hooks(linear)
        return self._adapted_weights()

    def _adapted_weights(self) -> Weights:
        """As `_weights`, without running any hook."""
        fc1, fc2 = self.linear_fc1, self.linear_fc2
        return Weights(adapters.projection_of(fc1), adapters.projection_of(fc2))

    def _engine_for(self, weights: Weights) -> Engine:
        return self._choice(weights.ranks).engine_for(weights.first)

    def _check_adapter(self, wrapper: nn.Module) -> None:
        adapters.check_wrapper(wrapper)
        if self._fp8:
            raise adapters.refusal(f"fp8={self._fp8!r}", "Train in bf16")
        if self._needs.captured:
            raise adapters.refusal("the experts in a CUDA graph", _OUT_OF_THE_GRAPH)

    def _owners_policy(self, weights: Weights) -> MainGradPolicy:
        if self._leaders_policy is not None and self._leaders_policy.holds_for(weights):
            return self._leaders_policy
        return policy_for(weights.first, is_replayed=self._capture is Capture.LAYER)

    def _check_backend(self) -> None:
        """Now, on all ranks at once. At the first forward, each stage would wait for the last."""
        # The parameters may still be on the CPU, or on the meta device.
        self._planned_engine = self._choice().engine_on(current_device(), self.config.params_dtype)
        if self._needs.captured:
            require_capturable(self._planned_engine)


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
    keys = [key for key in keys if ".adapter." not in key]  # An adapter loads its own.
    module._flat_optimizer.check_loading(state[key] for key in keys)
    for key in keys:
        del state[key]
