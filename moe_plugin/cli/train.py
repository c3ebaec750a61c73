"""Train a Megatron GPT model with fused experts, as one rank or under torchrun."""

import argparse
import logging
import os
import re
import warnings
from typing import TYPE_CHECKING

from moe_plugin.errors import SettingError, require_positive_int
from moe_plugin.notices import is_first_process

if TYPE_CHECKING:
    from moe_plugin.training.config import Config

# What Megatron warns of on every rank, and no setting of the user's can change.
_MEGATRON_NOISE = (
    r"(?i).*\b(apex|transformer.?engine|absl)\b.* not (be )?(installed|found)",
    r"full scope is deprecated",
    r"If you are using transformer_engine .* the core_attn is from",
    r"`torch\.distributed\.\w+` is deprecated",
    r"`(save|load)_state_dict` is deprecated",
    r"GPTModel was called without `pg_collection`",
    r"MimoModelConfig is experimental",
    r"The argument order of load has been changed",
    r"torch\.distributed is disabled, unavailable or uninitialized, assuming the intent is to load",
    r"Please use DTensor instead",
)
_LOGGED_NOISE = re.compile("GPTModel IS DEPRECATED|No CUDA runtime is found")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file, or the name of a recipe such as tiny")
    # With "*", argparse would take none after a flag.
    overrides = parser.add_argument("overrides", nargs="+", default=[], metavar="section.key=value")
    overrides.required = False
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--validate",
        metavar="WEIGHTS",
        help="print the validation loss of a checkpoint, a run or a model, and train nothing",
    )
    instead.add_argument(
        "--dry-run",
        action="store_true",
        help="check the config and print its parameters, layout and memory; needs no GPU or data",
    )
    parser.add_argument(
        "--ranks", type=int, help="plan the dry run for this many (default: the layout's minimum)"
    )


def as_arguments(options: argparse.Namespace) -> list[str]:
    """The command line that `add_arguments` parses into these options."""
    valued = {"--validate": options.validate, "--ranks": options.ranks}
    flags = [f"{flag}={value}" for flag, value in valued.items() if value is not None]
    return [options.config, *options.overrides, *flags, *["--dry-run"] * options.dry_run]


def run(options: argparse.Namespace) -> int:
    from moe_plugin.training.config import load_config
    from moe_plugin.training.stack import require_usable_gpu

    if options.ranks is not None:
        require_positive_int("--ranks", options.ranks)
        if not options.dry_run:
            raise SettingError(
                "--ranks is for --dry-run. To train on several, use `moe-plugin launch`."
            )
    config = load_config(options.config, options.overrides)
    if options.dry_run:
        _dry_run(config, options.ranks)
        return 0

    require_usable_gpu()
    prepare_for_megatron()
    from moe_plugin.training.config.saved_runs import require_data
    from moe_plugin.training.loop import train

    if not (options.validate and isinstance(config.data.validation, str | list)):
        require_data(config)
    train(config, options.validate)
    return 0


def _dry_run(config: "Config", ranks: int | None) -> None:
    if not is_first_process():
        return
    launched = int(os.environ.get("WORLD_SIZE", 1))
    # So that the answer is the same on every machine, and a busy GPU is left alone.
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    logging.getLogger("moe_plugin.backends").setLevel(logging.ERROR)  # no backend is chosen here
    prepare_for_megatron()
    from moe_plugin.training.plan.dry_run import plan_run
    from moe_plugin.training.plan.text import describe

    print(describe(plan_run(config, ranks or (launched if launched > 1 else None))))


def prepare_for_megatron() -> None:
    """Call before importing it."""
    from moe_plugin.training.stack import hide_unusable_libraries

    for message in _MEGATRON_NOISE:
        warnings.filterwarnings("ignore", message)
    for name in ("megatron.core.models.gpt.gpt_model", "torch.utils.cpp_extension"):
        logging.getLogger(name).addFilter(lambda line: not _LOGGED_NOISE.search(line.getMessage()))
    hide_unusable_libraries()
