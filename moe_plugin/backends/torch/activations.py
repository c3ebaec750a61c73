"""The activations and their gradients in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.activation import QUICK_GELU_SLOPE, Activation


def _pointwise(z: Tensor, function: str) -> Tensor:
    match function:
        case "silu":
            return F.silu(z)
        case "gelu":
            return F.gelu(z)
        case "quick_gelu":
            return (z * QUICK_GELU_SLOPE).sigmoid_().mul_(z)
        case "squared_relu":
            return z.relu().square_()
    raise NotImplementedError(function)


def _pointwise_grad(z: Tensor, grad: Tensor, function: str) -> Tensor:
    match function:
        case "silu":
            return torch.ops.aten.silu_backward(grad, z)
        case "gelu":
            return torch.ops.aten.gelu_backward(grad, z)
        case "quick_gelu":  # silu(slope * z) / slope
            return torch.ops.aten.silu_backward(grad, z * QUICK_GELU_SLOPE)
        case "squared_relu":
            return z.relu().mul_(2).mul_(grad)
    raise NotImplementedError(function)


def _gate_and_linear(h: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    gate, linear = h.chunk(2, dim=1)
    if (limit := activation.clamp) is not None:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    return gate, linear + activation.linear_offset if activation.linear_offset else linear


def activate(h: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return _pointwise(h, activation.function)
    gate, linear = _gate_and_linear(h, activation)
    return _pointwise(gate, activation.function).mul_(linear)


def activate_with_grad(h: Tensor, grad: Tensor, activation: Activation, dh: Tensor) -> Tensor:
    """Return act(h), and write the gradient of h to `dh`, given `grad`, the gradient of act(h)."""
    if not activation.gated:
        dh.copy_(_pointwise_grad(h, grad, activation.function))
        return _pointwise(h, activation.function)
    gate, linear = _gate_and_linear(h, activation)
    gated = _pointwise(gate, activation.function)
    d_gate, d_up = dh.chunk(2, dim=1)
    torch.mul(_pointwise_grad(gate, grad, activation.function), linear, out=d_gate)
    torch.mul(grad, gated, out=d_up)
    if (limit := activation.clamp) is not None:
        raw_gate, raw_up = h.chunk(2, dim=1)
        d_gate.masked_fill_(raw_gate > limit, 0)
        d_up.masked_fill_(raw_up.abs() > limit, 0)
    return gated.mul_(linear)
