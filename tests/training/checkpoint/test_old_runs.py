"""Run folders that earlier code wrote must resume. Add to `old_runs`, and never remake one.

Each archive holds a run at step 2, its data, and the metrics of the same run taken on to step 4.
"""

import json
import os
import tarfile
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.training.checkpoint import folders
from tests.support.mishaps import ending_here
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve, checkpoint, read_metrics
from tests.training.weights.support import assert_same_bits, command, export, tensors_in


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name("old_runs") / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def resume_in(folder, *overrides):
    os.chdir(folder)
    return ending_here("run", "training.steps=4", *overrides, config=Path("run/config.yaml"))


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("format1-megatron0.16", 1),
        pytest.param("format1-megatron0.16-without-sums", 1, marks=pytest.mark.slow),
        pytest.param("format1-megatron0.16-sharded", 2, marks=pytest.mark.slow),
        ("format1-megatron0.21-sharded", 2),
    ],
)
def test_an_old_run_goes_on_as_it_did_then(tmp_path, name, ranks):
    if "0.21" in name and not megatron_at_least("0.21"):
        pytest.skip("a megatron-core before 0.21 may not read what 0.21 writes")
    unpack(name, tmp_path)
    assert on_ranks(ranks, resume_in, tmp_path) == [None] * ranks
    assert_same_curve(read_metrics(tmp_path / "run"), read_metrics(tmp_path / "unbroken"))


@pytest.mark.slow
def test_another_model_is_refused_though_the_checkpoint_has_no_settings(tmp_path):
    unpack("format1-megatron0.16-without-sums", tmp_path)
    [message] = on_ranks(1, resume_in, tmp_path, "model.hidden_size=32")
    assert message.startswith(f"Megatron cannot load {checkpoint('run', 2)} (")


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """What a release made of `COMMANDS`, and its export of the fine-tune at step 2.

    Random tokens stand in for the demo's sample text, which a run keeps in its folder.
    """
    unpack("format1-megatron0.16-recipes", tmp_path)
    monkeypatch.chdir(tmp_path)


COMMANDS = {
    "tiny": """model.vocab_size=16 model.num_layers=1 model.hidden_size=8 model.num_moe_experts=4
        model.moe_ffn_hidden_size=8""",
    "finetune": """training.init_from=model data.blend=data/corpus training.global_batch_size=2
        training.lr_warmup_steps=1 optimizer.lr=1e-2""",
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", COMMANDS)
def test_the_command_that_started_a_released_run_resumes_it_with_todays_recipe(recipes, recipe):
    settings = "training.steps=4", "training.save_interval=2", "data.sequence_length=16"
    status, said = command("train", recipe, *settings, *COMMANDS[recipe].split())
    assert status == 0, said
    run = Path("runs", recipe)
    assert folders.history(checkpoint(run, 4)) == [checkpoint(run, 2)]
    assert_same_curve(read_metrics(run), read_metrics(f"unbroken/{recipe}"))
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_released_fine_tune_is_exported_whole_through_a_link(recipes):
    Path("best").symlink_to(checkpoint("runs/finetune", 2))
    out = export("best", Path("out"))
    assert_same_bits(tensors_in(out), tensors_in("exported"))
    ours, source = (json.loads(Path(at, "config.json").read_text()) for at in (out, "model"))
    assert ours.items() >= source.items()
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == Path("model", name).read_bytes()
