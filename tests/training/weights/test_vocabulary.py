"""A vocabulary that tensor parallelism does not divide."""

import pytest

from tests.support.families import loss_of
from tests.support.training import SHARDED, TP, assert_same_curve, checkpoint
from tests.training.weights.support import export, load, publish, start

SCHEDULE = ("training.lr_decay_steps=4", "training.save_interval=1")


@pytest.mark.smoke
@pytest.mark.slow
def test_padding_changes_no_loss_and_is_not_exported(tmp_path):
    model, run = publish(tmp_path / "in", vocab_size=257), tmp_path / "run"
    first, second = start(2, run, tmp_path / "in", *TP, *SCHEDULE, "training.steps=2")
    trained = load(export(checkpoint(run, 1), tmp_path / "out"))
    assert trained.lm_head.weight.shape == model.lm_head.weight.shape
    for (line, *batch), reference in ((first, model), (second, trained)):
        assert line["loss"] == pytest.approx(loss_of(reference, *batch), abs=1e-5)


@pytest.mark.slow
@pytest.mark.smoke
def test_a_run_resumes_with_and_without_padding(tmp_path):
    publish(source := tmp_path / "in", vocab_size=257, tie_word_embeddings=True)
    settings = (*SCHEDULE, *SHARDED)
    unbroken = start(1, tmp_path / "unbroken", source, *settings, "training.steps=4")
    resumed = []
    for ranks, layout, steps in ((2, TP, 1), (1, (), 2), (2, TP, 4)):
        resumed += start(
            ranks, tmp_path / "run", source, *settings, *layout, f"training.steps={steps}"
        )
    assert_same_curve([line for line, *_ in resumed], [line for line, *_ in unbroken])
