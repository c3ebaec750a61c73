"""A new run needs data and may have no idle numerics setting. A saved run resumes either way."""

import shutil

import pytest

from moe_plugin.training.config import load_config
from moe_plugin.training.config.recipes import recipes
from moe_plugin.training.config.sections import SAMPLE_TEXT
from tests.support.ranks import on_ranks
from tests.support.training import SMALL, TINY, read_metrics, refusal_here, train_here
from tests.training.weights.support import command_here

FP8 = ("model.bf16=true", "model.fp8=e4m3", "model.fp8_recipe=blockwise")
YARN = "model.yarn_rotary_scaling_factor=4"


def test_only_the_demo_trains_on_the_sample_text(tmp_path):
    assert [name for name, path in recipes().items() if SAMPLE_TEXT in path.read_text()] == ["tiny"]
    train = ("train", "finetune", f"training.output_dir={tmp_path}")
    [(status, said)] = on_ranks(1, command_here, *train)
    assert status == 2
    assert "data.blend is missing; name the files" in said
    assert not any(tmp_path.iterdir())
    # Validation on files of its own needs no blend, and so gets as far as the weights.
    [(_, said)] = on_ranks(1, command_here, *train, "data.validation=a", "--validate", "nowhere")
    assert "nowhere is not a folder" in said


def start_as_a_release_did(folder, *overrides):
    """Releases took a missing blend and idle settings, and kept no list of the latter."""
    from moe_plugin.training import ranks
    from moe_plugin.training.config.megatron_config import build_megatron_config
    from moe_plugin.training.loop import Run

    config = load_config(TINY, [f"training.output_dir={folder}", *SMALL, *overrides])
    megatron = build_megatron_config(config, is_excused=lambda key: True)
    with ranks.model_parallel(megatron.transformer):
        run = Run(config, megatron)
        del run.settings["ignored"]
        run.finish()


@pytest.mark.slow
def test_a_run_of_a_release_resumes_with_what_a_new_one_is_refused(tmp_path):
    run, settings = tmp_path / "run", ("data.blend=null", *FP8, YARN)
    on_ranks(1, start_as_a_release_did, run, *settings, "training.steps=1")
    for steps in (2, 3):  # from the release's checkpoint, and then from a new one
        resume = ("train", run / "config.yaml", f"training.steps={steps}")
        [(status, said)] = on_ranks(1, command_here, *resume)
        assert status == 0, said
    same = ("model.bf16=true", "experts.fp8=blockwise", "training.steps=3")
    on_ranks(1, train_here, tmp_path / "unbroken", *same, save=False)
    resumed, unbroken = (read_metrics(folder) for folder in (run, tmp_path / "unbroken"))
    assert [line["loss"] for line in resumed] == [line["loss"] for line in unbroken]

    [message] = on_ranks(1, refusal_here, run, *settings, "model.yarn_mscale=2")
    assert message.startswith("model.yarn_mscale has no effect")
    shutil.rmtree(run / "checkpoints")  # The sample text is still there, but it would be a new run.
    [(status, said)] = on_ranks(1, command_here, *resume)
    assert "data.blend is missing" in said
