"""Shows what Triton's real launcher hands to the driver. For a process with the idle driver."""

import ctypes
import functools
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import triton
import triton.language as tl

from moe_plugin.backends.triton.dispatch import DirectDispatch, Dispatch
from scripts.host_time.idle_gpu import idle_gpu

STREAM = 0x57EA
_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^\n\[]*(?:\[(\d+)\])?")
_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))


@functools.cache
def observed_launches(capability):
    """A list that gains every launch from now on. Each compiled form has its own `function`."""
    library, launches, sizes_of = idle_gpu(capability).library, [], {}
    triton.runtime.driver.active.get_current_stream = lambda device: STREAM

    def loaded(module, function, name, files, digest):
        [ptx] = [Path(path).read_text() for file, path in files.items() if file.endswith(".ptx")]
        declared = _PARAMETER.findall(re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1])
        sizes_of[function] = [int(bits) // 8 * int(length or 1) for bits, length in declared]

    def launched(config, function, parameters):
        *sizes, stream = struct.unpack("7IQ", ctypes.string_at(config, 40))
        values = tuple(ctypes.string_at(parameters[i], n) for i, n in enumerate(sizes_of[function]))
        seen = {"function": function, "sizes": sizes, "stream": stream, "parameters": values}
        launches.append(SimpleNamespace(**seen))

    triton.knobs.runtime.kernel_load_end_hook.add(loaded)
    library.observer = _OBSERVER(launched)  # which must outlive this call
    address = ctypes.cast(library.observer, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "idle_observer").value = address
    return launches


class BothWays(DirectDispatch):
    """Makes each launch directly, and then through Triton."""

    def launch(self, *arguments):
        super().launch(*arguments)
        Dispatch.launch(self, *arguments)


@triton.jit(do_not_specialize=["number"])
def probe(pointer, descriptor, number, SCALE: tl.constexpr):
    """Takes one argument of each kind, and compiles quickly."""
    value = number * SCALE
    if descriptor is not None:
        value += tl.sum(descriptor.load([0, 0, 0, 0]).to(tl.float32))
    if pointer is not None:
        tl.store(pointer + tl.arange(0, 256), value)
