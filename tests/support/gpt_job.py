"""Someone else's job: a tiny GPT on Megatron's own wrappers, schedule and optimizer. For ranks."""

import contextlib
import functools
from unittest import mock

import torch

from tests.support import te_source
from tests.support.moe_layer import SETTINGS

LENGTH, VOCABULARY = 16, 32
MODEL = SETTINGS | {
    "num_layers": 2,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "normalization": "RMSNorm",
    "init_method_std": 0.1,
}


@contextlib.contextmanager
def gpt(plugin=None, on_te=False, layer_class=None, **settings):
    """With the fused experts unless `plugin` is False. Attention's core is Megatron's own."""
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.module import Float16Module

    from moe_plugin.megatron import with_fused_experts
    from moe_plugin.megatron.compat import Scope, apply_patches
    from moe_plugin.megatron.compat.local_layers import fix_block_spec
    from moe_plugin.training import ranks

    settings["transformer_impl"] = "transformer_engine" if on_te else "local"
    is_latent = settings.get("multi_latent_attention")
    config = (MLATransformerConfig if is_latent else TransformerConfig)(**MODEL | settings)
    apply_patches(Scope.CRASHES)
    if on_te:
        te_source.run_tes_own_layers()
    with ranks.model_parallel(config):
        ranks.seed_step(0, 0)
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, on_te, config.normalization)
        for layer in spec.layer_specs:
            layer.module = layer_class or layer.module
            layer.submodules.self_attention.submodules.core_attention = DotProductAttention
        if is_latent:
            fix_block_spec(spec, config)
        spec = spec if plugin is False else with_fused_experts(spec, **plugin or {})
        with mock.patch("torch.cuda.is_available", return_value=on_te):  # TE's layers ask
            model = GPTModel(config, spec, VOCABULARY, LENGTH)
        yield Float16Module(config, model) if config.bf16 or config.fp16 else model


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith("mlp.experts")]


def batches(step, count=2):
    from megatron.core.parallel_state import get_data_parallel_rank

    generator = torch.Generator().manual_seed(100 * step + get_data_parallel_rank())
    texts = torch.randint(VOCABULARY, (count, 2, LENGTH + 1), generator=generator)
    return iter(
        [{"tokens": t[:, :-1].contiguous(), "labels": t[:, 1:].contiguous()} for t in texts]
    )


def _forward_step(data, model, return_schedule_plan=False):
    batch = next(data)
    future = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    inputs = (batch["tokens"], torch.arange(LENGTH).expand(2, LENGTH), future)
    if return_schedule_plan:
        from megatron.core.utils import get_attr_wrapped_model

        return get_attr_wrapped_model(model, "build_schedule_plan")(
            *inputs, labels=batch["labels"]
        ), _loss
    return model(*inputs, labels=batch["labels"]), _loss


def _loss(losses):
    return losses.mean(), {"loss": losses.detach().mean()}


class Job:
    def __init__(self, wrapped, **optimizer):
        from megatron.core.distributed import finalize_model_grads
        from megatron.core.enums import ModelType
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.pipeline_parallel import get_forward_backward_func

        self.model, config = wrapped, wrapped.config
        for module in wrapped.modules():
            module.model_type = ModelType.encoder_or_decoder
        precision = {name: getattr(config, name) for name in ("bf16", "fp16", "params_dtype")}
        sharded = wrapped.ddp_config.use_distributed_optimizer
        options = OptimizerConfig(
            **{"lr": 1e-2} | optimizer, use_distributed_optimizer=sharded, **precision
        )
        self.optimizer = get_megatron_optimizer(options, [wrapped])
        config.finalize_model_grads_func = finalize_model_grads
        config.no_sync_func = wrapped.no_sync
        config.grad_scale_func = self.optimizer.scale_loss
        self.forward_backward = get_forward_backward_func()

    def step(self, step):
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        run = functools.partial(self.forward_backward, seq_length=LENGTH, micro_batch_size=2)
        losses = run(
            forward_step_func=_forward_step,
            data_iterator=batches(step),
            model=[self.model],
            num_microbatches=2,
            forward_only=False,
        )
        loss = sum(float(each["loss"]) for each in losses) / 2
        norm = self.optimizer.step()[1]  # None if fp16 has overflowed
        return {"step": step, "loss": loss, "grad_norm": norm and float(norm)}

    def curve(self, steps=range(3)):
        return [self.step(step) for step in steps]
