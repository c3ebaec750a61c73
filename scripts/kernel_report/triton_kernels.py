"""Compiles the kernels for an architecture with no GPU, and reports what the compiler made.

A whole step runs through the real launch code on tensors with no storage, so each kernel gets
the specialisation that a real launch gets.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from moe_plugin.backends import step
from moe_plugin.backends.engine import Destinations, Request, Wanted
from moe_plugin.backends.interface import (
    AnyKernels,
    Destination,
    Factors,
    Problem,
    Projection,
    ProjectionDestinations,
    Weights,
)
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.storage import BLOCK_FP8, MXFP4, Storage, StoredWeight
from moe_plugin.backends.triton.dispatch import Dispatch
from moe_plugin.backends.triton.kernel import Kernel
from moe_plugin.backends.triton.support import kernels_for
from moe_plugin.backends.triton.tiles import ARCHITECTURES, tiles_for
from scripts.kernel_report.report import KernelReport, notable_instructions, read_ptxas_log


class _AbsentDriver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch: str) -> None:
        self.arch = arch

    def get_current_device(self) -> str:
        return self.arch  # only a key, under which Triton caches what it compiles

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        if self.arch.startswith("gfx"):
            return GPUTarget("hip", self.arch, 64)
        return GPUTarget("cuda", int(self.arch.removeprefix("sm_")), 32)


class _Compiling(Dispatch):
    def __init__(self, compiled: list[tuple[str, Any]]) -> None:
        self.compiled = compiled

    def launch(self, kernel: Kernel, programs: int, args: Sequence[Any]) -> None:
        self.compiled.append((kernel.name, kernel.compiled_for(kernel.operands(args))))


def compiling_kernels(problem: Problem, arch: str, compiled: list[tuple[str, Any]]) -> AnyKernels:
    """They compile in place of launching. Takes over the process's Triton driver."""
    triton.runtime.driver.set_active(_AbsentDriver(arch))
    return kernels_for(problem)(problem, tiles_for(arch, problem), 1, _Compiling(compiled))


def compile_step(
    problem: Problem, arch: str, bias: bool, rows: int, top_k: int | None = None
) -> list[KernelReport]:
    """Compile a training step that adds into fp32 `main_grad`. `problem.device` is `meta`.

    With `top_k`, the step is routed by a map, as on one rank of Megatron.
    """
    experts, compiled = problem.num_experts, list[tuple[str, Any]]()

    def empty(*shape: int, dtype: torch.dtype = problem.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=problem.device)

    def projection(out: int, inputs: int, rank: int) -> Projection:
        factors = Factors(empty(rank, inputs), empty(out, rank)) if rank else None
        return Projection(
            empty(experts, out, inputs), empty(experts, out) if bias else None, factors
        )

    def main_grad(parameter: Any) -> Destination | None:
        return None if parameter is None else Destination(parameter.float(), accumulate=True)

    x, probs = empty(rows, problem.hidden_size), empty(rows, dtype=torch.float32)
    shapes = zip(problem.weight_shapes(), problem.ranks, strict=True)
    weights = Weights(*(projection(*shape, rank) for shape, rank in shapes))
    engine, request = (
        SixGemms("triton", compiling_kernels(problem, arch, compiled)),
        Request(weights, Wanted(fc1_factors=True, fc2_factors=True)),
    )
    batch = Batch(x, probs, empty(experts, dtype=torch.int64))
    if top_k:
        probs = empty(rows // top_k, experts, dtype=torch.float32)
        batch = Batch(x[: len(probs)], probs, Routing(probs.bool(), top_k=top_k))
    into = Destinations(
        *(ProjectionDestinations(*map(main_grad, each.parameters())) for each in weights)
    )
    step.backward(engine, request, *step.forward(engine, request, batch), into)
    return [_report(name, arch, kernel) for name, kernel in compiled]


def compile_decoders(problem: Problem, arch: str) -> list[KernelReport]:
    """For fc1, in each form that published checkpoints have."""
    compiled, experts = list[tuple[str, Any]](), problem.num_experts
    kernels: Any = compiling_kernels(problem._replace(fp8=None), arch, compiled)

    def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty((experts, *shape), dtype=dtype, device=problem.device)

    for storage, interleave, data, scales in (
        (MXFP4, 1, torch.uint8, torch.uint8),
        (BLOCK_FP8, None, torch.float8_e4m3fn, torch.float32),
        (Storage(transposed=True), 1, problem.dtype, None),
    ):
        layout = problem._replace(storage=storage, interleave=interleave).layout(is_fc1=True)
        its_scales = None if scales is None else empty(layout.scales_shape, scales)
        weight = StoredWeight(empty(layout.data_shape, data), its_scales, layout)
        counts, buffer = empty((), torch.int64), empty(layout.shape, problem.dtype)
        kernels.decode(weight, counts, range(experts), buffer)
    return [_report(name, arch, kernel) for name, kernel in compiled]


def _report(name: str, arch: str, kernel: Any) -> KernelReport:
    warnings: list[str] = []
    if arch.startswith("gfx"):
        code = kernel.asm["amdgcn"]
        fields = ("vgpr_count", "private_segment_fixed_size")
        registers, spill_bytes = (int(re.findall(rf"\.{f}:\s+(\d+)", code)[0]) for f in fields)
    else:
        code, log = _assemble(kernel)
        registers, spill_bytes, warnings = read_ptxas_log(log)
    return KernelReport(
        name=name,
        arch=arch,
        registers=registers,
        spill_bytes=spill_bytes,
        shared_bytes=kernel.metadata.shared,
        shared_limit=ARCHITECTURES[arch].shared_bytes,
        instructions=notable_instructions(code),
        warnings=warnings,
    )


def _assemble(kernel: Any) -> tuple[str, str]:
    """The kernel's SASS, and the log that Triton discards, by running its ptxas once more."""
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    def run(*command: str) -> str:
        done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder)
        return done.stdout + done.stderr

    capability = kernel.metadata.target.arch
    with tempfile.TemporaryDirectory() as folder:
        with (
            open(f"{folder}/kernel.ptx", "w") as ptx,
            open(f"{folder}/kernel.cubin", "wb") as cubin,
        ):
            ptx.write(kernel.asm["ptx"])
            cubin.write(kernel.asm["cubin"])
        gpu = f"--gpu-name={sm_arch_from_capability(capability)}"
        log = run(get_ptxas(capability).path, "-lineinfo", "-v", gpu, "kernel.ptx")
        return run(triton.knobs.nvidia.nvdisasm.path, "-c", "kernel.cubin"), log
