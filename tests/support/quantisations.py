"""Counts the times that a projection's weights are quantised."""

import contextlib
from unittest import mock

from moe_plugin.backends.torch.fp8 import TorchFp8Kernels
from moe_plugin.backends.triton.launch_fp8 import weight_slots


@contextlib.contextmanager
def quantisations():
    """Yields a function that gives the number so far. `triton` finds the slots once a launch."""
    plain = TorchFp8Kernels.prepare_weight
    with (
        mock.patch.object(TorchFp8Kernels, "prepare_weight", autospec=True, side_effect=plain) as a,
        mock.patch("moe_plugin.backends.triton.launch_fp8.weight_slots", wraps=weight_slots) as b,
    ):
        yield lambda: a.call_count + b.call_count
