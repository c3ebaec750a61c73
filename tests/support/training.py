"""Training runs on the tiny config."""

import fcntl
import json
import os
import shutil
import zlib
from pathlib import Path

import pytest

from tests.support.ranks import on_ranks

ROOT = Path(__file__).parents[2]
TINY = ROOT / "configs" / "tiny.yaml"
# Fewer tokens, for tests that compare runs and need not learn.
SMALL = ("data.sequence_length=16", "training.micro_batch_size=2", "training.global_batch_size=8")
EP = "model.expert_model_parallel_size=2"
PP = "model.pipeline_model_parallel_size=2"
TP = ("model.tensor_model_parallel_size=2", "model.sequence_parallel=true")
DELAY = "experts.delay_wgrad=true"
PER_EXPERT = "experts.layout=per_expert"
OVERLAP = ("ddp.overlap_grad_reduce=true", "ddp.bucket_size=5000")
LATENT = ("model.multi_latent_attention=true", "model.q_lora_rank=24", "model.kv_lora_rank=32")
LATENT += ("model.qk_head_dim=12", "model.qk_pos_emb_head_dim=8", "model.v_head_dim=12")
SHARDED = (*OVERLAP, "ddp.use_distributed_optimizer=true", "ddp.overlap_param_gather=true")


def read_metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def checkpoint(folder, step):
    return Path(folder) / "checkpoints" / f"iter_{step:07d}"


def train_here(folder, *overrides, prepare=None, config=TINY, save=True, **environment):
    """Train in this process, and return the kinds of expert that ran."""
    from moe_plugin.training import ranks
    from moe_plugin.training.config import load_config
    from moe_plugin.training.config.saved_runs import megatron_config_of_run
    from moe_plugin.training.loop import Run
    from moe_plugin.training.weights.origin import completed

    os.environ.update(environment)
    settings = load_config(config, [f"training.output_dir={folder}", *SMALL, *overrides])
    settings, origin = completed(settings)
    megatron = megatron_config_of_run(settings, origin and origin.checkpoint)
    with ranks.model_parallel(megatron.transformer):
        run = Run(settings, megatron, origin)
        if not save:
            run._save = lambda: None
        if prepare:
            prepare(run)
        run.finish()
    experts = [m for c in run.model for name, m in c.named_modules() if name.endswith(".experts")]
    return {getattr(module, "backend_name", type(module).__name__) for module in experts}


def train(ranks, folder, *overrides, on="torch", **options):
    """Train on real ranks, check which experts ran, and return the metrics."""
    assert on_ranks(ranks, train_here, folder, *overrides, **options) == [{on}] * ranks
    return read_metrics(folder)


def curve(ranks, folder, *overrides, **options):
    """The same with no checkpoint, which takes as long as a few steps."""
    return train(ranks, folder, *overrides, save=False, **options)


def made_once(tmp_path_factory, key, make):
    """A folder that `make` has filled, in whichever of pytest's workers first asked for it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    folder = root / f"once-{zlib.crc32(repr(key).encode()):08x}"
    with folder.with_suffix(".lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.getsize(lock.name):
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            lock.write("made")
    return folder


def refusal_here(folder, *overrides, **options):
    from moe_plugin.errors import SettingError

    with pytest.raises(SettingError) as caught:
        train_here(folder, *overrides, **options)
    return str(caught.value)


def assert_same_curve(actual, wanted, tolerance=1e-4):
    assert [line["step"] for line in actual] == [line["step"] for line in wanted] != []
    for name in ("loss", "grad_norm"):
        # A step that fp16 skips has no gradient norm.
        values = [line[name] and pytest.approx(line[name], abs=tolerance, rel=0) for line in wanted]
        assert [line[name] for line in actual] == values, (name, actual, wanted)


def saved_names(folder):
    """What the run's `checkpoints` folder holds, with the tracker as its text."""
    paths = (Path(folder) / "checkpoints").glob("*")
    return sorted(path.read_text() if path.suffix == ".txt" else path.name for path in paths)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
