"""The `moe-plugin` command. Each subcommand imports what it needs only once it runs."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from moe_plugin import __version__
from moe_plugin.cli.exits import exit_status
from moe_plugin.notices import is_first_process

_COMMANDS = (
    "run",
    "train",
    "launch",
    "prepare",
    "export",
    "plot",
    "compare",
    "doctor",
    "check",
    "kernels",
    "bench",
)


def main(arguments: Sequence[str] | None = None) -> int:
    command_name = sys.argv[1:2] if arguments is None else arguments[:1]
    if "train" in command_name and "OMP_WAIT_POLICY" not in os.environ:
        # An idle thread would spin 300 times as long. Beside another busy process, it then keeps
        # the thread that it waits for off the core. OpenMP reads this when torch is imported.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")

    parser = argparse.ArgumentParser(
        prog="moe-plugin", description="Fused grouped-MLP experts for Megatron-Core."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Some of the others import torch, which would delay every job under `run` by seconds.
    for name in ["run"] if "run" in command_name else _COMMANDS:
        command = importlib.import_module(f"{__name__}.{name}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)

    logging.basicConfig(format="%(message)s")
    if is_first_process():
        logging.getLogger("moe_plugin").setLevel(logging.INFO)
    return exit_status(options.run, options)
