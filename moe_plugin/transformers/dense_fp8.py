"""The weights of a block-FP8 checkpoint that are not the experts'.

They are a small part of it, so they are expanded as they load, and every module and adapter can
then treat them as usual. Each module remembers its scales, so that saving can pack it again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from moe_plugin.backends.storage import E4M3, Layout, Storage
from moe_plugin.backends.torch.decoding import decoded, scale_of_each_row


class DecodeDense(Fp8Dequantize):
    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        if "weight_scale_inv" in input_dict:
            path, _, _ = kwargs["full_layer_name"].rpartition(".")
            [scales] = input_dict["weight_scale_inv"]
            # Neither a parameter nor a buffer, so that no cast of the model reaches it.
            kwargs["model"].get_submodule(path).checkpoint_scales = scales.to("cpu", copy=True)
        return super().convert(input_dict, **kwargs)

    def _dequantize_one(
        self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None
    ) -> Tensor:
        """transformers infers the block from the shapes, which is wrong if the last is partial.

        DeepSeek-V3 has such a weight, with 576 rows.
        """
        layout = _layout(quantized, scales, self.hf_quantizer.quantization_config.weight_block_size)
        if layout is None or quantized.dtype != torch.float8_e4m3fn:
            return super()._dequantize_one(quantized, scales, output_dtype)
        return decoded(quantized, scales, layout, output_dtype or torch.float32)


def packed_again(module: Any, block: Sequence[int]) -> Tensor | None:
    """The codes that the module's weight was decoded from, or None if no codes would give it now.

    A 16-bit weight has more precision than a code, so dividing by the scale and rounding finds it.
    """
    weight = module.weight.detach()
    if type(weight) is not Tensor or weight.is_meta:  # spread over ranks, or offloaded
        return None
    scales = module.checkpoint_scales.to(weight.device)
    if (layout := _layout(weight, scales, block)) is None:
        return None
    by_element = scale_of_each_row(scales, layout).repeat_interleave(layout.block_columns, dim=1)
    codes = (weight.float() / by_element[:, : layout.columns]).to(torch.float8_e4m3fn)
    return codes.cpu() if decoded(codes, scales, layout, weight.dtype).equal(weight) else None


def _layout(weight: Tensor, scales: Tensor, block: Sequence[int]) -> Layout | None:
    """None unless it is a matrix with a scale for each of the config's blocks."""
    if weight.dim() != 2:
        return None
    layout = Storage(E4M3, block[0], block[1]).layout(*weight.shape)
    return layout if scales.shape == layout.scales_shape else None
