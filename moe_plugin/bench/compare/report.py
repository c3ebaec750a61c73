"""A comparison as one screen of text, and as JSON."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from moe_plugin.bench.compare.measure import Comparison
from moe_plugin.bench.compare.verdict import TENSORS, Row
from moe_plugin.bench.report import aligned, figure, filled, mebibytes

_WIDTH = 100
_ON_A_CPU = (
    "This ran on a CPU, so it says nothing about the accuracy or the speed of the GPU kernels. "
    "On a CPU, the plugin multiplies 16-bit values in fp32, which can be several times slower."
)


class Saving(NamedTuple):
    """One layer's saving, times the model's MoE layers."""

    framework: str
    against: str  # the fastest stock layer there
    step_ms: float
    kept_bytes: int | None


def as_json(comparison: Comparison) -> dict[str, Any]:
    document = dataclasses.asdict(comparison) | {
        "estimated_savings": [saving._asdict() for saving in _savings(comparison)],
        "passed": not comparison.problems,
    }
    return json.loads(json.dumps(document), parse_constant=lambda _: None)  # JSON has no infinity.


def as_text(comparison: Comparison) -> str:
    rows = comparison.rows
    notes = [f"{row} failed: {row.failure}" for row in rows if row.failure and not row.is_ours]
    if comparison.machine["device"] == "CPU":
        notes.append(_ON_A_CPU)
    blocks = (
        _wrapped(_heading(comparison)),
        _errors([row for row in rows if row.errors]),
        _costs([row for row in rows if row.step_ms]),
        _wrapped([*notes, *comparison.left_out, *_estimates(comparison)]),
        _wrapped(_verdict(comparison.problems)),
    )
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _heading(comparison: Comparison) -> list[str]:
    model, device = comparison.model, comparison.machine["device"]
    devices = f"{model['ranks']} ranks ({device})" if model["ranks"] > 1 else device
    precision = [model["dtype"], model["fp8"] and f"{model['fp8']} FP8"]
    precision.append(model["lora_rank"] and f"LoRA of rank {model['lora_rank']}")
    experts = f"{model['num_experts']} {model['activation']} experts"
    share = f", {model['num_experts'] // model['ep']} on each rank" if model["ep"] > 1 else ""
    return [
        f"{model['name']} on {devices}, in {' with '.join(filter(None, precision))}",
        f"One layer: {experts} of {model['hidden_size']} x {model['ffn_hidden_size']}{share}, "
        f"top-{model['top_k']}, {model['tokens']:,} tokens",
    ]


def _errors(rows: Sequence[Row]) -> list[str]:
    names = [name for name in TENSORS if any(name in row.errors for row in rows)]
    columns = {TENSORS[name]: [f"{row.errors[name]:.1e}" for row in rows] for name in names}
    return _table(
        "Relative error of the output and of each gradient, against float64", rows, columns
    )


def _costs(rows: Sequence[Row]) -> list[str]:
    def column(field: str, show: Callable[[Any], str]) -> list[str]:
        values = (getattr(row, field) for row in rows)
        return ["-" if value is None else show(value) for value in values]

    def speedup(row: Any) -> str:
        ours = [each for each in rows if each.is_ours and each.framework == row.framework]
        return f"{row.step_ms / ours[0].step_ms:.2f}x" if ours and not row.is_ours else ""

    columns = {
        "forward ms": column("forward_ms", figure),
        "step ms": column("step_ms", figure),
        "our speed-up": [*map(speedup, rows)],
        "peak MiB": column("peak_bytes", mebibytes),
        "kept MiB": column("kept_bytes", mebibytes),
    }
    return _table("Time and memory of a step, which is one forward and one backward", rows, columns)


def _table(title: str, rows: Sequence[Row], columns: dict[str, list[str]]) -> list[str]:
    table, heading = [["", "", *columns]], None
    for row, *cells in zip(rows, *columns.values(), strict=True):
        if row.framework != heading:
            table.append([heading := row.framework, "", *[""] * len(cells)])
        table.append([f"  {row.name}" + f" ({row.backend})" * row.is_ours, "", *cells])
    return [title, *map(str.rstrip, aligned(table))] if rows else []


def _savings(comparison: Comparison) -> list[Saving]:
    if comparison.problems:  # The speed of a wrong layer is worth nothing.
        return []
    savings, layers = [], comparison.model["moe_layers"]
    timed: list[Any] = [row for row in comparison.rows if row.step_ms]
    for ours in (row for row in timed if row.is_ours):
        if peers := [row for row in timed if row.framework == ours.framework and not row.is_ours]:
            peer = min(peers, key=lambda row: row.step_ms)
            kept = ours.kept_bytes and layers * (peer.kept_bytes - ours.kept_bytes)
            savings.append(
                Saving(ours.framework, peer.name, layers * (peer.step_ms - ours.step_ms), kept)
            )
    return savings


def _estimates(comparison: Comparison) -> list[str]:
    def change(saved: float, show: Callable[[float], str], unit: str) -> str:
        return f"{show(abs(saved))} {unit} {'less' if saved >= 0 else 'more'}"

    lines = []
    for framework, against, step_ms, kept_bytes in _savings(comparison):
        kept = "" if kept_bytes is None else f" and keeps {change(kept_bytes, mebibytes, 'MiB')}"
        lines.append(
            f"In {framework}, it takes {change(step_ms, figure, 'ms')}{kept} than with {against}."
        )
    model = comparison.model
    heading = (
        f"Estimate for a step of the whole model, from its {model['moe_layers']} MoE layers and "
        f"{model['tokens']:,} tokens a rank:"
    )
    return lines and [heading, *(f"  {line}" for line in lines)]


def _verdict(problems: Sequence[str]) -> list[str]:
    if not problems:
        return ["PASSED: the plugin is as accurate as the stock layers, to within rounding."]
    heading = "FAILED: do not train this model with the plugin on this machine."
    return [heading, *(f"  {problem}" for problem in problems)]


def _wrapped(lines: Sequence[str]) -> list[str]:
    return [filled(line, _WIDTH, indent=4) for line in lines]
