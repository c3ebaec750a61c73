"""Stand-ins for the native code under TE's MXFP8, cuDNN's fused grouped GEMMs among it.

The arithmetic is the recipe's: E4M3, with a power of two for each 32 values. Scales lie in plain
row-major order, whatever swizzle is asked for. A table of pointers is a list of tensors.
"""

import sys
import types

import torch

from tests.support import oracle
from tests.support.graphs import as_one_launch

BLOCK, E4M3 = 32, torch.float8_e4m3fn
CUDNN_FRONTEND = "1.26.0"
launched = []  # cuDNN's kernels, by name


def quantised(values, rowwise):
    """The bytes of a matrix, and of its scales along rows or down columns."""
    axis = 1 if rowwise else 0
    blocks = values.detach().float().unflatten(axis, (-1, BLOCK))
    largest = blocks.abs().amax(axis + 1, keepdim=True)
    exponents = (largest / 448).log2().ceil().nan_to_num(0).clamp(-127, 127)
    data = (blocks / 2**exponents).to(E4M3).view(torch.uint8).view(values.shape)
    return data, (exponents + 127).to(torch.uint8).squeeze(axis + 1)


def restored(data, scales, rowwise):
    rows, columns = data.shape
    shape = (rows, columns // BLOCK) if rowwise else (rows // BLOCK, columns)
    factors = 2 ** (scales.view(torch.uint8).reshape(shape).float() - 127)
    return data.view(E4M3).float() * factors.repeat_interleave(BLOCK, 1 if rowwise else 0)


def quantize(tensor, quantizer, out=None, *_):
    from transformer_engine.pytorch import MXFP8Tensor

    matrix, parts = tensor.detach().flatten(0, -2), {}
    for kind, rowwise in (("rowwise", True), ("columnwise", False)):
        data, scales = quantised(matrix, rowwise)
        parts |= {f"{kind}_data": data.view(tensor.shape), f"{kind}_scale_inv": scales}
    if out is None:
        options = {"fp8_dtype": quantizer.dtype, "with_gemm_swizzled_scales": False}
        return MXFP8Tensor(tensor.shape, tensor.dtype, **parts, **options, quantizer=quantizer)
    for name, part in parts.items():
        getattr(out, f"_{name}").copy_(part)
    return out


def values(tensor, rowwise=True):
    kind = "rowwise" if rowwise else "columnwise"
    data, scales = (getattr(tensor, f"_{kind}_{part}") for part in ("data", "scale_inv"))
    return restored(data.flatten(0, -2), scales, rowwise).view(data.shape).bfloat16()


def _group_quantize(tensor, quantizer, groups, sizes, tensor_offsets=None):
    from transformer_engine.pytorch.tensor.storage.grouped_tensor_storage import (
        GroupedTensorStorage,
    )

    rowwise, columnwise = ([t.flatten() for t in quantised(tensor, way)] for way in (True, False))
    return GroupedTensorStorage(
        shape=tuple(tensor.shape),
        dtype=tensor.dtype,
        num_tensors=groups,
        quantizer=quantizer,
        data=rowwise[0],
        scale_inv=rowwise[1],
        columnwise_data=columnwise[0],
        columnwise_scale_inv=columnwise[1],
        first_dims=sizes,
        tensor_offsets=tensor_offsets,
        with_gemm_swizzled_scales=True,
    )


def _spans(ends):
    assert not (ends % 256).any(), "the fused kernels take tiles of 256 rows"
    return [slice(*pair) for pair in zip([0, *ends.tolist()], ends.tolist(), strict=False)]


def _product(a_tensor, sfa_tensor, padded_offsets, b_ptrs, sfb_ptrs, b_major, **_):
    """Surplus rows are left as NaN."""
    rows = restored(a_tensor[..., 0], sfa_tensor.permute(5, 2, 4, 0, 1, 3), rowwise=True)
    weights = [restored(*pair, b_major == "k") for pair in zip(b_ptrs, sfb_ptrs, strict=True)]
    weights = [weight.T if b_major == "k" else weight for weight in weights]
    out = torch.full((len(rows), weights[0].shape[1]), torch.nan)
    for span, weight in zip(_spans(padded_offsets), weights, strict=True):
        out[span] = rows[span] @ weight
    return out


def _with_bias(out, scale, padded_offsets, bias_tensor=None, **_):
    for expert, span in enumerate(_spans(padded_offsets) if bias_tensor is not None else ()):
        out[span] += bias_tensor[:, expert].detach() * scale[span]
    return out


def _activated(h, act_func, linear_offset=0.0, glu_clamp_max=None, geglu_alpha=1.0, **_):
    gate_first = h.unflatten(1, (-1, 2, BLOCK)).transpose(1, 2).flatten(1)
    name = "swiglu" if geglu_alpha == 1 else "quick_geglu"
    return oracle.activate(gate_first, name, glu_clamp_max, linear_offset)


def _both_ways(matrix, rowwise_name):
    result = {}
    for name, scale_name, rowwise in ((rowwise_name, "row", True), ("d_col_tensor", "col", False)):
        data, scales = quantised(matrix, rowwise)
        result[name] = data.view(E4M3)[..., None]
        tiled = scales.view(1, len(matrix) // 128, -1, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
        result[f"sfd_{scale_name}_tensor"] = tiled
    return result


def _glu(prob_tensor, **operands):
    h = _product(**operands)
    h = _with_bias(h, torch.ones(len(h), 1), **operands).bfloat16()
    a = _activated(h.float(), **operands) * prob_tensor[..., 0]
    return {"c_tensor": h[..., None], **_both_ways(a, "d_tensor")}


def _quant(d_tensor, prob_tensor, **operands):
    d_tensor[..., 0] = _with_bias(_product(**operands), prob_tensor[..., 0], **operands)


def _dglu(c_tensor, prob_tensor, dprob_tensor, generate_dbias, **operands):
    with torch.enable_grad():
        h, p = (each[..., 0].detach().float().requires_grad_() for each in (c_tensor, prob_tensor))
        dh, dp = torch.autograd.grad(_activated(h, **operands) * p, (h, p), _product(**operands))
    sums = torch.stack([dh[span].sum(0) for span in _spans(operands["padded_offsets"])])
    return {
        "dprob_tensor": dprob_tensor.add_(dp[..., None]),
        "dbias_tensor": sums[..., None] if generate_dbias else None,
        **_both_ways(dh, "d_row_tensor"),
    }


def _wgrad(a_tensor, b_tensor, sfa_tensor, sfb_tensor, offsets_tensor, wgrad_ptrs, **options):
    dy, x = restored(a_tensor.T, sfa_tensor, False), restored(b_tensor, sfb_tensor, False)
    for span, out in zip(_spans(offsets_tensor), wgrad_ptrs, strict=True):
        product = dy[span].T @ x[span]
        assert product.shape == out.shape
        out.copy_(product + out if options["accumulate_on_output"] else product)


def _recorded(name, kernel):
    def wrapper(**operands):
        launched.append(name)
        return as_one_launch(kernel, **operands)

    return wrapper


def install(native):
    """Before TE is imported."""
    kernels = {"glu": _glu, "dglu": _dglu, "quant": _quant, "wgrad": _wgrad}
    cudnn = sys.modules["cudnn"] = types.ModuleType("cudnn")
    for name, kernel in kernels.items():
        setattr(cudnn, f"grouped_gemm_{name}_wrapper_sm100", _recorded(name, kernel))
    native.group_quantize = _group_quantize
    native.copy_data_ptrs_to_device = lambda tensors, _: tensors
    native.grouped_mlp_experimental.swizzle_scales_and_pack_ptrs_for_discrete_weights = (
        lambda data, scales, *_: (data, scales, None)
    )
    other = native.quantize
    native.quantize = lambda tensor, quantizer, *rest: (
        quantize if type(quantizer).__name__ == "MXFP8Quantizer" else other
    )(tensor, quantizer, *rest)
