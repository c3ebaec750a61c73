"""The distributed optimizer's state survives a `fully_reshardable` save from padded buckets."""

import pytest
import torch

from tests.support.moe_layer import moe_layer, with_ddp
from tests.support.ranks import on_ranks


def saved_master_weights_are_the_weights():
    from megatron.core import parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    with moe_layer() as layer:
        experts, sharded = layer.experts, {"use_distributed_optimizer": True}
        ddp = with_ddp(experts, layer.config, overlap_grad_reduce=True, bucket_size=300, **sharded)
        buckets = ddp.buffers[0].buckets
        assert any(bucket.grad_data.numel() > bucket.numel_unpadded for bucket in buckets[:-1])
        ddp.broadcast_params()
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.0, **sharded), [ddp])
        optimizer.step()

        metadata = {
            "distrib_optim_sharding_type": "fully_reshardable",
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        model_state = experts.sharded_state_dict(metadata=metadata)
        state = optimizer.sharded_state_dict(model_state, metadata=metadata)["param_state"]
        weights = ddp.buffers[0].param_index_map
        for index, weight in enumerate(weights):
            assert torch.equal(state[index]["param"].data, weight), index
        return len(weights)


@pytest.mark.smoke
@pytest.mark.parametrize("ranks", [2, 3])
def test_no_parameter_is_saved_shifted(ranks):
    assert on_ranks(ranks, saved_master_weights_are_the_weights) == [16] * ranks
