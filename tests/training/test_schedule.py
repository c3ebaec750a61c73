"""A longer run, or another layout, leaves the schedule of a saved run as it was."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from moe_plugin.errors import SettingError
from moe_plugin.training.checkpoint import Header, Progress
from moe_plugin.training.config import load_config
from moe_plugin.training.config.sections import TrainingSection
from moe_plugin.training.schedule import Schedule, keep_batch_size, keep_decay
from tests.support.ranks import on_ranks
from tests.support.training import checkpoint, read_metrics, train_here

FINETUNE = TrainingSection(1000, "run", lr_warmup_steps=50)
RATES = SimpleNamespace(lr=2e-5, min_lr=2e-6)
WSD = {"lr_decay_style": "WSD", "lr_wsd_decay_steps": 100}


@pytest.fixture(params=["with the schedule", "with only its last rate"])
def saved_at(request):
    def header(step, training=FINETUNE, rates=RATES):
        schedule = Schedule.of(training, rates)
        group = {"lr": schedule.rate(step), "max_lr": rates.lr, "min_lr": rates.min_lr}
        settings = {"written": {f"training.{key}": value for key, value in vars(training).items()}}
        del settings["written"]["training.steps"]
        if request.param == "with the schedule":
            settings["schedule"] = vars(schedule)
        return Header(Path("saved"), Progress(step), "Adam", [], group, settings)

    return header


def end_of_decay(header, training, rates=RATES):
    return keep_decay(training, Schedule.of(training, rates), header).decay_steps


@pytest.mark.parametrize(
    ("step", "before", "changes", "wanted"),
    [
        (1000, {}, {"steps": 4000}, 1000),
        (51, {}, {"steps": 4000}, 1000),
        (500, {}, {"steps": 600}, 1000),
        (500, {"lr_decay_steps": 700}, {"lr_decay_steps": None}, 700),
        (500, {"lr_decay_style": "linear"}, {"steps": 4000}, 1000),
        (950, WSD, {"steps": 4000}, 1000),
        # Here the rate does not jump, or the user has asked for it.
        (50, {}, {"steps": 4000}, 4000),
        (900, WSD, {"steps": 4000}, 4000),
        (1000, {"lr_decay_style": "inverse-square-root"}, {"steps": 4000}, 4000),
        (500, {"lr_decay_style": "constant"}, {"steps": 600} | WSD, 600),
        (1000, {}, {"steps": 4000, "lr_decay_steps": 4000}, 4000),
        (500, {}, {"lr_warmup_steps": 100}, 1000),
    ],
    ids=str,
)
def test_where_the_decay_ends(saved_at, step, before, changes, wanted):
    first = replace(FINETUNE, **before)
    assert end_of_decay(saved_at(step, first), replace(first, **changes)) == wanted


def test_a_longer_run_with_another_schedule_must_say_where_it_ends(saved_at):
    lower = SimpleNamespace(lr=1e-5, min_lr=2e-6)
    assert end_of_decay(saved_at(500), FINETUNE, lower) == 1000
    with pytest.raises(SettingError, match=r"lr_decay_steps=4000 to accept that, or to 1000"):
        end_of_decay(saved_at(1000), replace(FINETUNE, steps=4000), lower)


def test_a_longer_run_is_not_left_to_train_at_a_rate_of_zero(saved_at):
    rates = SimpleNamespace(lr=2e-5, min_lr=0.0)
    with pytest.raises(SettingError, match="the old decay would leave it at 0"):
        end_of_decay(saved_at(500, rates=rates), replace(FINETUNE, steps=4000), rates)
    one_step = TrainingSection(1, "run")
    assert end_of_decay(saved_at(1, one_step, rates), replace(one_step, steps=9), rates) == 9


def test_a_batch_that_the_layout_cannot_make_is_refused():
    settings = {"written": {"training.global_batch_size": 8}}
    header = Header(Path("saved"), Progress(5), "Adam", [], {}, settings)
    with pytest.raises(SettingError, match=r"batches of 8, .* a multiple of 16"):
        keep_batch_size(FINETUNE, 16, header)
    stated = replace(FINETUNE, global_batch_size=16)
    assert keep_batch_size(stated, 16, header) == stated


def lengthen(folder):
    unset = "model.num_layers=1", "training.lr_warmup_steps=0", "training.lr_decay_steps=null"
    unset += ("training.global_batch_size=null",)
    train_here(folder / "run", *unset, "training.steps=2", "training.micro_batch_size=4")
    train_here(folder / "run", *unset, "training.steps=3")
    load = f"training.load={checkpoint(folder / 'run', 3)}"
    train_here(folder / "next", *unset, "training.steps=5", load, save=False)


def test_a_finished_run_goes_on_at_its_last_rate_and_batch_size(tmp_path):
    on_ranks(1, lengthen, tmp_path)
    lines = [*read_metrics(tmp_path / "run"), *read_metrics(tmp_path / "next")]
    assert [line["lr"] for line in lines] == pytest.approx([2.75e-3, *[5e-4] * 4])
    training = load_config(tmp_path / "next/config.yaml").training
    assert (training.lr_decay_steps, training.global_batch_size) == (2, 4)
