"""An installed package holds every file, and launches and checks with no checkout in sight."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from tests.support.training import ROOT, read_metrics

SOURCES = ("README.md", "configs", "moe_plugin", "pyproject.toml", "setup.cfg")
# Runs the installed command, and then tells where its code and its recipes came from.
LAUNCHER = """
import json, runpy, sys
try:
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
finally:
    from moe_plugin.training.config.recipes import recipes
    modules = [m.__file__ for name, m in sys.modules.items() if name.startswith("moe_plugin")]
    print(json.dumps([*modules, *map(str, recipes().values())]))
"""


def run(*command, cwd, **environment):
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def as_wheel(checkout):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", ".", cwd=checkout)
    return str(*checkout.glob("dist/*.whl"))


def as_repository(checkout):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-m", "All")):
        run("git", *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def installed_from(publish, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    checkout.mkdir()
    for name in (*SOURCES, ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, checkout / name)
    install = (sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}")
    run(*install, publish(checkout), cwd=tmp_path)
    shutil.rmtree(checkout)

    recipes = {f"configs/{name}": data for name, data in files_under(ROOT / "configs").items()}
    installed = files_under(site / "moe_plugin")
    assert installed == files_under(ROOT / "moe_plugin") | recipes
    assert {"backends/cuda/kernels/gemm.cu", "configs/base.yaml"} < {*installed}
    return site, {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
def test_a_wheel_checks_a_launch_on_two_ranks(tmp_path):
    site, environment = installed_from(as_wheel, tmp_path)
    command = (site / "bin" / "moe-plugin", "check", "--rehearse", "--time-limit=600", "launch")
    run(*command, cwd=tmp_path, NPROC_PER_NODE="2", PET_LOG_DIR="logs", **environment)
    summary = (tmp_path / "gpu-check" / "summary.txt").read_text()
    assert re.search("launch +passed", summary)
    log = (tmp_path / "gpu-check" / "launch.log").read_text()
    assert re.search("(?s)experts run on the torch backend.*Trained to step 2", log)
    assert {rank.name for rank in tmp_path.glob("logs/*/attempt_0/*")} == {"0", "1"}  # torchrun's


@pytest.mark.slow
def test_an_install_from_git_trains_with_its_own_files(tmp_path):
    site, environment = installed_from(as_repository, tmp_path)
    command = (sys.executable, "-c", LAUNCHER, site / "bin" / "moe-plugin")
    output = run(*command, "train", "tiny", "training.steps=2", cwd=tmp_path, **environment)
    used = json.loads(output.splitlines()[-1])
    assert {f"{site}/moe_plugin/{n}" for n in ("training/loop.py", "configs/tiny.yaml")} < {*used}
    assert all(file.startswith(f"{site}/") for file in used)
    assert [line["step"] for line in read_metrics(tmp_path / "runs" / "tiny")] == [1, 2]


def test_the_image_pins_each_requirement_and_nvidias_torch_satisfies_ours():
    image = runpy.run_path(str(ROOT / "docker" / "install_dependencies.py"))
    declared = {image["name_of"](line): line for line in image["declared_requirements"]()}
    assert {"cuda-bindings", "nvidia-cuda-nvrtc"} < {*declared}
    assert {*declared} - {*image["pins"]()} == {"torch", "numpy"}  # which the base brings
    assert Requirement(declared["torch"]).specifier.contains("2.11.0a0+nv26.2")
