"""Stands in for `cuda.bindings.driver`, and refuses what the driver's manual says it refuses."""

import ctypes
import functools
import logging
import pickle
from dataclasses import dataclass
from pathlib import Path

from cuda.bindings import driver as cu

from moe_plugin.backends.cuda.compiler import Compiled
from moe_plugin.backends.cuda.kernel import Kernel
from tests.emulator import build
from tests.emulator.device import Device
from tests.emulator.tensor_map import Tiled

logger = logging.getLogger(__name__)

STREAM = 0x57EA  # torch's current one
_CONTEXT = 0xC0DE  # the primary context's handle
_MAX_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
# From the CUDA programming guide, and not from tiles.py, which this checks.
_SHARED_KILOBYTES = {"sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_90": 227}


class _RefusedError(Exception):
    """Its arguments are a status and the rule that was broken."""


def _require(holds: object, status: str, rule: str) -> None:
    if not holds:
        raise _RefusedError(getattr(cu.CUresult, f"CUDA_ERROR_{status}"), rule)


def _entry_point(method):
    """As the bindings do, return the status first. The log says what a status cannot."""

    @functools.wraps(method)
    def call(*arguments):
        try:
            result = method(*arguments)
        except _RefusedError as refusal:
            status, rule = refusal.args
            logger.error("%s requires that %s", method.__name__, rule)
            return status, None
        return (cu.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

    return call


def compiled(kernel: Kernel, arch: str) -> Compiled:
    """Stands in for NVRTC. The driver builds the kernel when it loads this."""
    return Compiled(pickle.dumps((kernel, arch)), log="")


@dataclass
class _Function:
    kernel: Kernel
    library: ctypes.CDLL
    max_shared_bytes: int = 48 * 1024


class Driver:
    def __init__(self, device: Device, sources: Path) -> None:
        self.device, self.sources = device, sources
        self.initialised = False
        self.contexts: list[int] = []  # as on autograd's threads, none is current at first

    def __getattr__(self, name: str):
        """Types and enumerations are the real ones."""
        if not isinstance(found := getattr(cu, name), type):
            raise NotImplementedError(f"{name} is not modelled; add it to {__file__}.")
        return found

    @_entry_point
    def cuInit(self, flags):
        _require(flags == 0, "INVALID_VALUE", "the flags are 0")
        self.initialised = True

    @_entry_point
    def cuDeviceGet(self, ordinal):
        _require(self.initialised, "NOT_INITIALIZED", "cuInit came first")
        return self.device

    @_entry_point
    def cuDevicePrimaryCtxRetain(self, device):
        _require(device is self.device, "INVALID_DEVICE", "the device is from cuDeviceGet")
        return _CONTEXT

    @_entry_point
    def cuCtxGetCurrent(self):
        return self.contexts[-1] if self.contexts else 0

    @_entry_point
    def cuCtxPushCurrent(self, context):
        _require(context == _CONTEXT, "INVALID_CONTEXT", "the context was retained")
        self.contexts.append(context)

    @_entry_point
    def cuCtxPopCurrent(self):
        self._require_context()
        return self.contexts.pop()

    @_entry_point
    def cuModuleLoadData(self, cubin):
        self._require_context()
        kernel, arch = pickle.loads(cubin)
        _require(arch == self.device.arch, "NO_BINARY_FOR_GPU", "the cubin is for this GPU")
        return _Function(kernel, build.kernel(kernel.source, self.sources))

    @_entry_point
    def cuModuleGetFunction(self, module, name):
        self._require_context()
        _require(name == module.kernel.name.encode(), "NOT_FOUND", "the module has that name")
        return module

    @_entry_point
    def cuFuncSetAttribute(self, function, attribute, value):
        self._require_context()
        if attribute != _MAX_SHARED:
            raise NotImplementedError(f"{attribute.name} is not modelled.")
        limit = _SHARED_KILOBYTES[self.device.arch] * 1024
        _require(0 <= value <= limit, "INVALID_VALUE", f"shared memory is at most {limit} bytes")
        function.max_shared_bytes = value

    @_entry_point
    def cuTensorMapEncodeTiled(self, *arguments):
        self._require_context()
        _require(self.device.arch == "sm_90", "NOT_SUPPORTED", "the GPU has TMA")
        tiled = Tiled(*arguments)
        broken = tiled.broken_rules()
        _require(not broken, "INVALID_VALUE", " and ".join(broken))
        return tiled.encoded()

    @_entry_point
    def cuLaunchKernel(self, function, *arguments):
        self._require_context()
        blocks, grid_y, grid_z, threads, block_y, block_z, shared, *rest = arguments
        stream, parameters, extra = rest
        if (grid_y, grid_z, block_y, block_z, extra) != (1, 1, 1, 1, 0):
            raise NotImplementedError("Only one-dimensional launches are modelled.")
        kernel = function.kernel
        _require(stream == STREAM, "INVALID_HANDLE", "the stream is torch's current one")
        _require(1 <= blocks < 2**31, "INVALID_VALUE", "the grid has 1 to 2^31 - 1 blocks")
        _require(1 <= threads <= kernel.threads, "INVALID_VALUE", "launch bounds hold")
        _require(blocks % kernel.cluster == 0, "INVALID_CLUSTER_SIZE", "clusters are whole")
        _require(shared <= function.max_shared_bytes, "INVALID_VALUE", "shared memory was allowed")
        parameter = ctypes.c_void_p.from_address(parameters).value
        self.device.run(kernel, function.library, blocks, threads, shared, parameter)

    def _require_context(self) -> None:
        _require(self.contexts[-1:] == [_CONTEXT], "INVALID_CONTEXT", "our context is current")
