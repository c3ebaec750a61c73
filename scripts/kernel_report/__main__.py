"""Compile a training step's kernels, with no GPU, and report their resources."""

import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict

import torch

from moe_plugin.backends import UnavailableError
from moe_plugin.backends.cuda.support import require_nvrtc
from moe_plugin.backends.cuda.tiles import SHARED_LIMITS
from moe_plugin.backends.fp8 import BLOCKWISE, Recipe
from moe_plugin.backends.gpu.limits import MAX_RANK
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.triton.tiles import ARCHITECTURES, FP8_CHIPS, architecture_name
from moe_plugin.bench.shapes import SHAPES
from moe_plugin.cli.exits import exit_status
from moe_plugin.errors import SettingError, require_choice
from scripts.kernel_report.report import KernelReport

_ROW = "{:<8} {:<18} {:>9} {:>11} {:>15}  {}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m scripts.kernel_report", description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "triton"], default="triton")
    parser.add_argument(
        "--arch",
        nargs="+",
        type=architecture_name,
        choices=ARCHITECTURES,
        help="default: those of sm_80, sm_90, sm_100 and gfx942 that have the kernels",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--shape", choices=SHAPES, default="fine-grained")
    which.add_argument(
        "--all", action="store_true", help="for cuda: the kernels of every model of this dtype"
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--fp8", choices=BLOCKWISE, help="for triton: the kernels of this recipe")
    parser.add_argument("--routed", action="store_true", help="the kernels of a routed step")
    parser.add_argument("--rank", type=int, default=0, help="of LoRA on both projections")
    which_kernels = "for triton: only the decoders of packed and transposed weights"
    parser.add_argument("--decoders", action="store_true", help=which_kernels)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    return exit_status(run, parser.parse_args(arguments))


def run(options: argparse.Namespace) -> int:
    problem = SHAPES[options.shape].problem(getattr(torch, options.dtype), torch.device("meta"))
    if not 0 <= options.rank <= MAX_RANK:
        raise SettingError(
            f"--rank {options.rank} is not valid; use 1 to {MAX_RANK}, or 0 for none."
        )
    if options.rank and options.fp8:
        raise SettingError("--rank cannot go with --fp8: there are no FP8 kernels for LoRA.")
    problem = problem._replace(fp8=Recipe.named(options.fp8), ranks=(options.rank,) * 2)
    reports = (_compile_cuda if options.backend == "cuda" else _compile_triton)(options, problem)
    if options.json:
        print(json.dumps([asdict(report) for report in reports], indent=2))
    else:
        print(_ROW.format("arch", "kernel", "registers", "spill bytes", "shared bytes", "notable"))
        for report in reports:
            shared = f"{report.shared_bytes}/{report.shared_limit}"
            notable = " ".join([*report.instructions, *report.warnings])
            figures = (report.registers, report.spill_bytes, shared)
            print(_ROW.format(report.arch, report.name, *figures, notable))
    return int(any(report.shared_bytes > report.shared_limit for report in reports))


def _compile_cuda(options: argparse.Namespace, problem: Problem) -> list[KernelReport]:
    if problem.fp8:
        raise SettingError("--fp8 needs --backend triton: cuda has no FP8 kernels.")
    if options.decoders:
        raise SettingError("--decoders needs --backend triton, whose decoders cuda uses too.")
    architectures = options.arch or ["sm_80", "sm_90"]
    for arch in architectures:
        require_choice("--backend cuda --arch", arch, SHARED_LIMITS)
    require_choice("--backend cuda --dtype", options.dtype, ("bfloat16", "float16"))
    try:
        require_nvrtc()
    except UnavailableError as reason:
        raise SettingError(f"--backend cuda {reason}") from reason
    from scripts.kernel_report.cuda_kernels import compile_all, compile_step

    if options.all:
        return [report for arch in architectures for report in compile_all(problem, arch)]
    return [
        report for arch in architectures for report in compile_step(problem, arch, options.routed)
    ]


def _compile_triton(options: argparse.Namespace, problem: Problem) -> list[KernelReport]:
    if options.all:
        raise SettingError("--all needs --backend cuda: Triton compiles for one --shape at a time.")
    if importlib.util.find_spec("triton") is None:
        raise SettingError("--backend triton needs Triton; pip install triton.")
    usual = ["sm_90", "sm_100"] if problem.fp8 else ["sm_80", "sm_90", "sm_100", "gfx942"]
    shape, architectures = SHAPES[options.shape], options.arch or usual
    for arch in architectures if problem.fp8 else ():
        require_choice("--fp8 --arch", arch, FP8_CHIPS)
    # Either would have Triton do something other than compile for --arch.
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.pop("TRITON_OVERRIDE_ARCH", None)
    from scripts.kernel_report.triton_kernels import compile_decoders, compile_step

    if options.decoders:
        return [report for arch in architectures for report in compile_decoders(problem, arch)]
    return [
        r
        for arch in architectures
        for r in compile_step(problem, arch, shape.bias, shape.rows, 8 if options.routed else None)
    ]


if __name__ == "__main__":
    sys.exit(main())
