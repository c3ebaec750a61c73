"""Runs each file of on_te in a process that has Transformer Engine's Python, as on Blackwell."""

from pathlib import Path

import pytest

from moe_plugin.megatron.versions import megatron_at_least
from tests.support import exhaustive
from tests.support.te_source import BLACKWELL, passes_under

FOLDER = Path(__file__).with_name("on_te")


@pytest.mark.current
@pytest.mark.skipif(not megatron_at_least("0.21"), reason="they are written for megatron-core 0.21")
@pytest.mark.parametrize(
    ("files", "marks", "passes"),
    [
        ("bridge interleaving routing", "not exhaustive", 13),
        ("cuda_graphs offloading quantised_parameters recipes", "not exhaustive", 22),
        ("blockwise_experts trainer", "not exhaustive", 6),
        exhaustive("cuda_graphs", "exhaustive", 2),
    ],
)
def test_on_te(files, marks, passes):
    paths = [str(FOLDER / f"test_{name}.py") for name in files.split()]
    assert passes_under(BLACKWELL, "-m", marks, *paths) == passes
