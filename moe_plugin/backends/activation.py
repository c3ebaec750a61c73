"""The activations that the layer has."""

import math
from dataclasses import dataclass

from moe_plugin.errors import SettingError, require_choice

# Each activation's pointwise function, and whether that gates a linear half.
ACTIVATIONS = {
    "swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "quick_geglu": ("quick_gelu", True),
    "gelu": ("gelu", False),
    "squared_relu": ("squared_relu", False),
}
QUICK_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class Activation:
    """`function(h)`, or `function(min(gate, clamp)) * (clip(up, ±clamp) + linear_offset)`."""

    function: str
    gated: bool
    clamp: float | None
    linear_offset: float

    @classmethod
    def named(
        cls, name: str, clamp: float | None = None, linear_offset: float = 0.0
    ) -> "Activation":
        require_choice("activation", name, ACTIVATIONS)
        function, gated = ACTIVATIONS[name]
        if clamp is not None and not (_is_finite_number(clamp) and clamp > 0):
            raise SettingError(f"clamp={clamp!r} is not valid; use a positive number or None.")
        if not _is_finite_number(linear_offset):
            raise SettingError(f"linear_offset={linear_offset!r} is not valid; use a number.")
        if not gated and (clamp is not None or linear_offset):
            setting = f"linear_offset={linear_offset}" if clamp is None else f"clamp={clamp}"
            raise SettingError(
                f"{setting} needs a gated activation, but activation={name!r}; "
                "remove it, or use 'swiglu', 'geglu' or 'quick_geglu'."
            )
        return cls(function, gated, None if clamp is None else float(clamp), float(linear_offset))

    @property
    def name(self) -> str:
        return next(n for n, kind in ACTIVATIONS.items() if kind == (self.function, self.gated))

    @property
    def halves(self) -> int:
        """The width of h, in multiples of F."""
        return 2 if self.gated else 1


def _is_finite_number(value: object) -> bool:
    # math.isfinite cannot take the compiler's symbolic numbers.
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf
