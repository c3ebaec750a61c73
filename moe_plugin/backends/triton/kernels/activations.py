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
_TANH_GELU_LINEAR = tl.constexpr(1.5957691216057308)
_TANH_GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    """Five instructions. `tl.sigmoid` takes twice that, in range checks that are not needed."""
    root = tl.rsqrt(1 + tl.exp2(z * -_LOG2_E))
    return root * root


@triton.jit
def _softcap(z: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """CAP * tanh(z / CAP), and its derivative."""
    y = z * (1 / CAP)
    square = y * y
    # A tanh made from a sigmoid loses its digits near zero, where a series takes over.
    near = y + y * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    tanh = tl.where(square < 0.0625, near, 2 * _sigmoid(2 * y) - 1)
    return CAP * tanh, 1 - tanh * tanh


@triton.jit
def pointwise(z: tl.tensor, ACT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The pointwise function at z, and its derivative, which costs nothing where unused."""
    if ACT.function == "squared_relu":
        positive = tl.where(z < 0, 0.0, z)
        return positive * positive, 2 * positive
    elif ACT.function == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(z * _INVERSE_SQRT_2)
        return z * cdf, cdf + z * _INVERSE_SQRT_2PI * tl.exp2(z * z * (-0.5 * _LOG2_E))
    elif ACT.function == "tanh_gelu":
        sigmoid = _sigmoid(z * (_TANH_GELU_LINEAR + _TANH_GELU_CUBIC * (z * z)))
        slope = _TANH_GELU_LINEAR + 3 * _TANH_GELU_CUBIC * (z * z)
        return z * sigmoid, sigmoid + slope * (z * sigmoid * (1 - sigmoid))
    elif ACT.function == "situ":
        capped, slope = _softcap(z, ACT.gate_softcap)
        sigmoid = _sigmoid(z)
        return capped * sigmoid, sigmoid * (slope + capped * (1 - sigmoid))
    else:
        tl.static_assert(ACT.function == "silu" or ACT.function == "quick_gelu")
        scaled = z if ACT.function == "silu" else z * _QUICK_GELU_SLOPE
        sigmoid = _sigmoid(scaled)
        return z * sigmoid, sigmoid * (1 + scaled * (1 - sigmoid))


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, ACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gated activation, and its derivatives by `gate` and by `up`."""
    if ACT.clamp is not None:
        gate_clamped = gate > ACT.gate_clamp
        up_clamped = tl.abs(up) > ACT.clamp
        gate = tl.where(gate_clamped, ACT.gate_clamp, gate)
        up = tl.where(up_clamped, tl.where(up < 0, -ACT.clamp, ACT.clamp), up)
    if ACT.up_softcap is not None:
        up, up_slope = _softcap(up, ACT.up_softcap)
    if ACT.linear_offset != 0:
        up += ACT.linear_offset
    value, slope = pointwise(gate, ACT)
    by_gate = slope * up
    by_up = value
    if ACT.clamp is not None:
        by_gate = tl.where(gate_clamped, 0.0, by_gate)
        by_up = tl.where(up_clamped, 0.0, by_up)
    if ACT.up_softcap is not None:
        by_up *= up_slope
    return value * up, by_gate, by_up
