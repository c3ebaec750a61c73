"""`moe-plugin run`, on real programs."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.training import ROOT

RUN = [sys.executable, "-m", "moe_plugin", "run"]
PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def run(*command, **environment):
    environment = os.environ | {"PYTHONPATH": PATH} | environment
    return subprocess.run([*RUN, *command], env=environment, capture_output=True, text=True)


def test_the_arguments_and_the_exit_status_pass_through():
    done = run("--", "sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", "--help", "a b", "--", "")
    assert (done.returncode, done.stdout) == (7, "--help|a b|--||")


def test_signals_reach_the_command_and_none_stays_ignored():
    script = "trap 'exit 42' TERM; echo ready; read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "sh", "-c", script], cwd=ROOT, **pipes) as job:
        job.stdout.readline()
        job.terminate()
        assert job.wait() == 42
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ([], "", "There is no command to run"),
        (["train.py"], "", "Cannot run 'train.py': No such file"),
        pytest.param(["true"], "delay=1", "OPTIONS holds 'delay=1'", marks=pytest.mark.slow),
    ],
)
def test_a_mistake_is_one_line(command, options, message):
    done = run(*command, MOE_PLUGIN_OPTIONS=options)
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("theirs", ["", "import no_such_module"], ids=["working", "broken"])
def test_a_child_is_switched_on_lazily_and_keeps_the_users_sitecustomize(tmp_path, theirs):
    (tmp_path / "sitecustomize.py").write_text(f"print('theirs')\n{theirs}")
    names = "{'moe_plugin.startup', 'torch', 'megatron', 'transformers'}"
    child = f'"{sys.executable}" -c "import sys; print(*{names} & sys.modules.keys())"; true'
    done = run("sh", "-c", child, PYTHONPATH=f"{tmp_path}{os.pathsep}{PATH}")
    assert done.stdout.split() == ["theirs", "theirs", "moe_plugin.startup"]  # Once for `run`.
    assert ("no_such_module" in done.stderr) == bool(theirs)


def test_a_python_without_the_plugin_runs_anything_but_megatron(tmp_path):
    (tmp_path / "megatron" / "core").mkdir(parents=True)
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif sys.argv[0] == '-c': sys.modules['moe_plugin'] = None"
    )
    program = "import json; print('ran'); import megatron.core"
    done = run(sys.executable, "-c", program, PYTHONPATH=f"{tmp_path}{os.pathsep}{PATH}")
    assert (done.returncode, done.stdout) == (1, "ran\n")
    assert f"cannot load moe_plugin in {sys.executable}. Install it there." in done.stderr
