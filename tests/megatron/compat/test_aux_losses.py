"""In someone else's job, an auxiliary loss keeps Megatron's strength, and the log gives that."""

import logging.handlers
import re
from fractions import Fraction

import pytest
import torch

from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.notices import say_once
from tests.support import gpt_job
from tests.support.aux_losses import plain_gradient
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.smoke
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PER_TOKEN, CHUNKS = {"calculate_per_token_loss": True}, {"mlp_chunks_for_training": 2}
MICRO_BATCH_SIZE = 2


def balancing(kind):
    return {"moe_router_load_balancing_type": kind, "moe_aux_loss_coeff": 1.0}


Z_LOSS = {"moe_z_loss_coeff": 1.0}
GLOBAL = balancing("global_aux_loss")
CASES = [GLOBAL, GLOBAL | PER_TOKEN, GLOBAL | TP, GLOBAL | TP | PER_TOKEN]
CASES += [balancing("aux_loss") | TP | PER_TOKEN, Z_LOSS | TP | PER_TOKEN, Z_LOSS]
CASES += [balancing("seq_aux_loss") | PER_TOKEN, balancing("seq_aux_loss") | TP | PER_TOKEN]
CASES += [balancing(["aux_loss", "global_aux_loss"]) | {"moe_aux_loss_coeff": [0.0, 1.0]}]
if megatron_at_least("0.18"):
    CASES += [Z_LOSS | CHUNKS, balancing("aux_loss") | CHUNKS, Z_LOSS | CHUNKS | PER_TOKEN]


def measured_factor(settings):
    """All samples are one text and the main loss is zero, so only the auxiliary loss is left."""
    text = (torch.arange(gpt_job.LENGTH) * 7 % gpt_job.VOCABULARY).repeat(MICRO_BATCH_SIZE, 1)
    gpt_job.batches = lambda _: iter([{"tokens": text, "labels": text}] * 2)
    gpt_job._loss = lambda x: (0 * x.sum(), torch.tensor(x.numel()), {"loss": 0})
    with gpt_job.gpt(num_layers=1, add_bias_linear=False, **settings) as model:
        router, inputs = model.decoder.layers[-1].mlp.router, []
        router.register_forward_pre_hook(lambda _, given: inputs.append(given[0].detach()))
        gpt_job.Job(with_ddp(model, model.config), lr=0.0, clip_grad=0.0).step(0)
        chunks = inputs[: settings.get("mlp_chunks_for_training", 1)]
        wanted = plain_gradient(router, chunks, balancing="moe_aux_loss_coeff" in settings)
        return float((router.weight.main_grad * wanted).sum() / wanted.square().sum())


def measure_and_read_the_log():
    results, handler = [], logging.handlers.BufferingHandler(100)
    logging.getLogger("moe_plugin.notices").addHandler(handler)
    for settings in CASES:
        say_once.cache_clear()
        handler.flush()
        factor = measured_factor(settings)
        results.append((factor, [record.getMessage() for record in handler.buffer]))
    return results


@pytest.mark.slow
def test_the_logged_factor_is_the_measured_one_and_is_logged_once():
    first, second = on_ranks(2, measure_and_read_the_log)
    assert first[0][0] == pytest.approx(1 / 2, rel=1e-3)  # Megatron's own, on two replicas
    assert not any(messages for _, messages in second)
    for settings, (factor, messages) in zip(CASES, first, strict=True):
        assert len(messages) == (factor != pytest.approx(1, rel=1e-3)), (settings, factor)
        for message in messages:
            logged = Fraction(re.search(r"at (\S+) times its coefficient", message)[1])
            logged /= MICRO_BATCH_SIZE if "divided by the micro-batch size" in message else 1
            assert factor == pytest.approx(float(logged), rel=1e-3), (settings, message)
