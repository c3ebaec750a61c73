"""Runs each file of on_te in a process that has Transformer Engine's Python, as on Blackwell."""

import pytest

from moe_plugin.megatron.versions import megatron_at_least
from tests.support import exhaustive
from tests.support.te_source import BLACKWELL, check_under


@pytest.mark.current
@pytest.mark.skipif(not megatron_at_least("0.21"), reason="they are written for megatron-core 0.21")
@pytest.mark.parametrize(
    ("names", "marks"),
    [
        ("bridge families interleaving lora routing", "not exhaustive"),
        ("cuda_graphs offloading quantised_parameters recipes", "not exhaustive"),
        ("blockwise_experts trainer", "not exhaustive"),
        exhaustive("compare", "exhaustive"),
        exhaustive("cuda_graphs families lora verification", "exhaustive"),
    ],
)
def test_on_te(names, marks):
    files = [f"tests/megatron/on_te/test_{name}.py" for name in names.split()]
    check_under(BLACKWELL, files, marks)
