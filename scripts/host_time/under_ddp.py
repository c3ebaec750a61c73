"""A whole `MoELayer` under Megatron's DDP, where the layout decides how many hooks there are."""

import torch

from moe_plugin.bench.contestants import stock
from moe_plugin.bench.contestants.peers import Experts
from moe_plugin.bench.workload import Counts, Workload


def layer_under_ddp(backend: str, work: Workload) -> Experts:
    """A call is one micro-batch that is not its step's last, so nothing is reduced."""
    layer = stock.unfilled_layer(backend, work, work.layout)
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    torch.nn.init.normal_(layer.router.weight)
    options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=True)
    ddp = DistributedDataParallel(layer.config, options, layer)
    for buckets in (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups):
        buckets.is_last_microbatch = False

    def forward(x: torch.Tensor, counts: Counts, probs: torch.Tensor) -> torch.Tensor:
        return ddp(x[:, None])[0][:, 0]

    return Experts(forward)
