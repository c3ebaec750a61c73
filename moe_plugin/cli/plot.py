"""Draw the loss curves of runs, and the load on their experts."""

import argparse
from pathlib import Path

from moe_plugin.errors import SettingError, or_refuse

_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or its metrics.jsonl"
    )
    parser.add_argument(
        "--output", type=Path, default="plot.png", help="a .png, .svg or .pdf (default: plot.png)"
    )


def run(options: argparse.Namespace) -> int:
    from moe_plugin.training.metrics.chart import draw
    from moe_plugin.training.metrics.curves import read_curves

    output = options.output
    if output.suffix.lower() not in _FORMATS:
        raise SettingError(f"--output {output} is no picture; name a {' or '.join(_FORMATS)} file.")
    runs = {
        str(path): read_curves(path / "metrics.jsonl" if path.is_dir() else path)
        for path in options.runs
    }
    with or_refuse(f"--output {output} cannot be written", "choose another place"):
        output.parent.mkdir(parents=True, exist_ok=True)
        draw(runs).savefig(output)
    print(f"Wrote {output}")
    return 0
