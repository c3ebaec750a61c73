"""Puts an emulated GPU under the `cuda` backend, whose own launch code then runs unchanged."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from moe_plugin.backends import shared_engine
from moe_plugin.backends.cuda import compiler, driver, launch, support
from moe_plugin.backends.cuda.arguments import Arguments
from moe_plugin.backends.cuda.kernel import SOURCES
from moe_plugin.backends.gpu.slots import Slots
from tests.emulator.device import Device, Extent, Schedule
from tests.emulator.driver import STREAM, Driver, compiled


@contextlib.contextmanager
def emulated_gpu(
    arch: str, schedule: Schedule = Schedule.SHUFFLED, num_sms: int = 4, sources: Path = SOURCES
) -> Iterator[Device]:
    """Inside, `backend="cuda"` takes tensors on the CPU."""
    device = Device(arch, num_sms, schedule)
    bindings = Driver(device, sources)
    with (
        mock.patch.object(driver, "cu", bindings),
        mock.patch.object(compiler, "compiled", compiled),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", return_value=STREAM, create=True),
        mock.patch.object(support, "target", return_value=(arch, num_sms)),
        mock.patch.object(launch, "Arguments", _reporting_to(device)),
    ):
        _forget_devices()
        try:
            yield device
        finally:
            _forget_devices()
    assert not bindings.contexts, "a context was pushed and never popped"


def _forget_devices() -> None:
    shared_engine.cache_clear()
    driver.driver_for.cache_clear()


def _extents(slots: Slots | None, dimensions: int) -> tuple[Extent, ...]:
    if slots is None:
        return ()
    size = slots.base.shape[-dimensions:].numel() * slots.base.itemsize
    return tuple(Extent(slots.base.data_ptr() + gap, size) for gap in slots.distances.tolist())


def _reporting_to(device: Device) -> type[Arguments]:
    class ReportedArguments(Arguments):
        """Tells the device which bytes a launch may touch: those of its tensors, and no more."""

        experts = ()

        def expert_matrices(self, slots, *rest):
            self.experts += _extents(slots, dimensions=2)
            return super().expert_matrices(slots, *rest)

        def gemm_fields(self, slots, *rest):
            self.experts += _extents(slots, dimensions=1)
            return super().gemm_fields(slots, *rest)

        def packed(self):
            data = super().packed()
            device.packed_bytes = len(data)
            whole = [Extent(t.data_ptr(), t.nbytes) for t in self.tensors if t is not None]
            device.extents = [*whole, *self.experts]
            return data

    return ReportedArguments
