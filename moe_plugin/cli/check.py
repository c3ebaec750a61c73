"""Check that the plugin is correct on this GPU, and time it. It needs no network."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from moe_plugin.bench.report import filled
from moe_plugin.check.parts import GROUP_SECONDS, GROUPS
from moe_plugin.check.runner import Check, Part
from moe_plugin.errors import SettingError, or_refuse, require_positive_int

Groups = Mapping[str, Sequence[Part]]


def add_arguments(parser: argparse.ArgumentParser, groups: Groups = GROUPS) -> None:
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="GROUP|PART",
        help=f"what to run, or all (default: {next(iter(groups))})",
    )
    parser.add_argument(
        "--out", type=Path, default="gpu-check", help="the folder for results (default: gpu-check)"
    )
    parser.add_argument(
        "--time-limit", type=int, metavar="SECONDS", help="for each part, in place of its own"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run a little of each part on the CPU instead"
    )
    parser.epilog, parser.formatter_class = _listing(groups), argparse.RawDescriptionHelpFormatter


def run(options: argparse.Namespace, groups: Groups = GROUPS) -> int:
    default, *others = groups
    parts = _parts_named(options.parts or [default], groups)
    if options.time_limit is not None:
        require_positive_int("--time-limit", options.time_limit)
    gpu = None if options.rehearse else _gpu_name()
    out = options.out.resolve()
    with or_refuse(f"Cannot make --out {out}", "name another"):
        out.mkdir(parents=True, exist_ok=True)

    passed = Check(out, gpu, options.time_limit).run(parts)
    print(f"Logs and results are in {out}.")
    if not options.parts:
        print(f"That was the group {default}. The others are: {' '.join(others)}")
    return int(not passed)


def _parts_named(names: Sequence[str], groups: Groups) -> list[Part]:
    """In the order given, and each once."""
    every = [part for group in groups.values() for part in group]
    known = {"all": every, **groups, **{part.name: [part] for part in every}}
    for name in names:
        if name not in known:
            raise SettingError(f"unknown part: {name}. {_listing(groups)}")
    return [*{part.name: part for name in names for part in known[name]}.values()]


def _listing(groups: Groups) -> str:
    lines = [f"The groups take at most {GROUP_SECONDS} seconds each, and have these parts:"]
    for name, parts in groups.items():
        lines.append(filled(f"  {name:12}{' '.join(part.name for part in parts)}", 94, 14))
    return "\n".join(lines)


def _gpu_name() -> str:
    from moe_plugin.training.stack import why_gpu_is_unusable

    if not torch.cuda.is_available():
        reason = why_gpu_is_unusable() or f"{sys.executable} has no PyTorch that sees a GPU"
        raise SettingError(f"{reason}. Install torch for your GPU and driver, or pass --rehearse.")
    return torch.cuda.get_device_properties(0).name
