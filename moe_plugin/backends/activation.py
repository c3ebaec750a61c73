"""The activations that the layer has."""

import functools
import math
from dataclasses import dataclass

from moe_plugin.errors import SettingError, require_choice

# Each activation's pointwise function, and whether that gates a linear half.
ACTIVATIONS = {
    "swiglu": ("silu", True),
    "post_clamp_swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "tanh_geglu": ("tanh_gelu", True),
    "quick_geglu": ("quick_gelu", True),
    "situ_glu": ("situ", True),
    "gelu": ("gelu", False),
    "tanh_gelu": ("tanh_gelu", False),
    "squared_relu": ("squared_relu", False),
}
QUICK_GELU_SLOPE = 1.702
_KIMI_SOFTCAPS = (4.0, 25.0)

Softcaps = tuple[float, float | None]  # SiTU-GLU's, of gate and of up


@dataclass(frozen=True)
class Activation:
    """`function(h)`, or `function(min(gate, gate_clamp)) * (clip(up, ±clamp) + linear_offset)`.

    SiTU-GLU has a soft cap, `c * tanh(z / c)`, in place of each clamp.
    """

    function: str
    gated: bool
    clamp: float | None
    linear_offset: float
    # Older pickles lack these, and get the defaults.
    post_clamp: bool = False  # Whether `clamp` caps silu(gate) instead of gate.
    gate_softcap: float | None = None
    up_softcap: float | None = None

    @classmethod
    def named(
        cls,
        name: str,
        clamp: float | None = None,
        linear_offset: float = 0.0,
        softcaps: Softcaps | None = None,
    ) -> "Activation":
        require_choice("activation", name, ACTIVATIONS)
        function, gated = ACTIVATIONS[name]
        if clamp is not None and not _is_positive(clamp):
            raise SettingError(f"clamp={clamp!r} is not valid; use a positive number or None.")
        if not _is_finite_number(linear_offset):
            raise SettingError(f"linear_offset={linear_offset!r} is not valid; use a number.")
        if not gated and (clamp is not None or linear_offset):
            setting = f"linear_offset={linear_offset}" if clamp is None else f"clamp={clamp}"
            raise SettingError(
                f"{setting} needs a gated activation, but activation={name!r}; "
                "remove it, or use a gated one such as 'swiglu'."
            )
        if name == "situ_glu":
            if clamp is not None:
                raise SettingError(f"activation='situ_glu' takes no clamp={clamp}; use softcaps.")
            caps = _checked(_KIMI_SOFTCAPS if softcaps is None else softcaps)
            return cls(function, gated, None, float(linear_offset), False, *caps)
        if softcaps is not None:
            raise SettingError(f"softcaps={softcaps!r} needs activation='situ_glu', not {name!r}.")
        if clamp is None:
            return cls(function, gated, None, float(linear_offset))
        return cls(function, gated, float(clamp), float(linear_offset), name == "post_clamp_swiglu")

    @property
    def name(self) -> str:
        if self.post_clamp:
            return "post_clamp_swiglu"
        return next(n for n, kind in ACTIVATIONS.items() if kind == (self.function, self.gated))

    @property
    def halves(self) -> int:
        """The width of h, in multiples of F."""
        return 2 if self.gated else 1

    @property
    def gate_clamp(self) -> float | None:
        """SiLU rises wherever it is positive, so a clamp after it is a higher clamp before it."""
        return _inverse_silu(self.clamp) if self.post_clamp else self.clamp


@functools.cache
def _inverse_silu(value: float) -> float:
    z = value
    for _ in range(40):  # Each step divides the error by e or more.
        z = value * (1 + math.exp(-z))
    return z


def _checked(softcaps: Softcaps) -> Softcaps:
    is_pair = isinstance(softcaps, tuple | list) and len(softcaps) == 2
    gate, up = softcaps if is_pair else (math.nan, None)
    if not _is_positive(gate) or not (up is None or _is_positive(up)):
        raise SettingError(
            f"softcaps={softcaps!r} is not valid; use a positive number for gate and one, or None, "
            f"for up, such as {_KIMI_SOFTCAPS}."
        )
    return float(gate), None if up is None else float(up)


def _is_positive(value: float) -> bool:
    return _is_finite_number(value) and value > 0


def _is_finite_number(value: object) -> bool:
    # math.isfinite cannot take the compiler's symbolic numbers.
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf
