"""The FP8 weight cache under Megatron's schedules, optimizer and gathers."""

import pytest

from tests.support import exhaustive
from tests.support.quantisations import quantisations
from tests.support.ranks import on_ranks
from tests.support.training import DELAY, EP, PP, SHARDED, read_metrics, train_here

OFF = "model.disable_parameter_transpose_cache=true"
FULL = ("recompute_granularity=full", "recompute_method=uniform", "recompute_num_layers=1")
INTERLEAVED = (PP, "model.num_layers=4", "model.virtual_pipeline_model_parallel_size=2")


def train_and_resume(folder, *overrides):
    common = ("experts.fp8=blockwise", "model.bf16=true", "model.num_moe_experts=2", *overrides)
    with quantisations() as count:
        for steps in (2, 3):
            train_here(folder, *common, f"training.steps={steps}")
    return count()


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("layout", "uncached"),
    [
        ((*SHARDED, DELAY, *(f"model.{each}" for each in FULL)), 2 * 6),
        exhaustive((*SHARDED, *INTERLEAVED), 4 * 4),
        exhaustive((EP, "model.overlap_moe_expert_parallel_comm=true"), 2 * 4),
    ],
)
@pytest.mark.slow
def test_the_trainer_quantises_once_a_step_and_changes_no_bit(tmp_path, layout, uncached):
    curves = []
    for name, switch, each_step in (("on", (), 4), ("off", (OFF,), uncached)):
        counts = on_ranks(2, train_and_resume, tmp_path / name, *layout, *switch)
        assert counts == [3 * 2 * each_step] * 2  # steps, and layers on a rank
        curves.append([(line["loss"], line["grad_norm"]) for line in read_metrics(tmp_path / name)])
    assert curves[0] == curves[1]
