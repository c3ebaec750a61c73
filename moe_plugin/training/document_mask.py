"""Keeps attention within documents.

In place of a mask, the model is given the documents' bounds in the micro-batch, its samples end to
end. Megatron hands that argument down to each layer's attention, under recomputation too. Rotary
positions are relative, so they need no reset, and nothing else in the model changes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import Attention
from torch import Tensor, nn

from moe_plugin.errors import SettingError


def mask_documents(model: nn.Module) -> None:
    for attention in (module for module in model.modules() if isinstance(module, Attention)):
        core = attention.core_attention
        if attention.config.transformer_impl == "transformer_engine":
            core.forward = functools.partial(_packed, core.forward)
            continue
        if attention.config.masked_softmax_fusion:
            raise SettingError(
                "model.masked_softmax_fusion=True would ignore data.mask_documents; unset one."
            )
        # Megatron 0.16 would put the window's mask in place of ours.
        window, core.scale_mask_softmax.window_size = core.scale_mask_softmax.window_size, None
        core.forward = functools.partial(_masked, core.forward, window[0] if window else -1)


def _masked(
    attend: Callable, reach: int, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, **options: Any
) -> Tensor:
    length, samples = q.shape[:2]
    places = torch.arange(samples * length, dtype=bounds.dtype, device=q.device)
    documents = torch.bucketize(places, bounds, right=True).view(samples, 1, length)
    behind = places[:length, None] - places[:length]
    hidden = (behind < 0) | (behind > (length if reach < 0 else reach))
    return attend(q, k, v, hidden | (documents[..., None] != documents[..., None, :]), **options)


def _packed(
    attend: Callable, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, **options: Any
) -> Tensor:
    """Transformer Engine's fused attention takes no mask, but sequences of any lengths."""
    length, samples = q.shape[:2]
    options["packed_seq_params"] = PackedSeqParams(
        "thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=length, max_seqlen_kv=length
    )
    packed = (each.transpose(0, 1).flatten(0, 1).contiguous() for each in (q, k, v))
    output = attend(*packed, None, **options)
    return output.reshape(samples, length, -1).transpose(0, 1).contiguous()
