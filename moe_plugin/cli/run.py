"""Run a command with the plugin turned on, in it and in every Python that it starts."""

import argparse
import os
import signal
from pathlib import Path

from moe_plugin.errors import SettingError, or_refuse

_STARTUP = Path(__file__).parents[1] / "startup"
_EXAMPLE = "moe-plugin run python train.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND...",
        help="the plugin's options come from MOE_PLUGIN_OPTIONS, as in delay_wgrad=true",
    )


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not any(command[:1]):
        raise SettingError(f"There is no command to run; write {_EXAMPLE}.")
    if os.environ.get("MOE_PLUGIN_OPTIONS"):  # Refuse a mistake before the job starts.
        from moe_plugin.layer.options import Options

        Options.from_environment()
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    with or_refuse(f"Cannot run {command[0]!r}", f"name a program, as in {_EXAMPLE}"):
        # The command takes this process over, so its signals and exit status are its own.
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
