"""The activations and their derivatives, on fp32 blocks.

Limits use `where` because `minimum` and `maximum` would turn a NaN into a number.
"""

import triton
import triton.language as tl

from moe_plugin.backends.activation import QUICK_GELU_SLOPE

_QUICK_GELU_SLOPE = tl.constexpr(QUICK_GELU_SLOPE)
_LOG2_E = tl.constexpr(1.4426950408889634)
_INVERSE_SQRT_2 = tl.constexpr(0.7071067811865476)
_INVERSE_SQRT_2PI = tl.constexpr(0.3989422804014327)


@triton.jit
def pointwise(z: tl.tensor, ACT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The pointwise function at z, and its derivative, which costs nothing where unused."""
    if ACT.function == "squared_relu":
        positive = tl.where(z < 0, 0.0, z)
        return positive * positive, 2 * positive
    elif ACT.function == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(z * _INVERSE_SQRT_2)
        return z * cdf, cdf + z * _INVERSE_SQRT_2PI * tl.exp2(z * z * (-0.5 * _LOG2_E))
    else:
        tl.static_assert(ACT.function == "silu" or ACT.function == "quick_gelu")
        scaled = z if ACT.function == "silu" else z * _QUICK_GELU_SLOPE
        # Five instructions. `tl.sigmoid` takes twice that, in range checks that are not needed.
        root = tl.rsqrt(1 + tl.exp2(scaled * -_LOG2_E))
        sigmoid = root * root
        return z * sigmoid, sigmoid * (1 + scaled * (1 - sigmoid))


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, ACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gated activation, and its derivatives by `gate` and by `up`."""
    if ACT.clamp is not None:
        gate_clamped = gate > ACT.clamp
        up_clamped = tl.abs(up) > ACT.clamp
        gate = tl.where(gate_clamped, ACT.clamp, gate)
        up = tl.where(up_clamped, tl.where(up < 0, -ACT.clamp, ACT.clamp), up)
    if ACT.linear_offset != 0:
        up += ACT.linear_offset
    value, slope = pointwise(gate, ACT)
    by_gate = slope * up
    by_up = value
    if ACT.clamp is not None:
        by_gate = tl.where(gate_clamped, 0.0, by_gate)
        by_up = tl.where(up_clamped, 0.0, by_up)
    return value * up, by_gate, by_up
