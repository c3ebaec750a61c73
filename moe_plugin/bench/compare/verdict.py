"""What a comparison found, and whether the plugin is as accurate as the stock layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from moe_plugin.bench.timing import Timed
from moe_plugin.bench.workload import FP8_TOLERANCE, TOLERANCES

MEGATRON, TRANSFORMERS = "Megatron", "transformers"
TENSORS = {
    "y": "output",
    "dx": "input",
    "dp": "probs",
    "dW1": "fc1 weight",
    "db1": "fc1 bias",
    "dA1": "fc1 A",
    "dB1": "fc1 B",
    "dW2": "fc2 weight",
    "db2": "fc2 bias",
    "dA2": "fc2 A",
    "dB2": "fc2 B",
}

# The largest relative error of one rounding. In fp32, the order of a long sum matters more.
_ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-16}
_CHANCE = 1.25  # By this much, the errors of two right layers differ on a small tensor.
_CHANCE_OF_A_PART = 3  # The largest of many errors varies more than their sum does.


@dataclass
class Row:
    """One layer. None stands for a figure that was not measured."""

    framework: str
    name: str
    backend: str | None = None  # only ours has one
    fp8: bool = False
    failure: str | None = None
    errors: dict[str, float] = field(default_factory=dict)  # relative, of each of `TENSORS`
    worst_errors: dict[str, float] = field(default_factory=dict)  # of its worst token or expert
    forward_ms: float | None = None
    step_ms: float | None = None  # forward and backward
    peak_bytes: int | None = None
    kept_bytes: int | None = None  # for backward

    @property
    def is_ours(self) -> bool:
        return self.backend is not None

    def record_step(self, timed: Timed) -> None:
        self.forward_ms, self.step_ms = timed.lap_ms()["forward"], timed.total_ms

    def __str__(self) -> str:
        return f"{self.name} in {self.framework}"


def problems(rows: Sequence[Row], dtype: torch.dtype) -> list[str]:
    """The reasons why the plugin does not pass. For each tensor, the best stock layer counts."""
    ours = [row for row in rows if row.is_ours]
    found = [f"{row} failed: {row.failure}" for row in ours if row.failure]
    yardsticks = []
    for row in rows:
        if row.is_ours or not row.errors or row.fp8 != ours[0].fp8:
            continue
        if row.errors["y"] <= (FP8_TOLERANCE if row.fp8 else TOLERANCES[dtype]):
            yardsticks.append(row)
        elif row.framework == TRANSFORMERS:  # The reference has the plugin's view of this module.
            found.append(
                f"The output of {row} is {row.errors['y']:.2g} from the reference, so the plugin "
                "does not compute this model's function."
            )
    if not yardsticks:
        return [*found, "No stock layer gave a result that the plugin could be held against."]
    return [*found, *(each for row in ours for each in _excesses(row, yardsticks, dtype))]


def _excesses(ours: Row, yardsticks: Sequence[Row], dtype: torch.dtype) -> Iterator[str]:
    rounding = _ROUNDING[dtype]
    for name, error in ours.errors.items():
        best = min(yardsticks, key=lambda row: row.errors[name])
        theirs, where = best.errors[name], ""
        limit = max(theirs + rounding, theirs * _CHANCE)
        if error <= limit:
            error, theirs = ours.worst_errors[name], best.worst_errors[name]
            limit = (theirs + rounding) * _CHANCE_OF_A_PART
            where = f" for its worst {'token' if name in ('y', 'dx', 'dp') else 'expert'}"
        if not error <= limit < float("inf"):
            tensor = "output" if name == "y" else f"{TENSORS[name]} gradient"
            yield (
                f"The {tensor} of {ours} has an error of {error:.1e}{where}. {best.name} has "
                f"{theirs:.1e}, which allows {limit:.1e}."
            )
