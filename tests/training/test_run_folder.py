"""A start harms nothing that is in the run folder, and says when it has nothing to do."""

import contextlib
import errno
import fcntl
import io
import os
import shutil
from pathlib import Path

import pytest

from moe_plugin.errors import RunError, SettingError
from moe_plugin.training.checkpoint import folders, kept
from moe_plugin.training.config import load_config
from moe_plugin.training.run_folder import claimed, write_config
from tests.support.ranks import on_ranks
from tests.support.training import (
    TINY,
    checkpoint,
    files_in,
    made_once,
    read_metrics,
    refusal_here,
    saved_names,
    train,
    train_here,
)

RUN = ("model.num_layers=1", "training.micro_batch_size=8", "training.save_interval=1")


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    made = made_once(tmp_path_factory, RUN, lambda at: train(1, at, *RUN, "training.steps=3"))
    return shutil.copytree(made, tmp_path / "run")


def printed_by(folder, *overrides):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train_here(folder, *RUN, *overrides)
    return printed.getvalue()


def test_a_start_that_would_train_nothing_says_so(run, tmp_path):
    [printed] = on_ranks(1, printed_by, run, "training.steps=2")
    assert printed.startswith("Trained nothing: the checkpoint is at step 3, and training.steps=2")
    load = (f"training.load={checkpoint(run, 3)}", "training.load_optimizer=false")
    [message] = on_ranks(1, refusal_here, tmp_path / "new", *RUN, *load, "training.steps=2")
    assert "would train nothing: it goes on from step 3" in message
    assert message.endswith("For 2 more, use 5.")
    assert saved_names(tmp_path / "new") == []


@pytest.mark.parametrize(
    "own", ["base: tiny  # mine\n", TINY.read_text(), f"# Mine\n{load_config(TINY).to_yaml()}"]
)
def test_a_config_yaml_of_the_users_own_is_never_replaced(tmp_path, own):
    (tmp_path / "config.yaml").write_text(own)
    config = load_config(tmp_path / "config.yaml", ["training.steps=7"])
    assert load_config(write_config(tmp_path, config)) == config
    assert (tmp_path / "config.yaml").read_text() == own


def test_the_config_that_a_start_wrote_is_replaced_by_the_next(tmp_path):
    for steps in (1, 2):
        config = load_config(TINY, [f"training.steps={steps}", "data.blend=[1e-3, é, 2, 1.10]"])
        assert write_config(tmp_path, config) == tmp_path / "config.yaml"
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("mount_point_is_there", [False, True])
def test_checkpoints_on_a_disk_that_is_not_mounted(run, tmp_path, mount_point_is_there):
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").symlink_to(tmp_path / "disk")
    if mount_point_is_there:
        (tmp_path / "disk").mkdir()
    before = read_metrics(run), (run / "config.yaml").read_text()
    [message] = on_ranks(1, refusal_here, run, *RUN, "training.steps=9")
    assert f"{tmp_path / 'disk'}, which" in message
    assert "mount its disk" in message
    assert (read_metrics(run), (run / "config.yaml").read_text()) == before


def refusals_without_a_tracker(run):
    (run / "checkpoints" / folders.TRACKER).unlink()
    inside = refusal_here(run / "checkpoints", *RUN)
    for path in run.glob("checkpoints/*/metadata.json"):
        path.unlink()
    return inside, refusal_here(run, *RUN)


def test_checkpoints_with_no_tracker_never_lead_to_a_start_from_step_0(run):
    before = read_metrics(run)
    [(inside, incomplete)] = on_ranks(1, refusals_without_a_tracker, run)
    assert "name the run's own folder to resume it" in inside
    assert "is not a whole checkpoint, and" in incomplete
    assert (read_metrics(run), len([*run.glob("checkpoints/iter_*")])) == (before, 3)


def refusals_without_locks(run):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    fcntl.flock = fcntl.lockf = fail
    messages = {}
    for number in (errno.ENOLCK, errno.ENOSYS):  # NFS with no lock daemon; Lustre without `flock`
        messages[number] = refusal_here(run, *RUN, "training.steps=4")
    return messages


def test_a_folder_that_cannot_be_locked_is_refused_and_a_save_under_way_is_left_alone(run):
    (partial := run / "checkpoints/partial_0000004").mkdir()
    (partial / "__0_0.distcp").write_text("another job's")
    before = files_in(run)
    for number, message in on_ranks(1, refusals_without_locks, run)[0].items():
        assert f"is unusable ({os.strerror(number)})" in message
        assert "a file system with locks" in message
    assert files_in(run) == before


def descriptors_of_the_lock(folder):
    return [path for path in Path("/proc/self/fd").iterdir() if path.resolve() == folder / "lock"]


def hold_the_lock_and_fork(folder):
    with claimed(folder):
        if not (child := os.fork()):
            os._exit(len(descriptors_of_the_lock(folder)))
        in_child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with pytest.raises(SettingError, match="in use by"), claimed(folder):
            pass
        return len(descriptors_of_the_lock(folder)), in_child


def test_a_forked_checkpoint_writer_neither_inherits_the_lock_nor_releases_it(tmp_path):
    assert on_ranks(1, hold_the_lock_and_fork, tmp_path.resolve()) == [(1, 0)]


def test_a_rollback_keeps_its_own_history_and_the_metrics_that_it_drops(run):
    abandoned = (run / "metrics.jsonl").read_text().splitlines()[1:]
    (run / "checkpoints" / folders.TRACKER).write_text("1")
    options = ("training.steps=4", "training.save_interval=4", "training.keep_checkpoints=2")
    train(1, run, *RUN, *options)
    assert checkpoint(run, 1).exists()
    assert folders.history(checkpoint(run, 4)) == [checkpoint(run, 1)]
    assert "go back to step 1:" in folders.way_back(checkpoint(run, 4))
    assert (run / "dropped_metrics.log").read_text().splitlines() == abandoned


def save(root, step, previous, keep=None):
    folders.note_lineage(
        partial := folders.begin(root, step), previous and folders.step_folder(root, previous)
    )
    (partial / "metadata.json").touch()
    folders.commit(partial, step, keep)
    return folders.whole_steps(root)


@pytest.mark.parametrize("from_an_earlier_release", [False, True])
def test_pruning_counts_only_the_history_that_the_run_follows(tmp_path, from_an_earlier_release):
    for step in range(1, 7):
        save(tmp_path, step, step - 1)
    for path in tmp_path.glob("*/lineage.txt") if from_an_earlier_release else ():
        path.unlink()
    assert save(tmp_path, 4, previous=2, keep=3) == [1, 2, 3, 4, 5, 6]
    assert save(tmp_path, 8, previous=4, keep=3) == [2, 3, 4, 5, 6, 8]
    assert save(tmp_path, 12, previous=8, keep=2) == [8, 12]


def test_a_checkpoint_that_is_being_read_is_pruned_only_at_a_later_save(tmp_path):
    save(tmp_path, 1, previous=None)
    (tmp_path / "best").symlink_to(first := folders.step_folder(tmp_path, 1))
    with folders.held(tmp_path / "best"), folders.held(first):
        assert save(tmp_path, 2, previous=1, keep=1) == [1, 2]
        assert save(tmp_path, 3, previous=2, keep=1) == [1, 3]
    assert save(tmp_path, 4, previous=3, keep=1) == [4]
    with pytest.raises(RunError, match="was pruned or overwritten"), folders.held(first):
        pytest.fail("there is nothing to read")


def test_a_reader_is_told_if_a_run_that_was_rolled_back_overwrites_its_checkpoint(tmp_path):
    save(tmp_path, 1, previous=None)
    holding = folders.held(folders.step_folder(tmp_path, 1))
    with pytest.raises(RunError, match="was pruned or overwritten"), holding:
        save(tmp_path, 1, previous=None)


@pytest.mark.parametrize("on_another_disk", [False, True])
def test_a_link_to_a_checkpoint_with_no_copy_finds_what_its_run_kept(tmp_path, on_another_disk):
    for name in ("run", "other"):
        (tmp_path / name).mkdir()
        kept.update(tmp_path / name, {kept.DEFAULTS: name.encode()})
    if on_another_disk:
        (tmp_path / "disk").mkdir()
        (tmp_path / "run/checkpoints").symlink_to(tmp_path / "disk")
    checkpoint(tmp_path / "run", 1).mkdir(parents=True)
    (link := tmp_path / "other/checkpoints/best").parent.mkdir()
    link.symlink_to("../../run/checkpoints/iter_0000001")
    assert (kept.find(link) / kept.DEFAULTS).read_text() == "run"
