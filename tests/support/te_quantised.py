"""Stand-ins for Transformer Engine's native quantisers, on its path with the counts on the host.

Every recipe is rounded as the blockwise one is, and held unscaled.
What tells them apart is the quantiser that TE's Python chose, which is recorded.
"""

import torch

from tests.support import fp8_oracle, te_microscaled

used = set()  # (the quantiser's class, its format)


def quantize(tensor, quantizer, out=None, *_):
    from transformer_engine.pytorch import Float8BlockwiseQTensorStorage

    is_tensorwise = type(quantizer).__name__ in ("Float8Quantizer", "Float8CurrentScalingQuantizer")
    if is_tensorwise and (out is not None or not quantizer.internal):
        return _as_a_parameter(tensor.detach(), quantizer, out)
    shape, tensor = tensor.shape, tensor.flatten(0, -2)
    assert tensor.shape[0] % 16 == tensor.shape[1] % 16 == 0
    fmt = fp8_oracle.E5M2 if "E5M2" in quantizer.dtype.name else fp8_oracle.E4M3
    used.add((type(quantizer).__name__, quantizer.dtype.name))
    tensor = tensor.detach()
    if not len(tensor):
        both = [tensor.clone()] * 2
    elif getattr(quantizer, "block_scaling_dim", 1) == 2:
        both = [fp8_oracle.by_squares(tensor)] * 2
    else:
        both = [fp8_oracle.by_rows(tensor, fmt), fp8_oracle.by_rows(tensor.T, fmt).T]
    rowwise, columnwise = (values.to(tensor.dtype).contiguous().view(shape) for values in both)
    return Float8BlockwiseQTensorStorage(
        *((rowwise, torch.ones(1)) if quantizer.rowwise_usage else (None, None)),
        *((columnwise, torch.ones(1)) if quantizer.columnwise_usage else (None, None)),
        fp8_dtype=quantizer.dtype,
        quantizer=None,
        is_2D_scaled=False,
    )


def _as_a_parameter(tensor, quantizer, out):
    """Real bytes and one scale, which Megatron's optimizer and parameter gather handle."""
    from transformer_engine.pytorch import Float8Tensor

    scale = (
        getattr(quantizer, "scale", None) if type(quantizer).__name__ == "Float8Quantizer" else None
    )
    scale = (448 / tensor.abs().max().float().clamp(min=1e-30) if scale is None else scale).view(1)
    data = (tensor.float() * scale).clamp(-448, 448).to(fp8_oracle.E4M3).view(torch.uint8)
    if out is None:
        options = {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
        return Float8Tensor(
            tensor.shape, tensor.dtype, data=data, fp8_scale_inv=1 / scale, **options
        )
    out._data.copy_(data.view(out._data.shape))
    out._scale_inv.copy_(1 / scale)
    return out


def scales_from_maxima(_chunk, _flag, tensors, limit, *_):
    for largest, scale, inverse in zip(*tensors, strict=True):
        inverse.copy_(1 / scale.copy_(limit / largest))


def split_quantize(tensor, sizes, quantizers, *_, **__):
    return [quantize(*pair) for pair in zip(tensor.split(sizes), quantizers, strict=True)]


def values(operand, rowwise):
    """What a GEMM reads: the orientation whose blocks lie along its sum."""
    if hasattr(operand, "_scale_inv"):
        return (operand._data.view(fp8_oracle.E4M3).float() * operand._scale_inv).bfloat16()
    if type(operand).__name__.startswith("MXFP8"):
        return te_microscaled.values(operand, rowwise)
    if isinstance(operand, torch.Tensor):
        return operand
    return operand._rowwise_data if rowwise else operand._columnwise_data
