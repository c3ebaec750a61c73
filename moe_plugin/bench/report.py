"""Results as text."""

import dataclasses
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from moe_plugin.bench.kernel_step import GEMMS
from moe_plugin.bench.results import FP8_SUFFIX, Result, uses_grad
from moe_plugin.bench.shapes import Shape


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def mebibytes(value: float) -> str:
    return figure(value / 2**20)


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "forward_ms": ("forward", figure),
    "dgrad_ms": ("dgrad", figure),
    "wgrad_ms": ("wgrad", figure),
    "step_ms": ("step ms", figure),
    "step_spread": ("spread", "{:.0%}".format),
    "step_tflops": ("TFLOP/s", "{:.3g}".format),
    "outside_experts_ms": ("routing", figure),
    "host_ms": ("host ms", "{:.3g}".format),
    "cold_host_ms": ("cold ms", "{:.3g}".format),
    "weight_bytes": ("weights MiB", mebibytes),
    "saved_bytes": ("saved MiB", mebibytes),
    "peak_bytes": ("peak MiB", mebibytes),
    "sent_bytes": ("sent MiB", mebibytes),
    "launches": ("launches", str),
    "compilations": ("compilations", str),
}


def shape_report(title: str, results: Sequence[Result]) -> str:
    timed = [result for result in results if result.failure is None]
    columns = [name for name in _COLUMNS if any(getattr(r, name) is not None for r in timed)]
    rows = [[title, "", *(_COLUMNS[name][0] for name in columns)]]
    for result in timed:
        values = [(getattr(result, name), _COLUMNS[name][1]) for name in columns]
        cells = ["-" if value is None else show(value) for value, show in values]
        rows.append([result.contestant, result.counts, *cells])
    lines = aligned(rows)

    if by_kernel := [result for result in timed if result.kernel_ms]:
        laps = [n for n in ("plan", "quantise", *GEMMS) if any(n in r.kernel_ms for r in timed)]
        rows = [
            [r.contestant, r.counts, *(figure(r.kernel_ms.get(n, 0)) for n in laps)]
            for r in by_kernel
        ]
        lines += aligned([["ms by kernel", "", *laps], *rows])
        lines += _against_deepgemm(by_kernel)
    lines += [_ratios(result, timed) for result in timed if result.speedup]
    lines += [f"{r.contestant}, {r.counts}: failed: {r.failure}" for r in results if r.failure]
    return "\n".join(["", *lines])


def launches_report(results: Sequence[Result]) -> str:
    counted = {(r.shape, r.contestant): str(r.launches) for r in results if r.launches}
    if not counted:
        return "\nLaunches were not counted: PyTorch's profiler saw none."
    shapes, names = (list(dict.fromkeys(column)) for column in zip(*counted, strict=True))
    rows = [[shape, "", *(counted.get((shape, name), "-") for name in names)] for shape in shapes]
    return "\n".join(["", *aligned([["launches a step", "", *names], *rows])])


def fp8_report(shapes: Mapping[str, Shape], results: Sequence[Result]) -> str:
    """Our fastest FP8 contestant against our fastest other one, and where it starts to win."""
    gains = {}
    for name in shapes:
        times: dict[bool, list[float]] = {False: [], True: []}
        for r in results:
            is_alike = r.shape == name and r.counts != "skewed" and not uses_grad(r.contestant)
            if is_alike and r.ours and r.step_ms:
                times[r.contestant.endswith(FP8_SUFFIX)].append(r.step_ms)
        if times[False] and times[True]:
            gains[name] = min(times[False]) / min(times[True])
    rows_each = {name: shapes[name].rows // shapes[name].num_experts for name in gains}
    table = [[name, "", str(rows_each[name]), f"{gain:.2f}x"] for name, gain in gains.items()]
    lines = aligned([["FP8, with cached weights", "", "rows an expert", "speed"], *table])

    series = defaultdict(list)  # shapes that differ only in their rows
    for name in sorted(gains, key=rows_each.__getitem__, reverse=True):
        series[dataclasses.replace(shapes[name], rows=0)].append(name)
    for shape, names in series.items():
        if len(names) > 1:
            ahead = [*itertools.takewhile(lambda name: gains[name] >= 1, names)]
            where = f"from {rows_each[ahead[-1]]} rows an expert" if ahead else "at no size tried"
            sizes = f"{shape.hidden_size}x{shape.ffn_hidden_size}x{shape.num_experts}"
            lines.append(f"At {sizes}, FP8 breaks even {where}.")
    return "\n".join(["", *lines])


def _against_deepgemm(results: Sequence[Result]) -> list[str]:
    return [
        f"speed of {ours.contestant}'s GEMMs against deepgemm's: "
        + ", ".join(f"{peer.kernel_ms[name] / ours.kernel_ms[name]:.2f}x {name}" for name in GEMMS)
        for peer, ours in itertools.product(results, results)
        if peer.contestant == "deepgemm"
        and ours.contestant.endswith(FP8_SUFFIX)
        and ours.counts == peer.counts
    ]


def _ratios(result: Result, others: Sequence[Result]) -> str:
    ratios = ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in result.speedup.items())
    line = f"speed of {result.contestant}, {result.counts}: {ratios}"
    balanced = {r.contestant: r.step_ms for r in others if r.counts == "balanced"}
    if result.counts == "skewed" and result.step_ms and (even := balanced.get(result.contestant)):
        line += f"; time {result.step_ms / even - 1:+.0%} on balanced"
    return line


def filled(text: str, width: int, indent: int) -> str:
    """Wrapped, with all lines but the first indented. No path or option is broken."""
    whole_words: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, width, subsequent_indent=" " * indent, **whole_words)


def aligned(rows: list[list[str]]) -> list[str]:
    """Two columns of names, then figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < 2 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
