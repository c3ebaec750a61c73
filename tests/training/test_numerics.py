"""What Megatron would get silently wrong, and the trainer corrects."""

import logging
from unittest import mock

import pytest
import torch

from moe_plugin.megatron.versions import megatron_at_least
from tests.support.aux_losses import plain_gradient
from tests.support.ranks import on_ranks
from tests.support.training import EP, TP, train_here

pytestmark = pytest.mark.smoke
ONE_LAYER = ("model.num_layers=1", "model.add_bias_linear=false", "training.steps=0")


def inspected(folder, inspect, *overrides):
    """What `inspect` makes of a run that is built, and takes no step of its own."""
    found = []
    options = {"prepare": lambda run: found.append(inspect(run)), "save": False}
    train_here(folder, *ONE_LAYER, *overrides, **options)
    return found[0]


def update(run, batches=None):
    from moe_plugin.training import step

    sizes = run.batch_size, run.training.micro_batch_size
    return step.update(run.model, run.optimizer, batches or run.samples.micro_batches(0, *sizes))


def router_of(run):
    return next((m for n, m in run.model[0].named_modules() if n.endswith(".router")), None)


def error_of_the_routers_gradient(run):
    """Against the plain formula. All samples are one text, so no split changes a statistic."""
    from moe_plugin.training import step

    router, inputs = router_of(run), []
    router.register_forward_pre_hook(lambda _, given: inputs.append(given[0].detach()))
    step._loss = lambda mask, losses: (0 * losses.sum(), mask.sum().int(), {"totals": 0})
    batches = run.samples.micro_batches(0, run.batch_size, run.training.micro_batch_size)
    for batch in batches:
        batch["tokens"][:] = torch.arange(16) * 7
    update(run, batches)

    chunks = inputs[: run.config.model.get("mlp_chunks_for_training", 1)]
    wanted = plain_gradient(router, chunks, balancing=run.config.model["moe_aux_loss_coeff"])
    return float((router.weight.main_grad - wanted).norm() / wanted.norm())


PER_TOKEN, ONE_BY_ONE = "model.calculate_per_token_loss=true", "training.micro_batch_size=1"
SPLITS = [(), (EP, ONE_BY_ONE, PER_TOKEN), (*TP, PER_TOKEN), (*TP, ONE_BY_ONE)]
CHUNKS = [("model.mlp_chunks_for_training=2",)] if megatron_at_least("0.18") else []


def errors_in_each_split(folder, loss):
    # The global loss counts the chunks before this one too, which the plain formula does not.
    splits = SPLITS if "global" in loss[0] else SPLITS + CHUNKS
    common = (*loss, "optimizer.clip_grad=0")
    with mock.patch("moe_plugin.megatron.compat.aux_losses.say_once") as say:
        errors = [inspected(folder, error_of_the_routers_gradient, *common, *s) for s in splits]
    assert not say.called  # a factor that the trainer has corrected is not reported
    return errors


def balancing(kind):
    return f"model.moe_router_load_balancing_type={kind}", "model.moe_aux_loss_coeff=1"


@pytest.mark.parametrize(
    "loss",
    [
        balancing("global_aux_loss"),
        pytest.param(balancing("aux_loss"), marks=pytest.mark.slow),
        pytest.param(balancing("seq_aux_loss"), marks=pytest.mark.slow),
        ("model.moe_aux_loss_coeff=0", "model.moe_z_loss_coeff=1"),
    ],
    ids=lambda loss: loss[0].partition("=")[2],
)
def test_an_auxiliary_loss_has_its_strength_however_the_batch_is_split(tmp_path, loss):
    for errors in on_ranks(2, errors_in_each_split, tmp_path, loss):
        assert max(errors) < 1e-4, errors


def squared_norm_of_ones(run):
    for parameter in run.model[0].parameters():
        parameter.main_grad.fill_(1)
    return float(run.optimizer.step()[1]) ** 2, sum(p.numel() for p in run.model[0].parameters())


def test_every_parameter_counts_once_in_the_gradient_norm(tmp_path):
    model = ("model.softmax_type=learnable", "model.qk_layernorm=true", "model.add_qkv_bias=true")
    model += ("model.moe_shared_expert_intermediate_size=8", "model.moe_shared_expert_gate=true")
    model += ("model.position_embedding_type=learned_absolute",)
    [(_, count)] = on_ranks(1, inspected, tmp_path, squared_norm_of_ones, *model)
    for squared, _ in on_ranks(2, inspected, tmp_path, squared_norm_of_ones, *model, *TP):
        assert squared == pytest.approx(count, abs=0.5)


def warnings_of_a_resume(folder, from_before_the_fixes):
    from moe_plugin.training.checkpoint import compatibility

    settings, record = balancing("global_aux_loss"), compatibility.record
    if from_before_the_fixes:
        compatibility.record = lambda *given: record(*given) | {"repairs": {}}
    train_here(folder, *ONE_LAYER, *settings)
    compatibility.record = record
    logging.basicConfig(filename=folder / "log", force=True)
    train_here(folder, *ONE_LAYER, *settings)
    return (folder / "log").read_text()


@pytest.mark.parametrize("is_old", [True, False])
def test_a_run_from_before_a_fix_is_told_what_changes(tmp_path, is_old):
    [log] = on_ranks(1, warnings_of_a_resume, tmp_path, is_old)
    assert log.count("changes here") == is_old
    assert ("global_aux_loss was divided by" in log) == is_old
