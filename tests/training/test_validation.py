"""Validation sees the weights alone, and leaves training as it was."""

import pytest

from moe_plugin.megatron.versions import megatron_at_least
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve, read_metrics, train_here

RUN = ("model.num_layers=1", "data.validation=0.1", "training.eval_batches=1", "training.steps=2")
RUN += ("training.micro_batch_size=8", "model.init_method_std=0.3")
NOISE = ("model.moe_input_jitter_eps=0.5", "model.hidden_dropout=0.3")
NOISE += ("model.attention_dropout=0.3", "model.moe_router_force_load_balancing=true")
if megatron_at_least("0.21"):
    NOISE += ("model.moe_router_force_biased=1.0",)
STATE = ("model.moe_router_enable_expert_bias=true", "model.moe_router_score_function=sigmoid")
STATE += ("model.moe_router_bias_update_rate=0.1",)
STATE += ("model.moe_router_load_balancing_type=global_aux_loss",)


def train_with_and_without_noise(folder):
    def validate_first(run):
        from moe_plugin.training.step import validation_loss

        losses.append(validation_loss(run.model, run.validation))

    losses = []
    for name, settings, prepare in (
        ("plain", (), validate_first),
        ("noisy", (*NOISE, "training.eval_interval=1"), validate_first),
        ("unvalidated", NOISE, None),
    ):
        train_here(folder / name, *RUN, *STATE, *settings, prepare=prepare, save=False)
    return losses


@pytest.mark.smoke
def test_validation_has_none_of_trainings_noise_and_changes_none_of_its_state(tmp_path):
    [(plain, noisy)] = on_ranks(1, train_with_and_without_noise, tmp_path)
    assert noisy == plain
    lines = read_metrics(tmp_path / "noisy")
    assert lines[0]["loss"] != read_metrics(tmp_path / "plain")[0]["loss"]
    assert_same_curve(lines, read_metrics(tmp_path / "unvalidated"), tolerance=0)
