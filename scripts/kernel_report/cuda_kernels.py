"""Compiles the CUDA kernels with no GPU, and reports what the compiler made."""

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import torch

from moe_plugin.backends.cuda.compiler import compiled
from moe_plugin.backends.cuda.kernel import Kernel, kernels_of_a_step, kernels_of_any_model
from moe_plugin.backends.cuda.tiles import SHARED_LIMITS, tiles_for
from moe_plugin.backends.gpu.limits import forced_fused_gather
from moe_plugin.backends.interface import Problem
from scripts.kernel_report.report import KernelReport, notable_instructions, read_ptxas_log


def compile_step(problem: Problem, arch: str, routed: bool) -> list[KernelReport]:
    """A training step with fp32 probabilities that adds into fp32 `main_grad`."""
    types = (problem.dtype, torch.float32, torch.float32)
    tiles, fused = tiles_for(arch, problem), bool(forced_fused_gather())
    forms = (routed, fused, any(problem.ranks))
    return reports_on(kernels_of_a_step(tiles, problem.activation, *types, *forms), arch)


def compile_all(problem: Problem, arch: str) -> list[KernelReport]:
    return reports_on(kernels_of_any_model(arch, problem.dtype, any(problem.ranks)), arch)


def reports_on(kernels: list[Kernel], arch: str) -> list[KernelReport]:
    def report(kernel: Kernel) -> KernelReport:
        cubin, log = compiled(kernel, arch)
        registers, spill_bytes, warnings = read_ptxas_log(log)
        # These kernels call nothing, so a stack frame is an array left in local memory: as bad.
        spill_bytes = max(spill_bytes, *map(int, re.findall(r"(\d+) bytes stack frame", log)))
        shared = (kernel.shared_bytes, SHARED_LIMITS[arch])
        instructions = notable_instructions(disassembled(cubin))
        return KernelReport(
            kernel.name, arch, registers, spill_bytes, *shared, instructions, warnings
        )

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        return list(pool.map(report, kernels))


def disassembled(cubin: bytes, *options: str) -> str:
    """Empty if neither Triton nor a CUDA toolkit supplies a disassembler."""
    triton = find_spec("triton")
    packages = triton.submodule_search_locations or [] if triton else []
    folders = [os.path.join(package, "backends", "nvidia", "bin") for package in packages]
    program = shutil.which("nvdisasm", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if program is None:
        return ""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [program, "-c", *options, file.name]
        return subprocess.run(command, capture_output=True, text=True).stdout
