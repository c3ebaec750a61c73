"""A token's output has the same bits, whatever else is in its batch. RL relies on that."""

import pytest
import torch

from moe_plugin.backends.gpu.limits import chip_of
from moe_plugin.backends.triton.tiles import FP8_CHIPS
from tests.support import exhaustive
from tests.support.cases import DEVICE, make_layer, variant_selected
from tests.support.routes import gathering


@pytest.mark.parametrize(
    ("variant", "fp8", "fused_gather"),
    [
        ("cuda_sm90", None, False),
        ("triton_descriptors", None, False),
        pytest.param("triton", "blockwise", False, marks=pytest.mark.slow),
        exhaustive("cuda_sm80", None, False),
        exhaustive("triton_pointers", None, False),
        exhaustive("cuda_sm90", None, True),
        exhaustive("triton_descriptors", None, True),
    ],
)
@torch.no_grad()
def test_a_tokens_bits_do_not_depend_on_its_batch(variant, fp8, fused_gather):
    if fp8 and DEVICE.type == "cuda" and chip_of(DEVICE)[0] not in FP8_CHIPS:
        pytest.skip("triton has no FP8 kernels for this GPU")
    with variant_selected(variant) as backend, gathering(fused_gather):
        # Both GEMMs sum over several steps.
        layer = make_layer(backend, 3, hidden=136, ffn=136, dtype=torch.bfloat16, fp8=fp8)
        tokens = torch.randn(140, 136, device=DEVICE, dtype=torch.bfloat16)
        # Far smaller and larger neighbours would show a scale that rows share.
        tokens[1::4] *= 1e6
        tokens[2::4] *= 1e-6
        weights = torch.rand(140, 3, device=DEVICE)
        indices = torch.rand(140, 3, device=DEVICE).argsort(1)
        # These lie in both of an expert's tiles, and change their order.
        few = torch.tensor([136, 64, 131, 0, 7, 90], device=DEVICE)

        whole = layer.routed(tokens, indices, weights)
        assert whole.isfinite().all()
        assert torch.equal(layer.routed(tokens[few], indices[few], weights[few]), whole[few])

        probs = weights[:, 0].contiguous()
        whole = layer(tokens, [0, 140, 0], probs)
        # Among other experts' rows, and followed by padding.
        assert torch.equal(layer(tokens[few], [1, 3, 1], probs[few])[1:4], whole[few[1:4]])
        assert torch.equal(layer(tokens[-1:], [0, 1, 0], probs[-1:]), whole[-1:])
