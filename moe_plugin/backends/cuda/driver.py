"""The calls to the CUDA driver, each with its return code checked."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cu

from moe_plugin.backends.cuda import compiler
from moe_plugin.backends.cuda.kernel import Kernel

TENSOR_MAP_BYTES = 128
_MAP_TYPES = {
    torch.bfloat16: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    torch.float16: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    torch.float32: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}


class TensorMap(NamedTuple):
    """A tensor as the copy engine sees it. Dimensions are innermost first."""

    dtype: torch.dtype
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all dimensions but the first
    box: tuple[int, ...]


class Driver:
    """One GPU, in the context that torch uses for it."""

    def __init__(self, device: torch.device, arch: str) -> None:
        self.device, self.arch = device, arch
        _call(cu.cuInit, 0)
        self.context = _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, device.index))
        self.functions: dict[Kernel, Any] = {}

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        """On torch's current stream. The kernel has one parameter, which the driver copies."""
        function = self.functions.get(kernel) or self._load(kernel)
        shape = (blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)  # builds no `Stream`
        parameters = ctypes.c_char_p(arguments)
        self._call(cu.cuLaunchKernel, function, *shape, stream, ctypes.addressof(parameters), 0)

    def encode(self, tensor: TensorMap) -> bytes:
        encoded = self._call(
            cu.cuTensorMapEncodeTiled,
            _MAP_TYPES[tensor.dtype],
            len(tensor.sizes),
            tensor.address,
            [cu.cuuint64_t(size) for size in tensor.sizes],
            [cu.cuuint64_t(stride) for stride in tensor.strides],
            [cu.cuuint32_t(size) for size in tensor.box],
            [cu.cuuint32_t(1) for _ in tensor.box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which fills with zeros
        )
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)

    def _load(self, kernel: Kernel) -> Any:
        module = self._call(cu.cuModuleLoadData, compiler.compiled(kernel, self.arch).cubin)
        function = self._call(cu.cuModuleGetFunction, module, kernel.name.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(cu.cuFuncSetAttribute, function, limit, kernel.shared_bytes)
        self.functions[kernel] = function
        return function

    def _call(self, function: Any, *arguments: Any) -> Any:
        status, current = cu.cuCtxGetCurrent()
        if not status and int(current) == int(self.context):
            return _checked(function, function(*arguments))
        # The calling thread has another GPU's context or, as autograd's can, none.
        _call(cu.cuCtxPushCurrent, self.context)
        try:
            return _call(function, *arguments)
        finally:
            _call(cu.cuCtxPopCurrent)


@functools.cache
def driver_for(device: torch.device, arch: str) -> Driver:
    return Driver(device, arch)


def _call(function: Any, *arguments: Any) -> Any:
    return _checked(function, function(*arguments))


def _checked(function: Any, results: tuple[Any, ...]) -> Any:
    if status := results[0]:
        raise RuntimeError(f"{function.__name__} failed with {status.name}.")
    return results[1] if len(results) > 1 else None
