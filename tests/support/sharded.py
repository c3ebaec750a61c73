"""Megatron's two FSDP wrappers, on the CPU."""

import sys

import torch
from torch.distributed import DeviceMesh


class _TorchOnTheCpu:
    """`torch`, for modules that spell a device as "cuda:0"."""

    def __getattr__(self, name):
        return _Device if name == "device" else getattr(torch, name)


class _Device:
    def __new__(cls, kind, *_):
        return torch.device("meta" if kind == "meta" else "cpu")


def _meshes_on_the_cpu():
    from_group = DeviceMesh.from_group

    def on_the_cpu(group, device_type, *args, **kwargs):
        return from_group(group, "cpu", *args, **kwargs)

    DeviceMesh.from_group = staticmethod(on_the_cpu)


def with_megatron_fsdp(model, **options):
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

    _meshes_on_the_cpu()
    for name, module in sys.modules.items():
        if name.startswith("megatron.core.distributed.fsdp") and "torch" in vars(module):
            module.torch = _TorchOnTheCpu()
    vars(torch.cuda).update(default_stream=torch.cuda.current_stream, empty_cache=lambda: None)
    defaults = {
        "use_megatron_fsdp": True,
        "use_distributed_optimizer": True,
        "data_parallel_sharding_strategy": "optim_grads_params",
        "overlap_grad_reduce": True,
        "overlap_param_gather": True,
        "gradient_reduce_div_fusion": False,  # which gloo lacks
    }
    config = DistributedDataParallelConfig(**defaults | options)
    return FullyShardedDataParallel(model.config, config, model, device=torch.device("cpu"))


def with_fsdp2(model):
    from megatron.core.distributed import (
        TorchFullyShardedDataParallel,
        TorchFullyShardedDataParallelConfig,
    )

    _meshes_on_the_cpu()
    return TorchFullyShardedDataParallel(model.config, TorchFullyShardedDataParallelConfig(), model)


def materialise(model):
    """Megatron leaves this to the job. Only the experts can be on the meta device without TE."""
    for module in model.modules():
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            module.to_empty(device="cpu", recurse=False).reset_parameters()
    return model
