"""Stands in for CUDA graph capture where there is no GPU."""

from unittest import mock


def record_launches(function, device):
    """As in a capture, launches are recorded with their arguments and not run."""
    from moe_plugin.backends.cuda.launch import CudaKernels
    from moe_plugin.backends.triton.dispatch import Dispatch

    launches = []

    def recorder(launch):
        return lambda *args: launches.append((launch, args))

    with (
        mock.patch.object(CudaKernels, "_launch", recorder(CudaKernels._launch)),
        mock.patch.object(Dispatch, "launch", recorder(Dispatch.launch)),
    ):
        outputs = function()

    def replay():
        for launch, args in launches:
            launch(*args)

    return replay, outputs
