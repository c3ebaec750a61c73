"""Write a run's weights as a folder that transformers loads."""

import argparse
import signal
from pathlib import Path

from moe_plugin.cli.train import prepare_for_megatron
from moe_plugin.errors import SettingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER", help="a new one")
    parser.add_argument(
        "--tokenizer", help="as for prepare (default: that of the model the run started from)"
    )
    parser.add_argument(
        "--shard-size", type=float, default=5, metavar="GB", help="of each file (default: 5)"
    )


def run(options: argparse.Namespace) -> int:
    if not 0 < options.shard_size < 1e6:
        raise SettingError(f"--shard-size {options.shard_size} is not valid; give it in GB, as 5.")
    prepare_for_megatron()
    from moe_plugin.training.weights.export import export

    source, output = options.source.expanduser(), options.output.expanduser()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    try:
        folder, family = export(source, output, options.tokenizer, int(options.shard_size * 1e9))
    finally:
        signal.signal(signal.SIGTERM, before)
    print(f"Wrote {folder} to {output}, as a {family.model_class}.")
    return 0
