"""Gives a thread a CUDA context.

Autograd's thread for the first GPU may have none. Triton binds one when it launches, but before
that it encodes the descriptors, which needs one too.
"""

import ctypes
import threading
from typing import Any


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def ensure_context(index: int) -> None:
    """If this thread has none, bind the one that torch uses for that GPU."""
    if _thread.has_context:
        return
    context, device = ctypes.c_void_p(), ctypes.c_int()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        _call("cuDeviceGet", ctypes.byref(device), index)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        _call("cuCtxSetCurrent", context)
    _thread.has_context = True


def _call(name: str, *arguments: Any) -> None:
    """Through ctypes, because this backend does not need `cuda-bindings`."""
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}.")
