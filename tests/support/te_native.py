"""PyTorch stand-ins for the functions of `transformer_engine_torch` that the tests reach.

They keep the native code's limits and bad habits: operands must be contiguous and aligned, and
neither padding rows nor the wgrad of an expert with no rows is written.
"""

import contextlib
import enum
import re
import types

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support import oracle, te_quantised
from tests.support.graphs import Graph

_ALWAYS = {"DType": ["kFloat4E2M1"]}


class _NoStandIn(type):
    """A native name that TE may import, put in a table or use as a type, but may not call."""

    def __getattr__(cls, member):
        if member.startswith("_"):
            raise AttributeError(member)
        setattr(cls, member, _NoStandIn(f"{cls.__name__}.{member}", (), {}))
        return getattr(cls, member)

    def __int__(cls):
        return id(cls)  # TE builds tables from the values of enums that no test reaches.

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"transformer_engine_torch.{cls.__name__} has no stand-in")


def _native_names(source):
    """The names that this release's Python expects of its native module."""
    code = "\n".join(path.read_text() for path in source.rglob("*.py"))
    imported = re.findall(r"from transformer_engine_torch import (\([^)]*|.*)", code)
    return {*re.findall(r"\w+", " ".join(imported)), *re.findall(r"tex\.(\w+)", code)}


def native_module(source, cublas):
    """`source` is the wheel's folder `transformer_engine/pytorch`."""
    native = types.ModuleType("transformer_engine_torch")
    vars(native).update({name: _NoStandIn(name, (), {}) for name in _native_names(source)})
    # Each release checks that these have exactly the members that its Python names.
    for name, file in (
        ("DType", "constants.py"),
        ("NVTE_Fused_Attn_Backend", "cpp_extensions/fused_attn.py"),
    ):
        members = re.findall(rf"\b{name}\.(k[A-Z]\w+|NVTE_\w+)[,)]", (source / file).read_text())
        setattr(native, name, enum.IntEnum(name, sorted({*members, *_ALWAYS.get(name, ())})))
    forward = [f"GEMM{n}_{role}" for n in "123" for role in ("INPUT", "WEIGHT", "OUTPUT")]
    backward = [f"GRAD_{role}{n}" for n in "123" for role in ("OUTPUT", "INPUT")]
    native.FP8FwdTensors = enum.IntEnum("FP8FwdTensors", forward, start=0)
    native.FP8BwdTensors = enum.IntEnum("FP8BwdTensors", backward, start=0)
    native.get_cublasLt_version = lambda: cublas
    native.get_num_cublas_streams = native.get_grouped_gemm_setup_workspace_size = lambda *_: 1
    native.splits_to_offsets = _offsets
    native.splits_to_offsets_multi = _several_offsets
    native.te_general_grouped_gemm = _unseen(_gemm_with_host_counts)
    native.te_general_grouped_gemm_for_discrete_in = _unseen(_gemm_with_device_counts)
    native.te_general_grouped_gemm_for_discrete_out = _unseen(_gemm_with_device_counts)
    native.quantize, native.split_quantize = te_quantised.quantize, te_quantised.split_quantize
    native.generic_gemm = _dense_gemm
    native.rmsnorm_fwd, native.rmsnorm_bwd = _rms_norm, _rms_norm_backward
    native.convert_thd_to_bshd, native.convert_bshd_to_thd = _padded, _packed
    native.get_cudnn_version = lambda: 91000
    native.multi_tensor_adam = _adam
    native.multi_tensor_compute_scale_and_scale_inv = te_quantised.scales_from_maxima
    native.compute_amax = lambda tensor, amax: amax.copy_(tensor.abs().max())
    native.dequantize = lambda tensor, *_: te_quantised.values(tensor, rowwise=True)
    native.multi_tensor_l2norm = _l2_norm
    native.multi_tensor_scale = native.multi_tensor_scale_tensor = _scale
    for forward, backward, function in (
        ("swiglu", "dswiglu", lambda h: oracle.activate(h, "swiglu", None, 0)),
        ("clamped_swiglu", "clamped_dswiglu", _clamped_swiglu),
        ("situglu", "dsituglu", lambda h, *caps: oracle.activate(h, "situ_glu", None, 0, caps)),
        ("srelu", "dsrelu", oracle.FUNCTIONS["squared_relu"]),
    ):
        _add_activation(native, forward, backward, function)
    return native


def _unseen(stand_in):
    """A FLOP counter cannot see into a native kernel. A capture must still record it."""

    def call(*args, **kwargs):
        with contextlib.nullcontext() if Graph.capturing else _disable_current_modes():
            return stand_in(*args, **kwargs)

    return call


def _padded(rows, bounds, sequences, length):
    padded = rows.new_zeros(sequences, length, *rows.shape[1:])
    padded[torch.arange(length) < bounds.diff()[:, None]] = rows
    return padded


def _packed(padded, bounds, _):
    return padded[torch.arange(padded.shape[1]) < bounds.diff()[:, None]]


def _offsets(counts, stride):
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]) * stride


def _several_offsets(counts, device, *, strides, include_leading_zero, dtypes, bulk_allocate):
    each = zip(strides, include_leading_zero, dtypes, strict=True)
    return counts, [_offsets(counts, n)[0 if zero else 1 :].to(dtype) for n, zero, dtype in each]


def _gemm(a, transa, b, transb, out, accumulate, bias=0):
    """As cuBLAS has it, in column-major order."""
    a, b = te_quantised.values(a, rowwise=transa), te_quantised.values(b, rowwise=not transb)
    if not len(b):
        return
    assert all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (a, b, out))
    assert a.dtype == b.dtype
    assert out.dtype in (a.dtype, torch.float32)
    product = (b.T if transb else b).float() @ (a.T if transa else a).float() + bias
    assert product.shape == out.shape
    out.copy_(product + out if accumulate else product)


def _gemm_with_host_counts(a, transa, b, transb, out, _, counts, biases, __, single, *rest):
    _gelu, for_gradient, *_, accumulate, _split_accumulator, _sms = rest
    outs = out[0].split(counts) if single else out
    for a_e, b_e, out_e, bias in zip(a, b, outs, biases, strict=True):
        adds_bias = bias.numel() and not for_gradient
        _gemm(a_e, transa, b_e, transb, out_e, accumulate, bias if adds_bias else 0)
        if bias.numel() and for_gradient:
            bias.copy_(b_e.sum(0))
    return biases


def _members(grouped):
    if isinstance(grouped, list):
        assert len(grouped) <= 64
        return grouped
    width, data = grouped.logical_shape[1], grouped.rowwise_data
    places = zip(grouped.tensor_offsets.tolist(), grouped.first_dims.tolist(), strict=False)
    return [data[start : start + rows * width].view(rows, width) for start, rows in places]


def _gemm_with_device_counts(a, transa, b, transb, out, bias, scale, alpha, beta, *_):
    outs, start = _members(out), 0
    for e, (a_e, b_e, out_e) in enumerate(zip(_members(a), _members(b), outs, strict=True)):
        _gemm(a_e, transa, b_e, transb, out_e, accumulate=bool(beta[0]))
        if bias is not None:  # a kernel of its own, so a second rounding
            factor = 1 if scale is None else scale[start : start + len(out_e), None]
            out_e += bias.rowwise_data.view(len(outs), -1)[e].float() * factor
        start += len(out_e)


def _clamped_swiglu(h, limit, alpha, offset=1.0):
    gate, up = h.chunk(2, dim=-1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)


def _add_activation(native, forward, backward, function):
    """Plain before TE 2.19. From then on the kernels multiply by the probabilities too."""

    def scaled(h, scales, _quantizer, *options):
        if options and (interleave := options[-1]):
            h = h.unflatten(1, (-1, 2, interleave)).transpose(1, 2).flatten(1)
        return (function(h.float(), *options[:-1]) * scales[:, None]).to(h.dtype)

    def scaled_backward(grad, h, scales, _quantizer, *options):
        with torch.enable_grad():
            inputs = [tensor.detach().float().requires_grad_() for tensor in (h, scales)]
            output = scaled(*inputs, None, *options[:-1])
            dh, dscales = torch.autograd.grad(output, inputs, grad.float())
        return dh.to(h.dtype), dscales.to(scales.dtype)

    def plain(h, _quantizer, *options):
        return scaled(h, torch.ones(len(h)), None, *options, 0)

    def plain_backward(grad, h, _quantizer, *options):
        return scaled_backward(grad, h, torch.ones(len(h)), None, *options, 0, False)[0]

    setattr(native, forward, plain)
    setattr(native, backward, plain_backward)
    setattr(native, f"scaled_{forward}", scaled)
    setattr(native, f"scaled_{backward}", scaled_backward)


def _dense_gemm(a, transa, b, transb, out, _quantizer, _dtype, bias, *rest, **_):
    *_, for_wgrad, _workspace, _size, accumulate, _split_accumulator = rest
    a, b = te_quantised.values(a, rowwise=transa), te_quantised.values(b, rowwise=not transb)
    a, rows = a.flatten(0, -2), b.flatten(0, -2)
    result = (rows.T if transb else b) @ (a.T if transa else a)
    if bias is not None and not for_wgrad:
        result = result + bias
    if out is not None:
        result = out.copy_(result + out if accumulate else result)
    return result, rows.sum(0) if for_wgrad and bias is not None else None, None, None


def _rms_norm(x, weight, eps, *_):
    scale = (x.float().square().mean(-1) + eps).rsqrt()
    return (x * scale[..., None] * weight).to(x.dtype), None, scale


def _rms_norm_backward(dy, x, scale, weight, *_):
    dy, scale = dy.reshape(x.shape), scale[..., None]
    unit, grad = x * scale, dy * weight
    dx = scale * (grad - unit * (grad * unit).mean(-1, keepdim=True))
    return dx.to(x.dtype), (dy * unit).flatten(0, -2).sum(0).to(weight.dtype)


def _adam(_chunk, _flag, tensors, lr, beta1, beta2, eps, step, decoupled, correct, decay):
    assert isinstance(step, int)
    assert decoupled == correct == 1
    for grad, parameter, mean, square in zip(*tensors, strict=True):
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad * grad, 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        parameter.data -= lr * (update + decay * parameter.data)


def _l2_norm(_chunk, _flag, tensors, _per_tensor):
    return torch.stack([tensor.float().norm() for tensor in tensors[0]]).norm()[None], None


def _scale(_chunk, _flag, tensors, factor):
    for source, target in zip(*tensors, strict=True):
        target.copy_(source * factor)
