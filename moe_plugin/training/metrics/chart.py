"""Runs as a chart: their losses, their busiest experts, and a map of each run's expert load."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from moe_plugin.training.metrics.curves import Curve

Runs = dict[str, dict[str, Curve]]

# Fixed, so that a colour means the same in every chart. 1 is an even share.
_LOAD_TICKS = {1 / 4: "1/4", 1 / 2: "1/2", 1: "even", 2: "2", 4: "4"}
_VALIDATION: dict[str, Any] = {"marker": "o", "markersize": 4, "mfc": "white", "linestyle": "--"}


def draw(runs: Runs) -> Figure:
    loads = {name: run["expert_load"] for name, run in runs.items() if "expert_load" in run}
    has_busiest = any("max_expert_load" in run for run in runs.values())
    # In inches. However many the experts, each has a row of pixels.
    map_heights = [max(2.2, 0.7 + load.mean.shape[1] / 90) for load in loads.values()]
    heights = [3.6, *[1.8] * has_busiest, *map_heights]
    figure = Figure(figsize=(10, sum(heights) + 0.5), dpi=120, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]

    _losses(panels[0], runs)
    if has_busiest:
        _lines(panels[1], runs, "max_expert_load")
        panels[1].set_title("Busiest expert's rows over the mean, in the worst layer", loc="left")
        panels[1].set_ylim(bottom=1)
    for axes, (name, load) in zip(panels[1 + has_busiest :], loads.items(), strict=True):
        _load_map(axes, name, load)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def _losses(axes: Axes, runs: Runs) -> None:
    _lines(axes, runs, "loss")
    legend = [Line2D([], [], color=f"C{index}", label=name) for index, name in enumerate(runs)]
    for index, run in enumerate(runs.values()):
        if curve := run.get("validation_loss"):
            axes.plot(curve.steps, curve.mean, color=f"C{index}", linewidth=1, **_VALIDATION)
    if any("validation_loss" in run for run in runs.values()):
        legend.append(Line2D([], [], color="grey", label="validation", **_VALIDATION))
    axes.legend(handles=legend, loc="upper right", frameon=False)
    axes.set_title("Loss", loc="left")


def _lines(axes: Axes, runs: Runs, key: str) -> None:
    for index, run in enumerate(runs.values()):
        if curve := run.get(key):
            colour, marker = f"C{index}", "." if len(curve.steps) == 1 else ""
            axes.plot(curve.steps, curve.mean, color=colour, marker=marker, linewidth=1.2)
            axes.fill_between(curve.steps, curve.low, curve.high, color=colour, alpha=0.25)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _load_map(axes: Axes, name: str, load: Curve) -> None:
    num_experts = load.mean.shape[1]
    norm = LogNorm(min(_LOAD_TICKS), max(_LOAD_TICKS))
    # An idle expert matters most, and a logarithm would leave it blank.
    relative = np.clip(load.mean.T * num_experts, norm.vmin, norm.vmax)
    between = (load.steps[1:] + load.steps[:-1]) / 2
    step_edges = [load.steps[0] - 0.5, *between, load.steps[-1] + 0.5]
    expert_edges = np.arange(num_experts + 1) - 0.5
    mesh = axes.pcolormesh(
        step_edges, expert_edges, relative, norm=norm, cmap="RdBu_r", rasterized=True
    )
    scale = axes.figure.colorbar(mesh, ax=axes, extend="both", pad=0.01)
    scale.set_ticks([*_LOAD_TICKS], labels=[*_LOAD_TICKS.values()])
    scale.minorticks_off()
    axes.set_title(f"Each expert's load: {name}", loc="left")
    axes.set_ylabel("expert")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
