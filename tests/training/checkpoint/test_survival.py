"""Whatever ends a run, it resumes from its last whole checkpoint as if nothing had."""

import contextlib
import itertools
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import psutil
import pytest

from tests.support import exhaustive
from tests.support.mishaps import (
    FileSizeLimit,
    FullDisk,
    Kill,
    SignalInStep,
    Terminate,
    ending_here,
    endings,
)
from tests.support.ranks import on_ranks
from tests.support.training import (
    EP,
    ROOT,
    SMALL,
    TINY,
    assert_same_curve,
    checkpoint,
    curve,
    files_in,
    made_once,
    read_metrics,
    saved_names,
    train,
    train_here,
)

RUN = (
    *("model.num_layers=1", "model.hidden_dropout=0.1", "training.micro_batch_size=4"),
    *("training.steps=5", "training.save_interval=2", "training.keep_checkpoints=1"),
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return read_metrics(made_once(tmp_path_factory, RUN, lambda folder: curve(1, folder, *RUN)))


@pytest.fixture(scope="module")
def unbroken_on_two(tmp_path_factory):
    return read_metrics(made_once(tmp_path_factory, (RUN, EP), lambda at: curve(2, at, *RUN, EP)))


@pytest.fixture(scope="module")
def first_two_steps(tmp_path_factory):
    options = (*RUN, "training.steps=2")
    return made_once(tmp_path_factory, options, lambda folder: train(1, folder, *options))


@pytest.fixture
def started(first_two_steps, tmp_path):
    return Path(shutil.copytree(first_two_steps, tmp_path / "run"))


def assert_resumes(folder, wanted, *options, ranks=1):
    assert_same_curve(train(ranks, folder, *RUN, *options), wanted, tolerance=0)
    assert saved_names(folder) == ["5", "iter_0000005"]


@pytest.mark.parametrize(
    ("moment", "left"),
    [
        exhaustive(r"open .*python_docs\.(idx|partial)$", []),
        exhaustive("open .*shuffle_index.npy", []),
        exhaustive("open .*partial_0000002/metadata.json", ["partial_0000002"]),
        ("open .*partial_0000004/__0_0.distcp", ["2", "iter_0000002", "partial_0000004"]),
    ],
)
def test_killed(tmp_path, unbroken, moment, left):
    assert endings(1, tmp_path, *RUN, mishap=Kill(moment)) == [SIGKILL]
    assert saved_names(tmp_path) == left
    assert_resumes(tmp_path, unbroken)


@pytest.mark.exhaustive
def test_killed_at_each_change_to_the_disk_from_a_resume_to_the_pruning(started, unbroken):
    options = (*RUN, "training.steps=3")
    for nth in itertools.count(1):
        shutil.copytree(started, folder := started.with_name(f"copy{nth}"))
        # Not the sample indices. A removal within a folder names only the file.
        kill = Kill(f"{folder}/(config|metrics|tensorboard|checkpoints)|remove metadata.json", nth)
        if (ending := endings(1, folder, *options, mishap=kill)) == [None]:
            break
        assert ending == [SIGKILL]
        assert checkpoint(folder, int(saved_names(folder)[0])).exists()
        assert_resumes(folder, unbroken)
    assert nth > 15


def test_torn_reports_and_a_half_copied_checkpoint_are_passed_over(started, unbroken):
    checkpoint(started, 4).mkdir()
    (checkpoint(started, 4) / "__0_0.distcp").write_bytes(b"half")
    (started / "checkpoints" / "latest_checkpointed_iteration.txt").unlink()
    with (started / "metrics.jsonl").open("ab") as metrics:
        metrics.write(b'{"step": 3, "loss": 1}\n\0\xff\0}\n{"step": 5, "lo')
    assert_resumes(started, unbroken)


def record_disk_order(folder):
    order, fsync = [], os.fsync

    def watched_fsync(descriptor):
        fsync(descriptor)
        order.append(f"sync {os.readlink(f'/proc/self/fd/{descriptor}')}")

    os.fsync = watched_fsync
    sys.addaudithook(lambda event, paths: event == "os.rename" and order.append(f"move {paths[0]}"))
    train_here(folder, *RUN, "training.steps=3")
    return [re.sub(r"\.\w+\.partial/.*", ".partial", e.replace(f"{folder}/", "")) for e in order]


def test_each_thing_is_on_the_disk_before_the_next_relies_on_it(started):
    [order] = on_ranks(1, record_disk_order, started.resolve())
    partial, tracker = "checkpoints/partial_0000003", "latest_checkpointed_iteration.txt.partial"
    named = order.index(f"move {partial}")
    assert order[named - 1 : named + 6] == [
        f"sync {partial}",
        f"move {partial}",
        "sync checkpoints",
        f"sync checkpoints/{tracker}",
        f"move checkpoints/{tracker}",
        "sync checkpoints",
        "move checkpoints/iter_0000002",
    ]
    synced = {entry.removesuffix(".partial") for entry in order[:named]}
    files = {f"sync {partial}/{path.name}" for path in checkpoint(started, 3).iterdir()}
    assert files | {"sync metrics.jsonl"} <= synced


@pytest.mark.parametrize("number", [SIGTERM, exhaustive(SIGINT)])
def test_a_signal_to_one_rank_makes_all_save_that_step(tmp_path, unbroken_on_two, number):
    stop = SignalInStep(number, step=3, rank=1)
    assert endings(2, tmp_path, *RUN, EP, prepare=stop) == [None, None]
    assert saved_names(tmp_path) == ["3", "iter_0000003"]
    assert_resumes(tmp_path, unbroken_on_two, EP, ranks=2)


def forget_the_tests_own_write_queue(_):
    if module := sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async"):
        module._results_queue = None


def test_sigterm_during_a_save_lets_it_finish_and_takes_no_further_step(started):
    mishap, prepare = Terminate("open .*__0_0.distcp"), forget_the_tests_own_write_queue
    assert endings(1, started, *RUN, mishap=mishap, prepare=prepare) == [None]
    assert saved_names(started) == ["4", "iter_0000004"]
    assert len(read_metrics(started)) == 4


@pytest.mark.parametrize(
    "death",
    [
        {"prepare": SignalInStep(SIGKILL, step=4, rank=1)},
        exhaustive({"mishap": Kill("open .*partial_0000004/__1_0.distcp", rank=1)}),
    ],
    ids=["in a step", "in a save"],
)
@pytest.mark.slow
def test_a_dead_rank_ends_the_other(tmp_path, unbroken_on_two, death):
    survivor, victim = endings(2, tmp_path, *RUN, EP, **death)
    assert victim == SIGKILL
    assert survivor.startswith("Another rank has died")
    assert saved_names(tmp_path)[:2] == ["2", "iter_0000002"]
    assert_resumes(tmp_path, unbroken_on_two, EP, ranks=2)


@pytest.mark.parametrize(
    "file",
    [
        "__0_0.distcp",
        pytest.param("tfevents", marks=pytest.mark.slow),
        *map(
            exhaustive, (r"/\.metadata", "metadata.json", "checksums", "latest_", "shuffle_index")
        ),
        *map(exhaustive, ("metrics.jsonl", "config.yaml")),
    ],
)
def test_a_full_disk(started, unbroken, file):
    before = files_in(checkpoint(started, 2))
    full = FullDisk(
        f"open {started}/.*{file}", nth={"metrics.jsonl": 2, "tfevents": 8}.get(file, 1)
    )
    [message] = endings(1, started, *RUN, mishap=full)
    assert message.startswith(f"Cannot write {started}/")
    assert "No space left on device" in message
    assert files_in(checkpoint(started, 2)) == before
    assert not list(started.glob("checkpoints/partial*"))

    for link in filter(Path.is_symlink, list(started.rglob("*"))):
        link.unlink()
    for original in list(started.rglob("*.aside")):
        original.rename(original.with_suffix(""))
    assert_resumes(started, unbroken)


@pytest.mark.slow
def test_a_write_that_stops_part_of_the_way(started, unbroken):
    [message] = endings(1, started, *RUN, mishap=FileSizeLimit("mkdir .*partial_0000004"))
    assert message.startswith(f"Cannot write {started}/checkpoints/partial_0000004: File too large")
    assert saved_names(started) == ["2", "iter_0000002"]
    assert_resumes(started, unbroken)


@pytest.mark.slow
def test_a_full_disk_on_one_rank_ends_both(tmp_path):
    first, second = endings(2, tmp_path, *RUN, EP, mishap=FullDisk("open .*4/__1_0.distcp", rank=1))
    assert "No space left on device" in first + second
    assert all(each.startswith(f"Cannot write {tmp_path}/checkpoints/") for each in (first, second))
    assert saved_names(tmp_path) == ["2", "iter_0000002"]


def poison_step_four(run):
    from torch import distributed

    def poison(_, __, losses):
        return losses * float("nan") if run.progress.step == 3 else losses

    if distributed.get_rank() == 1:
        run.model[0].register_forward_hook(poison)


def test_a_non_finite_loss_on_one_rank_ends_all_and_is_not_saved(tmp_path):
    for message in endings(2, tmp_path, *RUN, prepare=poison_step_four):
        assert message.startswith("Step 4 has loss nan")
    assert saved_names(tmp_path) == ["2", "iter_0000002"]
    assert len(read_metrics(tmp_path)) == 3


@pytest.mark.slow
def test_weights_that_a_finite_step_spoils_are_not_saved(started):
    # With no epsilon, Adam divides 0 by 0 for the tokens that it has never seen.
    [message] = endings(1, started, *RUN, "training.steps=3", "optimizer.adam_eps=0")
    assert message.startswith("Step 3 left weights that are not finite")
    assert saved_names(started) == ["2", "iter_0000002"]


def hold_the_folder(folder, pipe):
    train_here(folder, *RUN, prepare=lambda _: (pipe.send(os.getpid()), pipe.recv()))


@pytest.mark.slow
def test_a_second_job_is_refused_and_disturbs_nothing(started, unbroken):
    ours, theirs = multiprocessing.Pipe()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(on_ranks, 1, hold_the_folder, started, theirs)
        try:
            assert ours.poll(180)
            holder, before = ours.recv(), files_in(started)
            [message] = endings(1, started, *RUN)
            assert files_in(started) == before
        finally:
            ours.send("go on")
        first.result()
    assert f"training.output_dir={started} is in use by process {holder} on " in message
    assert_same_curve(read_metrics(started), unbroken, tolerance=0)


def in_a_folder_of_its_own(root):
    from torch import distributed

    (node := root / str(distributed.get_rank())).mkdir()
    os.chdir(node)
    return ending_here("run", *RUN)


@pytest.mark.slow
def test_a_folder_that_the_nodes_do_not_share_is_refused(tmp_path):
    for message in on_ranks(2, in_a_folder_of_its_own, tmp_path):
        assert message.startswith("training.output_dir=run is not the same folder on every node")


@pytest.fixture
def job(tmp_path):
    """scripts/train.sh, once it has saved a checkpoint, and every process that it has started."""
    options = (*SMALL, *RUN, "training.steps=100000", f"training.output_dir={tmp_path}")
    environment = {"PYTHON": sys.executable, "NPROC_PER_NODE": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["OMP_NUM_THREADS"] = "1"  # as on the test ranks: threads change the order of sums
    launcher = psutil.Popen(
        [ROOT / "scripts" / "train.sh", TINY, *options],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    processes = [launcher]
    try:
        while not (tmp_path / "checkpoints" / "latest_checkpointed_iteration.txt").exists():
            assert launcher.poll() is None
            time.sleep(0.1)
        processes += launcher.children(recursive=True)
        yield processes
    finally:
        send(SIGKILL, processes)
        launcher.communicate()


def send(number, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.slow
def test_sigterm_to_every_process_of_a_job_as_slurm_sends_it(tmp_path, job):
    send(SIGTERM, job)
    printed, _ = job[0].communicate(timeout=180)
    step = len(read_metrics(tmp_path))
    assert job[0].returncode == 0
    assert f"Stopped by a signal at step {step};" in printed
    assert saved_names(tmp_path) == [str(step), checkpoint(tmp_path, step).name]


@pytest.mark.slow
def test_the_ranks_die_with_their_launcher_and_free_the_folder(tmp_path, job):
    job[0].kill()
    job[0].communicate(timeout=60)  # the ranks too hold this pipe open
    steps = f"training.steps={int(saved_names(tmp_path)[0]) + 1}"
    resumed = train(1, tmp_path, *RUN, steps)
    assert_same_curve(resumed, train(1, tmp_path / "unbroken", *RUN, steps), tolerance=0)
