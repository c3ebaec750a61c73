"""Train on all of this node's GPUs, with one rank for each. SIGTERM saves the run and exits."""

import argparse

from moe_plugin.cli import train

_VARIABLES = """environment variables:
  NPROC_PER_NODE  ranks on this node (default: one per GPU, or 1)
  NNODES          nodes in the job (default: 1). With more, run this on each, and set:
  NODE_RANK       this node's number, from 0
  MASTER_ADDR     node 0's address
  MASTER_PORT     a free port there (default: 29500)"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.epilog, parser.formatter_class = _VARIABLES, argparse.RawDescriptionHelpFormatter


def run(options: argparse.Namespace) -> int:
    from moe_plugin.cli.torchrun import launch

    return launch(train.as_arguments(options))
