"""What scripts/docker.sh asks of Docker. .ci/image.sh builds and runs the image."""

import os
import subprocess

import pytest

from tests.support.programs import executable
from tests.support.training import ROOT


@pytest.fixture
def docker_sh(tmp_path):
    """Each argument of `docker run` comes back with a bar after it."""
    executable(tmp_path / "docker", '[[ $1 == run ]] && printf "%s|" "$@" || [[ $BUILT ]]')
    executable(tmp_path / "nvidia-smi", "[[ $GPU == nvidia ]]")
    executable(tmp_path / "stat", "[[ $GPU ]] && echo 110")  # an AMD processor has /dev/kfd too
    (folder := tmp_path / "my runs").mkdir()

    def run(*arguments, **variables):
        machine = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "BUILT": "1"}
        command = [ROOT / "scripts" / "docker.sh", *arguments]
        environment = machine | variables
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("gpu", ["nvidia", "amd", ""])
def test_the_gpu_flags(docker_sh, gpu):
    done = docker_sh(GPU=gpu)
    assert ("|--gpus|all|" in done.stdout) == (gpu == "nvidia")
    assert ("|--device|/dev/kfd|--device|/dev/dri|--group-add|110|" in done.stdout) == (
        gpu == "amd"
    )
    assert ("No GPU" in done.stderr) == (not gpu)
    assert done.stdout.endswith("|moe_plugin|")


def test_a_node_of_a_job(docker_sh, tmp_path):
    variables = {"NODE_RANK": "1", "NCCL_DEBUG": "INFO", "PYTHON": "/host/python", "BUILT": ""}
    arguments = ("--volume", "/data:/data", "--", "scripts/train.sh", "data.blend=[a, b]")
    flags = docker_sh(*arguments, MOE_PLUGIN_IMAGE="moe:2", **variables).stdout
    assert flags.endswith("|--volume|/data:/data|moe:2|scripts/train.sh|data.blend=[a, b]|")
    folder = tmp_path / "my runs"
    for wanted in (
        "--ipc|host|--network|host",
        "--stop-timeout|600",
        f"--user|{os.getuid()}:{os.getgid()}",
        f"--volume|{folder}:{folder}|--workdir|{folder}",
        "--env|NODE_RANK",
        "--env|NCCL_DEBUG",
    ):
        assert f"|{wanted}|" in flags
    assert "|PYTHON|" not in flags


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "docker build --tag moe_plugin ."), (("--help",), "usage:")]
)
def test_nothing_to_run(docker_sh, arguments, message):
    done = docker_sh(*arguments, BUILT="")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
