"""Passes flat optimizer state between the real `TEGroupedMLP` and `per_expert`, on the CPU.

Usage: te_exchange.py TE_FOLDER FOLDER. Transformer Engine's own Python makes the
parameters. Only its native libraries are stood in for, so no expert runs: gradients are made up.
"""

import sys
import zlib
from pathlib import Path
from unittest import mock

import torch

from tests.support.te_source import import_te


def train(fused, steps, load=None, save=None):
    """Return the kind of experts, each parameter's place in DDP's buffer, and its final value."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module

    from moe_plugin.megatron import with_fused_experts
    from moe_plugin.megatron.compat.optimizer_state import loadable_torch_adam
    from tests.support.moe_layer import SETTINGS, with_ddp

    config = TransformerConfig(**SETTINGS, moe_grouped_gemm=True, use_cpu_initialization=True)
    spec = get_gpt_layer_with_transformer_engine_spec(num_experts=4, moe_grouped_gemm=True)
    mlp = (with_fused_experts(spec) if fused else spec).submodules.mlp
    layer = build_module(mlp, config=config) if isinstance(mlp, ModuleSpec) else mlp(config=config)
    ddp = with_ddp(layer, config, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=0.1, use_distributed_optimizer=True), [ddp]
    )
    metadata = {
        "distrib_optim_sharding_type": "dp_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }

    def state(is_loading):
        model = {"model": layer.sharded_state_dict(metadata=metadata)}
        return model | {
            "optimizer": optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
        }

    if load:
        with loadable_torch_adam(optimizer):
            loaded = dist_checkpointing.load(state(True), str(load))
            layer.load_state_dict(loaded["model"])
            optimizer.load_state_dict(loaded["optimizer"])
    for step in steps:
        for name, parameter in layer.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
            parameter.main_grad.normal_(generator=generator)
        optimizer.step()
    if save:
        save.mkdir()
        dist_checkpointing.save(state(False), str(save))
    places = {name: p.main_grad.storage_offset() for name, p in layer.named_parameters()}
    return type(layer.experts).__name__, places, dict(layer.named_parameters())


def main(wheel, folder):
    import_te([wheel])
    sys.modules["transformer_engine.pytorch.optimizers"] = None  # Megatron then takes PyTorch's
    from megatron.core import parallel_state

    from moe_plugin.megatron.compat import Scope, apply_patches
    from moe_plugin.training import ranks

    apply_patches(Scope.CRASHES)
    with ranks.world(), mock.patch("torch.cuda.is_available", return_value=True):
        parallel_state.initialize_model_parallel()
        ranks.seed_step(0, 0)
        train(False, range(2), save=folder / "stock")
        wanted = train(False, range(2, 6), load=folder / "stock")
        fused = train(True, range(2, 4), load=folder / "stock", save=folder / "fused")
        back = train(False, range(4, 6), load=folder / "fused")
    assert (wanted[0], fused[0]) == ("TEGroupedMLP", "FusedExperts")
    assert list(fused[1].items()) == list(wanted[1].items())
    torch.testing.assert_close(back[2], wanted[2], rtol=0, atol=0)
    print("exchanged", len(wanted[2]), "parameters")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
