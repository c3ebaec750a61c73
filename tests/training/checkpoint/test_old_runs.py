"""Run folders that earlier code wrote must resume. Add to `old_runs`, and never remake one.

Each archive holds a run at step 2, its data, and the metrics of the same run taken on to step 4.
"""

import os
import tarfile
from pathlib import Path

import pytest

from moe_plugin.megatron.versions import megatron_at_least
from tests.support.mishaps import ending_here
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve, checkpoint, read_metrics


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
