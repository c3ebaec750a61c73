"""Dry runs. They put Megatron into CPU mode for good, so call these through `on_ranks`."""

from torch import distributed

from moe_plugin.training.config import load_config


def plan_here(name, *overrides, ranks=None):
    from moe_plugin.training.plan.dry_run import plan_run

    if distributed.is_initialized():
        distributed.destroy_process_group()  # a dry run makes its own
    return plan_run(load_config(name, overrides), ranks)


def bytes_without_te(stages):
    """The fullest rank's memory after a plain pip install. Transformer Engine only lowers it."""
    assert all(stage.attention_scores > 0 for stage in stages)
    return max(sum(stage.state) + stage.activations + stage.attention_scores for stage in stages)
