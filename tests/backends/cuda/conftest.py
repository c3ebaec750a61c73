import pytest

from tests.support.cases import DEVICE


@pytest.fixture(autouse=True)
def _needs_tensors_on_the_cpu():
    if DEVICE.type != "cpu":
        pytest.skip("the emulator takes tensors on the CPU; set CUDA_VISIBLE_DEVICES=''")
