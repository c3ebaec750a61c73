"""The arguments that name a model, for `compare`, `bench` and `doctor`."""

import argparse
import os

from moe_plugin.bench.model import DEFAULT_TOKENS, ModelChoice
from moe_plugin.errors import SettingError, require_positive_int


def add_model_arguments(
    parser: argparse.ArgumentParser, required: bool = False, tokens: bool = True
) -> None:
    model = parser.add_argument(
        "model",
        metavar="MODEL",
        help="a transformers folder, a config.json, a name on the Hub, a recipe or a training YAML",
    )
    overrides = parser.add_argument(
        "overrides", nargs="+", default=[], metavar="section.key=value", help="for a recipe or YAML"
    )
    # With nargs "?" and "*", argparse would take no override after a flag.
    model.required, overrides.required = required, False
    parser.add_argument(
        "--ep",
        type=int,
        metavar="N",
        help="take one rank's share of the experts at this expert-parallel size; default: the "
        "YAML's, or the number of ranks",
    )
    parser.set_defaults(tokens=None)
    if tokens:
        parser.add_argument(
            "--tokens",
            type=int,
            metavar="N",
            help=f"in one rank's micro-batch; default: the YAML's, or {DEFAULT_TOKENS}",
        )


def chosen_model(options: argparse.Namespace) -> ModelChoice | None:
    name, overrides = options.model, options.overrides
    if config := getattr(options, "config", None):  # The first override has taken MODEL's place.
        name, overrides = config, [*filter(None, [name]), *overrides]
    for flag, value in (("--ep", options.ep), ("--tokens", options.tokens)):
        if value is not None:
            require_positive_int(flag, value)
            if name is None:
                raise SettingError(f"{flag} {value} applies to a MODEL; name one, or leave it out.")
    if name is None:
        return None
    return ModelChoice(name, (*overrides,), options.ep, options.tokens)


def launched_ranks() -> int:
    """How many ranks torchrun has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
