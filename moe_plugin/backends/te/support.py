"""Loads the `te` backend if it passes the gate."""

import dataclasses
import math
from typing import Any

import torch

from moe_plugin import installed
from moe_plugin.backends import Needs, UnavailableError
from moe_plugin.backends.engine import determinism_is_asked_for
from moe_plugin.backends.fp8 import BLOCK
from moe_plugin.backends.gpu import self_check
from moe_plugin.backends.gpu.trial import difference_in_library
from moe_plugin.backends.interface import Problem, Projection
from moe_plugin.backends.te import gate
from moe_plugin.backends.te.engine import TEEngine
from moe_plugin.backends.te.operations import Build, Operations
from moe_plugin.backends.te.recipes import FUSED_ROW_ALIGNMENT, te_recipe
from moe_plugin.errors import quoted

_TO_FUSE = (
    " (it fuses mxfp8 and nvfp4 on Blackwell, given moe_mlp_glu_interleave_size=32 and, before "
    "2.21, NVTE_CUTEDSL_FUSED_GROUPED_MLP=1; with use_transformer_engine_op_fuser, HybridEP and "
    "NCCL-EP pad the rows for it)"
)


def load(problem: Problem, named: bool, needs: Needs) -> TEEngine:
    reasons, counts_on_device = gate.judge(problem, needs)
    if reasons:
        raise UnavailableError(", and ".join(reasons))
    if not named and not problem.fp8 and problem.dtype == torch.float32:
        raise UnavailableError("would compute float32 in TF32, so it runs only if named")
    te = installed.installed_te()
    recipe = te_recipe(problem.fp8) if problem.fp8 else None
    alignment = FUSED_ROW_ALIGNMENT if te.has("GroupedLinear.split_alignment") else None
    build = Build(problem.activation, problem.interleave, needs.delay_wgrad, alignment)
    fused = recipe is not None and _is_fused(te.pytorch.ops, problem, needs, build, recipe)
    if problem.fp8:  # unless the caller has padded the rows, the host must
        counts_on_device = fused and needs.count_alignment % FUSED_ROW_ALIGNMENT == 0
    if needs.captured and not counts_on_device:
        raise UnavailableError(
            f"would read the counts on the host in a CUDA graph{_TO_FUSE * bool(recipe)}"
        )
    if fused and (needs.deterministic or determinism_is_asked_for()):
        raise UnavailableError("deterministic mode is on, and TE's fused MLP sums dp with atomics")
    return TEEngine(
        te.pytorch,
        problem,
        build if fused else build._replace(split_alignment=None),
        recipe,
        fused,
        counts_on_device,
        deterministic=not (needs.bias or fused),
    )


def _is_fused(ops: Any, problem: Problem, needs: Needs, build: Build, recipe: object) -> bool:
    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(problem.num_experts, *shape, dtype=problem.dtype, device="meta")

    shapes = problem.weight_shapes()
    projections: list[Projection] = [
        Projection(empty(*s), empty(s[0]) if needs.bias else None) for s in shapes
    ]
    with torch.cuda.device(problem.device if problem.device.type == "cuda" else -1):
        return Operations(ops, build, projections, (True, True)).are_fused_under(ops, recipe)


def describe(engine: TEEngine) -> str:
    """How it will run."""
    how = "the fused grouped MLP" if engine.fused else "unfused"
    if not engine.problem.fp8 and engine.problem.dtype == torch.float32:
        how += " in TF32"
    place = "device" if engine.counts_on_device else "host"
    recipe = engine.problem.fp8
    hint = _TO_FUSE if recipe and recipe.name in ("mxfp8", "nvfp4") and not engine.fused else ""
    return f"TE {installed.installed_te().version} runs {how}, with the counts on the {place}{hint}"


def self_check_failure(engine: TEEngine, needs: Needs) -> str | None:
    """Try a small engine with the real number of experts, and widths of the real alignment."""
    if not self_check.is_on():
        return None
    self_check.refuse_during_capture(real := engine.problem)
    hidden, width = (BLOCK + size % BLOCK for size in (real.hidden_size, real.ffn_hidden_size))
    small = real._replace(hidden_size=hidden, ffn_hidden_size=math.lcm(width, real.interleave or 1))
    try:  # in this process, because TE's bugs raise exceptions
        trial, alignment = dataclasses.replace(engine, problem=small), engine.count_alignment
        return difference_in_library(trial, alignment, needs.bias, needs.delay_wgrad) or None
    except Exception as error:
        return quoted(error)
