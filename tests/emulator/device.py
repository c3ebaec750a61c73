"""An emulated GPU: runs a compiled kernel's grid, and raises at its first fault."""

import ctypes
import enum
from dataclasses import dataclass, field

from moe_plugin.backends.cuda.kernel import Kernel
from tests.emulator import build


class KernelFault(AssertionError):
    """The kernel did what would hang, trap or be undefined on a GPU."""


class Schedule(enum.IntEnum):
    """Who runs whenever several could."""

    FORWARD = 0  # the first warp; TMA loads land only when no warp can run
    BACKWARD = 1  # the last warp; TMA loads land at once
    SHUFFLED = 2  # an order that keeps changing


class Extent(ctypes.Structure):
    _fields_ = (("start", ctypes.c_uint64), ("bytes", ctypes.c_uint64))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("parameter", ctypes.c_void_p),
        ("extents", ctypes.POINTER(Extent)),
        ("num_extents", ctypes.c_int),
        ("blocks", ctypes.c_int),
        ("threads", ctypes.c_int),
        ("cluster", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("resident_blocks", ctypes.c_int),
        ("schedule", ctypes.c_int),
        ("seed", ctypes.c_uint32),
    )


@dataclass
class Device:
    arch: str
    num_sms: int
    schedule: Schedule
    launched: list[Kernel] = field(default_factory=list)
    stops_at_assertions: bool = True  # as a GPU does, by the next synchronisation
    # What the driver cannot know about the next launch.
    extents: list[Extent] = field(default_factory=list)
    packed_bytes: int = 0

    def run(
        self,
        kernel: Kernel,
        library: ctypes.CDLL,
        blocks: int,
        threads: int,
        shared_bytes: int,
        parameter: int,
    ) -> None:
        struct_bytes = ctypes.c_int.in_dll(library, "parameter_bytes").value
        if not 0 <= self.packed_bytes - struct_bytes < 64:  # `packed` pads to a multiple of 64
            raise KernelFault(
                f"{kernel.name} takes {struct_bytes} bytes, but {self.packed_bytes} were packed"
            )
        self.launched.append(kernel)
        launch = _Launch(
            run_thread=ctypes.cast(library.run_thread, ctypes.c_void_p),
            parameter=parameter,
            extents=(Extent * len(self.extents))(*self.extents),
            num_extents=len(self.extents),
            blocks=blocks,
            threads=threads,
            cluster=kernel.cluster,
            shared_bytes=shared_bytes,
            resident_blocks=self.num_sms,
            schedule=self.schedule,
            seed=len(self.launched),
        )
        run_grid = build.runtime().run_grid
        run_grid.restype = ctypes.c_char_p
        assertion = ctypes.c_char_p.in_dll(build.runtime(), "failed_assertion")
        assertion.value = None
        if message := run_grid(ctypes.byref(launch)):
            raise KernelFault(f"{kernel.name}, {self.schedule.name} schedule: {message.decode()}")
        if assertion.value and self.stops_at_assertions:
            raise RuntimeError(f"device-side assert in {kernel.name}: {assertion.value.decode()}")
