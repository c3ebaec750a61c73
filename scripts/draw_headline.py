#!/usr/bin/env python3
"""Draws the README's chart, docs/h100.svg, from the H100 table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# The page says why `grouped_mm`'s figures are too low, so the chart leaves them out.
BARS = {
    "cuda": ("Ours (CUDA)", "#1f6fb4"),
    "triton": ("Ours (Triton)", "#8ab8df"),
    "sequential": ("Megatron's SequentialMLP", "#9a9a9a"),
    "dense": ("Dense cuBLAS MLP", "#d98c1f"),
}


def read_table() -> dict[str, dict[str, int]]:
    """TFLOP/s with balanced counts, by shape and then by implementation."""
    page = (DOCS / "performance.md").read_text()
    section = page.partition("## The experts on an H100")[2].partition("\n## ")[0]
    header, *rows = (
        re.findall(r"\| [`*]*([\w-]+)", line) for line in section.splitlines() if line[:2] == "| "
    )
    return {shape: dict(zip(header[1:], map(int, row), strict=True)) for shape, *row in rows}


def main() -> None:
    table, width = read_table(), 0.8 / len(BARS)
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    axes = figure.add_subplot(ylabel="TFLOP/s", title="Experts on an H100, bf16, balanced tokens")
    for index, (name, (label, colour)) in enumerate(BARS.items()):
        places = [shape + (index + 0.5) * width - 0.4 for shape in range(len(table))]
        heights = [row[name] for row in table.values()]
        axes.bar_label(axes.bar(places, heights, width, label=label, color=colour), fontsize=8)
    axes.set_xticks(range(len(table)), table)
    axes.set_yticks([])
    axes.margins(y=0.1)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(BARS), frameon=False)
    # Text stays text, and the file is the same at each run.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(DOCS / "h100.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
