import gc
import os
from pathlib import Path

# Tests run side by side, one to a core. The libraries read this when they are imported.
os.environ["OMP_NUM_THREADS"] = "1"
# NVIDIA's images set this to 1, and the tolerances for fp32 do not allow TF32.
os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported. Tests that compile start a process without it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        ""  # The commands would refuse a GPU that torch cannot use.
    )

# The tests are a stricter check, and each self-check would start a process.
os.environ["MOE_PLUGIN_SELF_CHECK"] = "0"

# Tests leave the user's cache alone.
os.environ.setdefault("MOE_PLUGIN_CACHE", str(Path(__file__).parents[1] / "build" / "cache"))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_sessionstart():
    from tests.support.interpreter import speed_up_interpreter

    speed_up_interpreter()


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    from tests.support.thinning import thin

    thin(items, torch.cuda.is_available())
    gc.freeze()  # Triton's interpreter would have the collector walk every import again and again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU; scripts/gpu_check.sh runs it")
