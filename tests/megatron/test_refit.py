from unittest import mock

import pytest
import torch

from moe_plugin.megatron.versions import megatron_at_least
from tests.support.ranks import RankError, on_ranks


def build(layout, seed, ep):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig

    from moe_plugin.megatron import with_fused_experts
    from moe_plugin.training.ranks import seed_step
    from tests.support.moe_layer import SETTINGS

    config = TransformerConfig(**SETTINGS, add_bias_linear=False, expert_model_parallel_size=ep)
    parallel_state.initialize_model_parallel(expert_model_parallel_size=ep)
    seed_step(seed, 0)
    spec = with_fused_experts(get_gpt_layer_local_spec(num_experts=4), layout=layout)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = GPTModel(config, spec, 32, 8, pg_collection=groups)
    with mock.patch("torch.distributed.destroy_process_group"):  # the model goes on using them
        parallel_state.destroy_model_parallel()
    return model


def swap(layout, source_ep):
    from megatron.core.resharding.refit import swap_model_weights

    empty = torch.empty
    torch.empty = lambda *size, pin_memory=False, **options: empty(*size, **options)
    source, target = build(layout, 1, source_ep), build(layout, 2, 2)
    swap_model_weights(source, target, "gloo")
    return all(map(torch.equal, target.parameters(), build(layout, 1, 2).parameters()))


@pytest.mark.current
@pytest.mark.skipif(not megatron_at_least("0.21"), reason="before 0.21, one rank plans for all")
def test_weights_are_swapped_or_megatron_raises():
    assert on_ranks(2, swap, "per_expert", 1) == on_ranks(2, swap, "stacked", 2) == [True] * 2
    with pytest.raises(RankError, match="swap_model_weights"):
        on_ranks(2, swap, "stacked", 1)
