"""The option `verify` on the `te` backend."""

import pytest
import torch

from tests.megatron.test_verification import BF16, complaint, train_with_and_without
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.exhaustive
FUSED = {"hidden_size": 128, "moe_ffn_hidden_size": 128, "moe_mlp_glu_interleave_size": 32}


@pytest.mark.parametrize(
    ("plugin", "settings"), [({"delay_wgrad": True}, {}), ({"fp8": "mxfp8"}, FUSED)], ids=str
)
def test_it_passes_and_changes_no_bit(plugin, settings):
    arguments = plugin | {"backend": "te"}, BF16 | settings
    [(count, lines)] = on_ranks(1, train_with_and_without, *arguments)
    assert (count, sum("after micro-batch 3" in line for line in lines)) == (6, 2)


def test_it_passes_in_inference_mode():
    plugin = {"backend": "te", "fused_routing": False}
    assert on_ranks(1, complaint, None, plugin, torch.inference_mode, **BF16) == [None]
