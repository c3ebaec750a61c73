"""What the experts cannot do under Megatron-FSDP. It wraps them after they are built."""

from megatron.core.transformer import TransformerConfig
from torch import nn

from moe_plugin.errors import SettingError

SECOND_VERSION = "version 2 would shard any experts but Megatron's own over the wrong ranks"


def check_wrapped(experts: nn.Module) -> None:
    """The second version makes each module that it shards a subclass of one of its own."""
    if any(".megatron_fsdp.experimental" in kind.__module__ for kind in type(experts).__mro__):
        raise SettingError(f"Megatron-FSDP's {SECOND_VERSION}; use megatron_fsdp_version=1.")


def check_checkpoints(config: TransformerConfig, stacked: bool) -> None:
    """The fsdp_dtensor format tells the experts of the ranks apart by `weight0`, ... alone."""
    if stacked:
        raise SettingError(
            "Megatron-FSDP cannot save experts with layout='stacked'; use layout='per_expert'."
        )
    if config.add_bias_linear and config.expert_model_parallel_size > 1:
        raise SettingError(
            "Megatron-FSDP would save only one rank's expert biases, with add_bias_linear=True and "
            f"expert_model_parallel_size={config.expert_model_parallel_size}; use DDP or no EP."
        )
