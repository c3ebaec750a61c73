"""A GPU that launches nothing, so that the backends' host code runs on a machine with no GPU.

Only the driver's library is replaced: Triton's launcher and `cuda.bindings` do their real work.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from moe_plugin.errors import SettingError

_LIBRARY = "libcuda.so.1"
_SOURCE = Path(__file__).with_name("idle_libcuda.c")
_NUM_SMS = 132  # an H100's


@contextlib.contextmanager
def idle_driver_for_new_processes() -> Iterator[None]:
    """Processes started inside load it in place of any real driver."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, _LIBRARY)
        _build(library)
        preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}"
        with mock.patch.dict(os.environ, LD_PRELOAD=preloaded, TRITON_LIBCUDA_PATH=folder):
            # Either would have Triton do something other than compile for the GPU.
            os.environ.pop("TRITON_INTERPRET", None)
            os.environ.pop("TRITON_OVERRIDE_ARCH", None)
            yield


def _build(library: Path) -> None:
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]  # as Triton does
    if (compiler := next(filter(shutil.which, names), None)) is None:
        raise SettingError(
            f"--mode host needs a C compiler, and there is no {' or '.join(names)}; "
            "install gcc, or name one in CC."
        )
    options = ["-shared", "-fPIC", "-O2", f"-Wl,-soname,{_LIBRARY}"]
    subprocess.run([compiler, *options, "-o", library, _SOURCE, "-ldl"], check=True)


class IdleGpu:
    """Takes over the GPU backends for good, which only a process of its own can afford."""

    def __init__(self, capability: tuple[int, int]) -> None:
        self.library = ctypes.CDLL(_LIBRARY)
        if not hasattr(self.library, "idle_launches"):
            raise RuntimeError(f"LD_PRELOAD did not replace {_LIBRARY}, so kernels would run.")
        self.backends: list[str] = []  # those whose packages are installed
        target = "sm_{}{}".format(*capability), _NUM_SMS
        with contextlib.suppress(ImportError):
            _take_over_cuda(target)
            self.backends.append("cuda")
        with contextlib.suppress(ImportError):
            _take_over_triton(target, capability)
            self.backends.append("triton")

    @property
    def launches(self) -> int:
        return ctypes.c_int64.in_dll(self.library, "idle_launches").value

    @property
    def kernels_loaded(self) -> int:
        """Each takes one compilation."""
        return ctypes.c_int64.in_dll(self.library, "idle_loads").value


@functools.cache
def idle_gpu(capability: tuple[int, int] = (9, 0)) -> IdleGpu:
    return IdleGpu(capability)


def _take_over_cuda(target: tuple[str, int]) -> None:
    from moe_plugin.backends.cuda import compiler, driver, support

    idle = driver.Driver(torch.device("cuda", 0), target[0])
    mock.patch.object(support, "target", return_value=target).start()
    mock.patch.object(driver, "driver_for", return_value=idle).start()
    mock.patch.object(compiler, "compiled", return_value=compiler.Compiled(b"\0", "")).start()
    torch._C._cuda_getCurrentRawStream = lambda device: 0  # a mock would be timed
    driver.cu.cuCtxSetCurrent(idle.context)  # as PyTorch does when it allocates the weights


def _take_over_triton(target: tuple[str, int], capability: tuple[int, int]) -> None:
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from moe_plugin.backends.triton import support

    idle = CudaDriver()  # which would ask PyTorch for these three
    idle.get_current_device = lambda: 0
    idle.get_current_stream = lambda device: 0
    idle.get_device_capability = lambda device: capability
    triton.runtime.driver.set_active(idle)
    # The real one binds the GPU's primary context, which is number 1 in the idle driver.
    bind = ctypes.CDLL(_LIBRARY).cuCtxSetCurrent
    torch.cuda.set_device = lambda device: bind(ctypes.c_int64(1))
    mock.patch.object(support, "target", return_value=target).start()
