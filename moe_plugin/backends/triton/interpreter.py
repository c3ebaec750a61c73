"""Makes Triton's CPU interpreter compute what a GPU computes. Never used on a GPU.

Each patch is for a bug of Triton 3.6 to 3.9, and replaces a private name of the interpreter.
Without them, `TRITON_INTERPRET=1` would give wrong numbers in bf16 and FP8, with no error.
"""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The types that NumPy lacks, which the interpreter holds as unsigned integers.
_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


@functools.cache
def repair_interpreter() -> None:
    _convert_narrow_floats_with_torch()
    _add_descriptor_reduce()
    _add_inline_fma()
    _allow_run_time_loop_bounds()


def _convert_narrow_floats_with_torch() -> None:
    """The interpreter rounds bf16 and FP8 wrongly, and multiplies bf16's bits as integers."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    fp_to_fp = InterpreterBuilder.create_fp_to_fp

    def widened(values: TensorHandle) -> TensorHandle:
        if values.dtype.scalar.name not in _NARROW:
            return values
        dtype, _ = _NARROW[values.dtype.scalar.name]
        return TensorHandle(torch.tensor(values.data).view(dtype).float().numpy(), tl.float32)

    def cast_impl(self: Any, source: TensorHandle, to: tl.dtype) -> TensorHandle:
        if to.scalar.name not in _NARROW:
            return cast(self, widened(source), to)
        dtype, bits = _NARROW[to.scalar.name]
        values = torch.from_numpy(widened(source).data.astype(np.float32))
        if dtype != torch.bfloat16:  # a GPU's conversion to FP8 saturates
            values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        return TensorHandle(values.to(dtype).view(bits).numpy(), to.scalar)

    def create_fp_to_fp(self: Any, source: TensorHandle, to: tl.dtype, rounding: Any) -> Any:
        if to.scalar.name in _NARROW and rounding == ir.ROUNDING_MODE.RTNE:
            return cast_impl(self, source, to)
        return fp_to_fp(self, source, to, rounding)

    def create_dot(self: Any, left: TensorHandle, right: TensorHandle, *rest: Any) -> TensorHandle:
        return dot(self, widened(left), widened(right), *rest)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp
    InterpreterBuilder.create_dot = create_dot


def _add_descriptor_reduce() -> None:
    """The interpreter has no `atomic_add` through a descriptor."""

    def create_descriptor_reduce(
        self: Any, kind: Any, descriptor: Any, value: TensorHandle, indices: list[TensorHandle]
    ) -> None:
        if kind != ir.DESCRIPTOR_REDUCE_KIND.ADD:
            raise NotImplementedError(kind)
        pointers, mask = descriptor.materialize_pointers(indices)
        add, relaxed, gpu = ir.ATOMIC_OP.FADD, ir.MEM_SEMANTIC.RELAXED, ir.MEM_SYNC_SCOPE.GPU
        if not isinstance(mask, TensorHandle):
            mask = TensorHandle(mask, tl.int1)
        self.create_atomic_rmw(add, pointers, value, mask, relaxed, gpu)

    if not hasattr(InterpreterBuilder, "create_descriptor_reduce"):
        InterpreterBuilder.create_descriptor_reduce = create_descriptor_reduce


def _add_inline_fma() -> None:
    """The interpreter has no inline assembly. Our kernels have this one instruction."""

    def create_inline_asm(self: Any, code: str, _: str, values: list[Any], *__: Any) -> Any:
        if code != "fma.rn.f32 $0, $1, $2, $3;":
            raise NotImplementedError(code)
        return SimpleNamespace(get_result=lambda _: self.create_fma(*values))

    InterpreterBuilder.create_inline_asm = create_inline_asm


def _allow_run_time_loop_bounds() -> None:
    """Triton 3.6 calls `int` on a one-element array, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_lang_tensor(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_lang_tensor
