"""A job on Megatron's own `pretrain`, for a machine with no GPU. It knows nothing of the experts.

Run under torchrun with Megatron's flags. Rank 0 prints a line of JSON for each step.
"""

import functools
import itertools
import json
import types
from unittest import mock

import torch

from tests.support import te_source

if setup := te_source.current_setup():  # Before Megatron, which looks for it when imported.
    te_source.load(setup)

from moe_plugin.megatron.compat import Scope, apply_patches, cpu
from moe_plugin.megatron.compat.optimizer_state import loadable_torch_adam
from moe_plugin.megatron.versions import megatron_at_least

job = types.SimpleNamespace(step=None)


def forward_step(_, model):
    # By step and rank, so that a resumed job sees what the unbroken one saw.
    generator = torch.Generator().manual_seed(1000 * job.step + torch.distributed.get_rank())
    text = torch.randint(20, (2, 17), generator=generator)
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    return model(tokens, torch.arange(16).expand_as(tokens), None, labels=labels), loss


def loss(losses):
    total, tokens = losses.sum(), torch.tensor(losses.numel(), dtype=torch.int)
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens.float()])}


def datasets(*_, **__):
    return itertools.count(), None, None


def reporting(train_step):
    @functools.wraps(train_step)
    def step(forward, data, model, *args, **kwargs):
        job.step = kwargs["iteration"] + 1
        result = train_step(forward, data, model, *args, **kwargs)
        [experts] = {m for name, m in model[0].named_modules() if name.endswith("0.mlp.experts")}
        if torch.distributed.get_rank() == 0:
            line = {
                "step": job.step,
                "loss": float(result[0]["lm loss"]),
                "grad_norm": float(result[5]),
                "experts": type(experts).__name__,
                "delayed": getattr(experts, "need_backward_dw", bool)(),
            }
            print("STEP", json.dumps(line), flush=True)
        return result

    return step


def with_torch_adam(load_checkpoint):
    def load(model, optimizer, *args, **kwargs):
        with loadable_torch_adam(optimizer):
            return load_checkpoint(model, optimizer, *args, **kwargs)

    return load


if __name__ == "__main__":
    cpu.run_megatron_on_cpu()
    apply_patches(Scope.CRASHES)
    if setup:
        from transformer_engine.pytorch.module.base import TransformerEngineBaseModule as Base

        te_source.run_tes_own_layers()
        Base.__init__ = mock.patch("torch.cuda.is_available", mock.Mock())(Base.__init__)

    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, global_vars, initialize, training

    # Without a device, it would make no process groups and seed no generator.
    torch.cuda.device_count, torch.cuda.set_device = lambda: 1, lambda _: None
    # What Megatron compiles for a GPU at start-up.
    for name in ("set_jit_fusion_options", "warmup_training_kernels"):
        setattr(training, name, lambda *_, **__: None)
    initialize._compile_dependencies = lambda *_, **__: None
    training.initialize_megatron = functools.partial(
        training.initialize_megatron, allow_no_cuda=True
    )
    training.train_step = reporting(training.train_step)
    training.load_checkpoint = with_torch_adam(training.load_checkpoint)

    datasets.is_distributed = True
    flags = arguments.parse_and_validate_args()
    kind = "hybrid" if flags.hybrid_layer_pattern else "gpt"
    model = getattr(argument_utils, f"{kind}_config_from_args")(flags)
    container = argument_utils.pretrain_cfg_container_from_args(flags, model)
    if hasattr(global_vars, "set_run_config"):  # from 0.20
        global_vars.set_run_config(container)
    if megatron_at_least("0.20") and not megatron_at_least("0.21"):  # the others do this themselves
        global_vars.initialize_runtime_services(flags, training=True)
        argument_utils.resolve_tokenizer_vocab_size(container, flags.padded_vocab_size)
    training.pretrain(container, datasets, ModelType.encoder_or_decoder, forward_step)
