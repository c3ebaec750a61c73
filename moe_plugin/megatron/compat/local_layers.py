"""Makes Megatron's own layers, which it uses without Transformer Engine (TE), build and train."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, random
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import multi_latent_attention as mla
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from moe_plugin.megatron.compat.registry import Scope, assign, wrap
from moe_plugin.megatron.versions import megatron_at_least

try:
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
except ImportError:  # before 0.21
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

_fix = functools.partial(assign, Scope.CRASHES)
_is_missing = not hasattr(moe_utils, "te_general_gemm")
_fix(moe_utils, "The router reads a name that only TE defines.", _is_missing, te_general_gemm=None)
for _linear in (ColumnParallelLinear, RowParallelLinear):
    _is_missing = not hasattr(_linear, "backward_dw")
    _fix(_linear, "Delayed wgrad calls this method.", _is_missing, backward_dw=lambda _: None)
_is_mocked = mla.HAVE_TE and not isinstance(mla.TELinear, type)
_fix(mla, "Latent attention mistakes a mock for TE.", _is_mocked, HAVE_TE=False)
_is_none = getattr(mla, "QuantizedTensor", type) is None
_fix(mla, "Latent attention calls isinstance() with None.", _is_none, QuantizedTensor=())

_before_21_without_te = not (megatron_at_least("0.21") or random.HAVE_TE)


@wrap(Scope.CRASHES, random.CheckpointWithoutOutput, "__init__", _before_21_without_te)
def _recompute_without_fp8(init: Callable, checkpoint: object, fp8: Any = None, **kw: Any) -> None:
    """Recomputing a norm takes `fp8=False` to mean FP8, for which it needs TE."""
    init(checkpoint, fp8=fp8 or None, **kw)


@wrap(Scope.CRASHES, WrappedTorchNorm, "__new__")
def _allow_norm(new: Callable, cls: type, config: TransformerConfig, *args: Any, **kw: Any) -> Any:
    """PyTorch's norms are refused under sequence parallelism, for want of one attribute."""
    with contextlib.suppress(AssertionError):
        return new(cls, config, *args, **kw)
    unsplit = copy.copy(config)
    unsplit.sequence_parallel = False
    norm = new(cls, unsplit, *args, **kw)
    for parameter in norm.parameters():
        parameter.sequence_parallel = True  # which sums its gradient over the ranks
    return norm


@wrap(Scope.CRASHES, SequentialMLP, "__init__")
def _copy_before_bias(init: Callable, experts: SequentialMLP, *args: Any, **kwargs: Any) -> None:
    """An expert adds its second bias in place to a view, which autograd forbids."""
    init(experts, *args, **kwargs)
    for expert in experts.local_experts if experts.config.add_bias_linear else ():
        expert.linear_fc2.register_forward_hook(lambda _, __, out: (out[0].clone(), out[1]))


def fix_block_spec(spec: TransformerBlockSubmodules, config: TransformerConfig) -> None:
    """Make the spec buildable, with the same checkpoint keys whether its layers are TE's or not."""
    is_local = config.transformer_impl != "transformer_engine"
    if is_local and config.normalization == "RMSNorm":
        spec.layer_norm = WrappedTorchNorm  # before 0.20 it is Apex's, which refuses RMSNorm
    for layer in (each.submodules for each in spec.layer_specs):
        keys = layer.sharded_state_dict_keys_map
        if layer.pre_mlp_layernorm is not IdentityOp:
            keys["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
        if is_local and config.multi_latent_attention:
            layer.self_attention.submodules.core_attention = _LatentCoreAttention
            keys["self_attention.q_layernorm."] = "self_attention.linear_q_up_proj.layer_norm_"
            keys["self_attention.kv_layernorm."] = "self_attention.linear_kv_up_proj.layer_norm_"


class _LatentCoreAttention(DotProductAttention):
    """Accepts latent attention's two widths. It needs only the values', which is `kv_channels`."""

    def __init__(self, *args: Any, k_channels: int = 0, v_channels: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
