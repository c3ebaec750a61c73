"""The activations and their gradients in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.activation import QUICK_GELU_SLOPE, Activation


def _softcap(z: Tensor, cap: float | None) -> Tensor:
    return z if cap is None else (z / cap).tanh_().mul_(cap)


def _softcap_grad(z: Tensor, grad: Tensor, cap: float | None) -> Tensor:
    return grad if cap is None else torch.ops.aten.tanh_backward(grad, (z / cap).tanh_())


def _pointwise(z: Tensor, activation: Activation) -> Tensor:
    match activation.function:
        case "silu":
            return F.silu(z)
        case "gelu":
            return F.gelu(z)
        case "tanh_gelu":
            return F.gelu(z, approximate="tanh")
        case "situ":
            return z.sigmoid().mul_(_softcap(z, activation.gate_softcap))
        case "quick_gelu":
            return (z * QUICK_GELU_SLOPE).sigmoid_().mul_(z)
        case "squared_relu":
            return z.relu().square_()
    raise NotImplementedError(activation.function)


def _pointwise_grad(z: Tensor, grad: Tensor, activation: Activation) -> Tensor:
    match activation.function:
        case "silu":
            return torch.ops.aten.silu_backward(grad, z)
        case "gelu":
            return torch.ops.aten.gelu_backward(grad, z)
        case "tanh_gelu":
            return torch.ops.aten.gelu_backward(grad, z, approximate="tanh")
        case "situ":
            cap, sigmoid = activation.gate_softcap, z.sigmoid()
            by_sigmoid = torch.ops.aten.sigmoid_backward(grad * _softcap(z, cap), sigmoid)
            return by_sigmoid.add_(_softcap_grad(z, grad * sigmoid, cap))
        case "quick_gelu":  # silu(slope * z) / slope
            return torch.ops.aten.silu_backward(grad, z * QUICK_GELU_SLOPE)
        case "squared_relu":
            return z.relu().mul_(2).mul_(grad)
    raise NotImplementedError(activation.function)


def _gate_and_linear(h: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    gate, linear = h.chunk(2, dim=1)
    if (limit := activation.clamp) is not None:
        gate, linear = gate.clamp(max=activation.gate_clamp), linear.clamp(-limit, limit)
    linear = _softcap(linear, activation.up_softcap)
    return gate, linear + activation.linear_offset if activation.linear_offset else linear


def activate(h: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return _pointwise(h, activation)
    gate, linear = _gate_and_linear(h, activation)
    return _pointwise(gate, activation).mul_(linear)


def activate_with_grad(h: Tensor, grad: Tensor, activation: Activation, dh: Tensor) -> Tensor:
    """Return act(h), and write the gradient of h to `dh`, given `grad`, the gradient of act(h)."""
    if not activation.gated:
        dh.copy_(_pointwise_grad(h, grad, activation))
        return _pointwise(h, activation)
    gate, linear = _gate_and_linear(h, activation)
    gated = _pointwise(gate, activation)
    d_gate, d_up = dh.chunk(2, dim=1)
    torch.mul(_pointwise_grad(gate, grad, activation), linear, out=d_gate)
    raw_gate, raw_up = h.chunk(2, dim=1)
    torch.mul(_softcap_grad(raw_up, grad, activation.up_softcap), gated, out=d_up)
    if activation.gate_clamp and activation.clamp:
        d_gate.masked_fill_(raw_gate > activation.gate_clamp, 0)
        d_up.masked_fill_(raw_up.abs() > activation.clamp, 0)
    return gated.mul_(linear)
