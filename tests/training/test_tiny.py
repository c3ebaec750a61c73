"""The README's first command."""

import os
import re
import subprocess
import sys

import pytest

from moe_plugin.training.config import load_config
from tests.support import exhaustive
from tests.support.training import ROOT, TINY, checkpoint, read_metrics


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [exhaustive(1), 2])
def test_the_tiny_run_learns(tmp_path, ranks):
    overrides = ["training.steps=80", f"model.expert_model_parallel_size={ranks}"]
    overrides += [f"training.micro_batch_size={32 // ranks}"]  # the same batches, in less time
    environment = os.environ | {
        "PYTHON": sys.executable,
        "NPROC_PER_NODE": str(ranks),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_DISPLAY_ENV": "verbose",
    }
    environment.pop("OMP_WAIT_POLICY", None)
    command = [ROOT / "scripts" / "train.sh", TINY, *overrides]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    run = tmp_path / "runs" / "tiny"
    metrics = read_metrics(run)
    assert [line["step"] for line in metrics] == list(range(1, 81))
    # English has over a nat a byte at this size: less would mean that attention sees ahead.
    assert 1.5 < metrics[-1]["loss"] < metrics[0]["loss"] / 2
    assert (checkpoint(run, 80) / "metadata.json").exists()
    assert (run / "checkpoints" / "latest_checkpointed_iteration.txt").read_text() == "80"
    assert load_config(run / "config.yaml") == load_config(TINY, overrides)

    # The launcher's threads, which do no work, and then the ranks', which must soon sleep.
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)[-ranks:] == ["1000"] * ranks
    assert done.stderr.count("experts run on the torch backend") == 1
    assert re.search(r"80/80 .*loss \d\.\d+, [\d,]+ tokens/s", done.stderr)
    assert "corrupt" not in done.stderr
    assert "%|" not in done.stderr  # no progress bar in a log
    assert done.stdout.count("Outputs are in runs/tiny") == 1
