"""Compiles kernels with NVRTC, through the cache. This needs neither a GPU nor a driver."""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from moe_plugin.backends.cuda.kernel import SOURCES, Kernel
from moe_plugin.backends.gpu import cache

_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=--verbose")


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with the assembler's report of registers and spills


def nvrtc_version() -> tuple[int, ...]:
    """Raises if the library is missing."""
    return tuple(_checked(nvrtc.nvrtcVersion()))


def compiled(kernel: Kernel, arch: str) -> Compiled:
    inputs = (kernel.source, cache.digest_of_sources(SOURCES), _OPTIONS, nvrtc_version())
    name = cache.entry_name(f"{kernel.name}-{arch}", *inputs)
    if stored := cache.read(name):
        log, _, cubin = stored.partition(b"\0")
        return Compiled(cubin, log.decode())
    result = _compile(kernel, arch)
    cache.write(name, result.log.encode() + b"\0" + result.cubin)
    return result


def _compile(kernel: Kernel, arch: str) -> Compiled:
    target = "sm_90a" if arch == "sm_90" else arch  # only that has wgmma
    options = [*_OPTIONS, f"--gpu-architecture={target}", f"--include-path={SOURCES}"]
    [program] = _checked(nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], []))
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.replace(b"\0", b"").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {kernel.name} for {target}:\n{text}")
        return Compiled(_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    [size] = _checked(get_size(program))
    output = bytearray(size)
    _checked(get(program, output))
    return bytes(output)


def _checked(returned: tuple[Any, ...]) -> list[Any]:
    status, *results = returned
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}.")
    return results
