import contextlib
from unittest import mock

import pytest

from moe_plugin.backends.gpu.limits import chip_of
from moe_plugin.backends.triton.tiles import FP8_CHIPS
from tests.support.cases import DEVICE, poisoned_allocations, variant_selected


def _with_tiles_of(arch):
    from moe_plugin.backends.triton import support

    if DEVICE.type == "cuda":  # which keeps its own tiles
        if (chip := chip_of(DEVICE)[0]) not in FP8_CHIPS:
            pytest.skip(f"triton has no FP8 kernels for {chip}")
        if arch != "sm_90":
            pytest.skip("this would repeat the other triton case")
        return contextlib.nullcontext()
    tiles_for = support.tiles_for
    return mock.patch.object(support, "tiles_for", lambda _, problem: tiles_for(arch, problem))


@pytest.fixture(params=["torch", "triton_sm_90"])
def backend(request):
    name, _, arch = request.param.partition("_")
    tiles = _with_tiles_of(arch) if arch else contextlib.nullcontext()
    with variant_selected(name), tiles, poisoned_allocations():
        yield name
