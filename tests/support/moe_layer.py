"""A real MoELayer, for code that runs on ranks."""

import contextlib
import re

import torch

SETTINGS = {
    "num_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 8,
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "moe_token_dispatcher_type": "alltoall",
    "init_method_std": 0.3,
}


@contextlib.contextmanager
def moe_layer(plugin=None, stock=False, **settings):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, build_module

    from moe_plugin.megatron import with_fused_experts
    from moe_plugin.megatron.compat import Scope, apply_patches
    from moe_plugin.training import ranks

    config = TransformerConfig(**SETTINGS | settings)
    apply_patches(Scope.CRASHES)
    with ranks.model_parallel(config):
        ranks.seed_step(0, 0)
        spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
        spec = spec if stock else with_fused_experts(spec, **plugin or {})
        layer = build_module(spec, config=config).mlp
        layer.experts.oracle_options = {}
        yield layer


def outcome(layer):
    """With the same weights, whatever the class of the experts."""
    by_name = {
        re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", n): p for n, p in layer.named_parameters()
    }
    torch.manual_seed(0)
    for _, parameter in sorted(by_name.items()):
        parameter.data.normal_(0, 0.3)
    tokens = torch.randn(24, 1, 16, device=parameter.device, requires_grad=True)
    output, _ = layer(tokens)
    output.backward(torch.randn_like(output))
    return {"output": output, "tokens": tokens.grad} | {n: p.grad for n, p in by_name.items()}


def with_ddp(module, config, **options):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    return DistributedDataParallel(config, DistributedDataParallelConfig(**options), module)
