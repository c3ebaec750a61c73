"""Works around faults that Megatron-Core has with or without Transformer Engine and Apex."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, random
from megatron.core.transformer import TransformerConfig, multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import nn

from moe_plugin.megatron.versions import megatron_at_least

try:
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
except ImportError:  # before 0.21
    from megatron.core.transformer.torch_norm import WrappedTorchNorm


def repair_router() -> None:
    """0.16: the router reads a name that exists only if Transformer Engine was imported."""
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None


@functools.cache
def repair_norm_recomputation() -> None:
    """0.16 to 0.20: it takes `fp8=False` for FP8, and so needs Transformer Engine."""
    if not megatron_at_least("0.21") and not random.HAVE_TE:
        kind = random.CheckpointWithoutOutput
        kind.__init__ = functools.partialmethod(kind.__init__, fp8=None)


@functools.cache
def repair_torch_norm() -> None:
    """0.16 to 0.21: PyTorch's norms are refused under sequence parallelism, which MoE needs for TP.

    They only lack the mark that has their gradients summed over the tensor-parallel ranks.
    """
    build = WrappedTorchNorm.__new__

    def build_marked(cls: type, config: TransformerConfig, *args: Any, **kwargs: Any) -> nn.Module:
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = build(cls, unsplit, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = build_marked


def repair_final_norm(spec: TransformerBlockSubmodules, config: TransformerConfig) -> None:
    """0.16 to 0.19: with Apex, a local block ends in Apex's LayerNorm, which refuses RMSNorm."""
    if config.normalization == "RMSNorm":
        spec.layer_norm = WrappedTorchNorm


def repair_te_checkpoint_keys(spec: TransformerBlockSubmodules) -> None:
    """0.16 to 0.21: TE's spec and the local one save an MoE layer's norm under different keys.

    This gives TE's the local key, so that each loads what the other saved.
    """
    for layer in spec.layer_specs:
        if layer.submodules.pre_mlp_layernorm is not IdentityOp:
            keys = layer.submodules.sharded_state_dict_keys_map
            keys["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"


def repair_latent_attention(spec: TransformerBlockSubmodules) -> None:
    """0.16 to 0.21: the local spec's cannot be built, and would save its norms under other keys."""
    if not isinstance(multi_latent_attention.TELinear, type):  # 0.16 takes its mock for TE
        multi_latent_attention.HAVE_TE = False
    if getattr(multi_latent_attention, "QuantizedTensor", type) is None:  # 0.21 tests for it
        multi_latent_attention.QuantizedTensor = ()
    for layer in spec.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = _LatentCoreAttention
        layer.submodules.sharded_state_dict_keys_map |= {
            "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
            "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
            "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
        }


class _LatentCoreAttention(DotProductAttention):
    """It needs only the values' width, which `kv_channels` must be."""

    def __init__(self, *args: Any, k_channels: int = 0, v_channels: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


def repair_linears() -> None:
    """0.16: delayed wgrad calls `backward_dw()` on linears that have none, and delay nothing."""
    for linear in (ColumnParallelLinear, RowParallelLinear):
        if not hasattr(linear, "backward_dw"):
            linear.backward_dw = lambda _: None


def repair_stock_experts(model: nn.Module) -> None:
    """0.16 to 0.21: an expert adds its second bias in place to a view, which autograd forbids."""
    for name, module in model.named_modules():
        if isinstance(module, MLP) and ".local_experts." in name and module.config.add_bias_linear:
            module.linear_fc2.register_forward_hook(lambda _, __, out: (out[0].clone(), out[1]))


def member_optimizers(optimizer: MegatronOptimizer) -> list[MegatronOptimizer]:
    """One optimizer, and a second for the experts if they are reduced over other ranks."""
    return getattr(optimizer, "chained_optimizers", [optimizer])


@contextlib.contextmanager
def loadable_torch_adam(optimizer: MegatronOptimizer) -> Iterator[None]:
    """0.16 to 0.21: loading mishandles the step count of PyTorch's Adam. Load within this.

    Megatron asserts that a count exists before there is any state, and 0.16 then looks for it
    among the moments. Worse, it leaves all parameters sharing one count, which each of them
    increments, so that a resumed run silently takes the wrong bias correction.
    """
    members = [m for m in member_optimizers(optimizer) if isinstance(m.optimizer, torch.optim.Adam)]
    for member in members:
        for group in member.optimizer.param_groups:
            for parameter in group["params"]:
                member.optimizer.state[parameter] = {
                    "step": torch.zeros(()),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        if isinstance(member, DistributedOptimizer):
            member._set_main_param_and_optimizer_states = functools.partial(_set_states, member)
    with torch.no_grad():
        yield
    for member in members:
        vars(member).pop("_set_main_param_and_optimizer_states", None)
        for state in member.optimizer.state.values():
            state["step"] = state["step"].clone()


@contextlib.contextmanager
def idle_torch_adam_counted(optimizer: MegatronOptimizer) -> Iterator[None]:
    """0.16 to 0.21: a distributed optimizer demands a step count even if it has no parameter.

    So it is with the experts', on a pipeline stage that has none. Take state dicts within this.
    """
    members = [m for m in member_optimizers(optimizer) if isinstance(m, DistributedOptimizer)]
    states: list[Any] = [
        m.optimizer.state for m in members if isinstance(m.optimizer, torch.optim.Adam)
    ]
    idle = [state for state in states if not state]
    for state in idle:
        state["idle"] = next(entry for other in states for entry in other.values())
    yield
    for state in idle:
        state.clear()


def _set_states(optimizer: DistributedOptimizer, parameter: Any, tensors: dict[str, Any]) -> None:
    step = optimizer._get_main_param_and_optimizer_states(parameter)["step"]
    type(optimizer)._set_main_param_and_optimizer_states(
        optimizer, parameter, tensors | {"step": step}
    )
