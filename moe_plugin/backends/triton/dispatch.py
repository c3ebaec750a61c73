"""Starts kernels: through Triton's own dispatch or, in a fraction of its time, directly."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from packaging.version import Version
from torch import Tensor
from triton.knobs import runtime

from moe_plugin.backends.gpu.slots import ALIGNMENT
from moe_plugin.backends.triton.descriptors import Descriptor
from moe_plugin.backends.triton.kernel import Kernel

# The last release with which tests/backends/triton/test_dispatch.py has passed.
_LAST_KNOWN_TRITON = (3, 9)
_thread = threading.local()


class Dispatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._gpu = device if device.type == "cuda" else -1  # which `torch.cuda` takes for none

    def launch(self, kernel: Kernel, programs: int, args: Sequence[Any]) -> None:
        # Triton launches on the current device, which need not be the layer's.
        with torch.cuda.device(self._gpu):
            self._bind_context()
            kernel.function[(programs,)](*kernel.operands(args), **kernel.constants)

    def _bind_context(self) -> None:
        """Triton needs a CUDA context to encode descriptors, and autograd's thread may have none.

        Unlike a device guard, `set_device` binds one even if the device is current already.
        """
        torch.cuda.set_device(self._gpu)
        _thread.has_context = True


class _Form(NamedTuple):
    """A compiled kernel, its launcher, and what that takes around the run-time arguments."""

    compiled: Any  # which keeps it loaded
    run: Callable[..., None]
    before: tuple[Any, ...]
    after: tuple[Any, ...]


class DirectDispatch(Dispatch):
    """Triton chooses and compiles each form of a kernel, and this remembers the choice.

    The key holds all that the choice depends on: the kernel with its constants, the type of each
    operand, and each pointer's dtype and alignment.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._index = device.index or 0
        self._forms: dict[tuple[Any, ...], _Form] = {}

    @functools.cached_property
    def _driver(self) -> Any:
        """Not before the first launch: it may fail to build, which the self-check reports."""
        return triton.runtime.driver.active

    def launch(self, kernel: Kernel, programs: int, args: Sequence[Any]) -> None:
        if _is_profiled() or self._driver.get_current_device() != self._index:
            super().launch(kernel, programs, args)
            return
        if not hasattr(_thread, "has_context"):
            self._bind_context()
        operands = kernel.operands(args)
        facts: list[object] = [kernel]
        for index, operand in enumerate(operands):
            if operand is None or not hasattr(operand, "data_ptr"):
                facts.append(type(operand))
            else:  # Given a tensor, the launcher would ask the driver about its address.
                operands[index] = address = operand.data_ptr()
                facts.append((operand.dtype, "unaligned") if address % ALIGNMENT else operand.dtype)
        key = tuple(facts)
        if (form := self._forms.get(key)) is None:
            form = self._forms[key] = _form_of(kernel, kernel.operands(args))
        _, run, before, after = form
        stream = self._driver.get_current_stream(self._index)
        run(programs, 1, 1, stream, *before, *operands, *after)


def dispatch_for(arch: str, device: torch.device) -> Dispatch:
    is_known = Version(triton.__version__).release[:2] <= _LAST_KNOWN_TRITON
    # On AMD, Triton also specialises on the size of each tensor's storage.
    is_direct = is_known and arch.startswith("sm_") and not runtime.interpret
    return (DirectDispatch if is_direct else Dispatch)(device)


def _is_profiled() -> bool:
    """Triton's launch hooks need what only its own dispatch tells them."""
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    # Each is a chain of hooks, unless it was replaced by one hook or by None.
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _form_of(kernel: Kernel, operands: list[Any]) -> _Form:
    for parameter, operand in zip(kernel.function.params, operands, strict=False):
        any_int = type(operand) is int and parameter.do_not_specialize
        if not (any_int or isinstance(operand, Tensor | Descriptor | None)):
            raise TypeError(
                f"{kernel.name} would be compiled for this {parameter.name} and then run for "
                "others; pass a tensor, a Descriptor, None, or an int in do_not_specialize."
            )
    compiled = kernel.compiled_for(operands)
    run = compiled.run  # which loads the kernel, and so comes before `function`
    no_hooks = (None, None, None)
    after = tuple(kernel.constants[name] for name in kernel.function.arg_names[len(operands) :])
    return _Form(compiled, run, (compiled.function, compiled.packed_metadata, *no_hooks), after)
