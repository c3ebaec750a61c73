"""`moe-plugin launch`, through its scripts. Nodes are launchers that meet on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

from moe_plugin.cli import main, torchrun
from moe_plugin.cli.exits import say_error
from moe_plugin.errors import SettingError
from tests.support.programs import executable
from tests.support.training import (
    EP,
    ROOT,
    SMALL,
    TINY,
    assert_same_curve,
    checkpoint,
    read_metrics,
    train,
)

PATIENCE = 300
VARIABLES = ("NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in (*VARIABLES, "MOE_PLUGIN_IMAGE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def start(tmp_path):
    """Starts a script, and leaves none of its processes behind."""
    started = []

    def run(*arguments, script="train.sh", cwd=tmp_path, **variables):
        command = [ROOT / "scripts" / script, *arguments]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(psutil.Popen(command, cwd=cwd, env=environment, **pipes))
        return started[-1]

    yield run
    for launcher in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*launcher.children(recursive=True), launcher):
                process.kill()


def finish(launcher):
    output, _ = launcher.communicate(timeout=PATIENCE)
    return launcher.returncode, output


def wait_until(condition, *launchers):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        for launcher in launchers:
            assert launcher.poll() is None, finish(launcher)
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def two_nodes(start, *arguments):
    job = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [start(*arguments, NODE_RANK=node, **job) for node in (0, 1)]


@pytest.mark.slow
def test_two_nodes_train_as_one_node_does_and_save_on_sigterm(start, tmp_path):
    run, settings = tmp_path / "run", (EP, "training.lr_decay_steps=300")
    nodes = two_nodes(
        start, TINY, *SMALL, *settings, "training.steps=100000", f"training.output_dir={run}"
    )
    metrics = run / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 3, *nodes)
    for node in nodes:
        node.terminate()
    for status, output in map(finish, nodes):
        assert status == 0, output
        assert "Traceback" not in output

    curve = read_metrics(run)
    assert (checkpoint(run, curve[-1]["step"]) / "metadata.json").exists()
    assert_same_curve(curve[:3], train(2, tmp_path / "one", *settings, "training.steps=3"))


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        pytest.param("SIGINT", 1, marks=pytest.mark.slow),
        ("SIGTERM", 1),
        pytest.param("SIGTERM", 33, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_signal_waits_for_the_ranks_and_spares_their_helpers(start, tmp_path, name, seconds):
    rank = f"""
        trap 'sleep {seconds}; kill $helper && touch saved-$RANK; exit 0' {name}
        sleep {PATIENCE} & helper=$!
        touch ready-$RANK; wait"""
    launcher = start(TINY, NPROC_PER_NODE=2, PYTHON_EXEC=executable(tmp_path / "rank", rank))
    wait_until(lambda: len([*tmp_path.glob("ready-*")]) == 2, launcher)
    launcher.send_signal(signal.Signals[name])
    assert finish(launcher) == (0, "")
    assert len([*tmp_path.glob("saved-*")]) == 2


@pytest.mark.slow
def test_a_killed_rank_is_named_and_ends_the_others(start, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    rank = executable(tmp_path / "rank", "[[ $RANK == 1 ]] && kill -KILL $$; exec sleep 1000")
    launcher = start(TINY, NPROC_PER_NODE=2, PYTHON_EXEC=rank)
    assert finish(launcher) == (137, "error: Rank 1 was killed by SIGKILL.\n")


@pytest.mark.slow
def test_a_rank_that_waits_for_a_failed_one_is_not_blamed(start, tmp_path):
    rank = """
        [[ $RANK == 0 ]] && trap '' TERM && touch stuck && exec sleep 1000
        until [[ -e stuck ]]; do sleep 0.1; done; echo 'error: No room.'; exit 3"""
    launcher = start(TINY, NPROC_PER_NODE=2, PYTHON_EXEC=executable(tmp_path / "rank", rank))
    assert finish(launcher) == (3, "error: No room.\n")


@pytest.mark.slow
def test_a_second_interrupt_ends_the_ranks_quietly(start, tmp_path):
    rank = """
        trap 'trap - INT; touch saving' INT
        echo $$ >pid; touch ready; while true; do sleep 0.1; done"""
    launcher = start(TINY, PYTHON_EXEC=executable(tmp_path / "rank", rank))
    for stage in ("ready", "saving"):
        wait_until((tmp_path / stage).exists, launcher)
        launcher.send_signal(signal.SIGINT)
    status, output = finish(launcher)
    assert (status, "Traceback" in output, "error:" in output) == (130, False, False)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_a_bad_config_is_one_message_from_all_ranks(start):
    status, output = finish(start(TINY, "training.stepz=2", NPROC_PER_NODE=2))
    assert status == 2
    assert output.startswith("error: ")
    assert output.count("error: ") == output.count("\n") == 1


def test_ranks_repeat_no_message_and_hide_none(tmp_path, monkeypatch, capsys):
    for rank, message in enumerate(["No room.", "No room.", "No file."]):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"{tmp_path}/{rank}/error.json")
        say_error(message)
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"{tmp_path}/gone/3/error.json")
    say_error("No folder.")
    assert capsys.readouterr().err == "error: No room.\nerror: No file.\nerror: No folder.\n"


@pytest.mark.slow
def test_a_port_that_is_taken(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": taken.getsockname()[1]}
        status, output = finish(start(TINY, NODE_RANK=0, **job))
    assert (status, "Traceback" in output) == (1, False)
    assert "MASTER_PORT" in output
    assert "address already in use" in output.lower()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("NNODES=two", "NNODES=two is not valid"),
        ("NNODES=2 MASTER_ADDR=127.0.0.1", "needs NODE_RANK"),
        ("PET_NNODES=2 PET_NODE_RANK=0", "needs MASTER_ADDR"),
        ("NODE_RANK=1 MASTER_ADDR=127.0.0.1", "NODE_RANK=1 must be less than NNODES=1"),
        ("NNODES=2 NODE_RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "from 1 to 65535"),
        ("NPROC_PER_NODE=0", "NPROC_PER_NODE=0 is not valid"),
        ("NPROC_PER_NODE=8", "exceeds this node's 4 GPUs"),
    ],
)
def test_a_wrong_variable(monkeypatch, variables, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    with pytest.raises(SettingError, match=message):
        torchrun.launch([])


@pytest.mark.parametrize(
    ("given", "passed_on"),
    [
        ("--dry-run --ranks 8 tiny a=1 b=2", "tiny a=1 b=2 --ranks=8 --dry-run"),
        ("tiny --validate run a=1", "tiny a=1 --validate=run"),
    ],
)
def test_the_ranks_get_every_argument(monkeypatch, given, passed_on):
    monkeypatch.setattr(torchrun, "launch", " ".join)
    assert main(["launch", *given.split()]) == passed_on


@pytest.fixture
def slurm(tmp_path):
    """What a job of two nodes sees. Its srun starts both tasks on this machine."""
    executable(tmp_path / "scontrol", "printf '127.0.0.1\\n127.0.0.2\\n'")
    srun = f"""
        while [[ $1 == --* ]]; do echo "$1" >>{tmp_path}/flags; shift; done
        SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!"""
    executable(tmp_path / "srun", srun)
    job = {"SLURM_JOB_NODELIST": "n[0-1]", "SLURM_JOB_NUM_NODES": 2, "SLURM_CPUS_ON_NODE": 2}
    return {"script": "train.sbatch", "PATH": f"{tmp_path}:{os.environ['PATH']}", **job}


@pytest.mark.slow
def test_the_nodes_of_a_slurm_job_meet(start, slurm, tmp_path):
    rank = executable(tmp_path / "rank", 'echo "$RANK/$WORLD_SIZE on $GROUP_RANK: ${*:3:3}|$6"')
    job = {"NPROC_PER_NODE": 2, "MASTER_PORT": free_port(), "PYTHON_EXEC": rank}
    status, output = finish(start("a.yaml", "data.blend=[a, b]", cwd=ROOT, **slurm, **job))
    assert status == 0, output
    assert sorted(line for line in output.splitlines() if "/4 on" in line) == [
        f"{rank}/4 on {rank // 2}: moe_plugin train a.yaml|data.blend=[a, b]" for rank in range(4)
    ]


def test_a_slurm_job_in_a_container(start, slurm, tmp_path):
    image = {"MOE_PLUGIN_IMAGE": "moe.sqsh", "MOE_PLUGIN_MOUNTS": "/data:/data", "PYTHON": "true"}
    assert finish(start("a.yaml", cwd=ROOT, **slurm, **image)) == (0, "")
    assert set((tmp_path / "flags").read_text().splitlines()) >= {
        "--container-image=moe.sqsh",
        f"--container-mounts={ROOT}:{ROOT},/data:/data",
        f"--container-workdir={ROOT}",
    }


def test_a_slurm_job_submitted_from_elsewhere(start, slurm):
    status, output = finish(start("a.yaml", **slurm))
    assert status == 2
    assert "from the root of the checkout" in output
