"""Loads the `te` backend if it passes the gate."""

import torch

from moe_plugin import installed
from moe_plugin.backends import Needs, UnavailableError
from moe_plugin.backends.fp8 import BLOCKWISE
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.te import gate
from moe_plugin.backends.te.engine import TEEngine
from moe_plugin.backends.te.recipes import te_recipe


def load(problem: Problem, named: bool, needs: Needs) -> TEEngine:
    reasons, counts_on_device = gate.judge(problem, needs)
    if reasons:
        raise UnavailableError(", and ".join(reasons))
    te = installed.installed_te()
    has_rivals = problem.fp8 in (None, *BLOCKWISE)
    if has_rivals and not named and not counts_on_device:
        raise UnavailableError(
            f"TE {te.version} would read the counts on the host, so it runs only if named"
        )
    recipe = te_recipe(problem.fp8) if problem.fp8 else None
    deterministic = not needs.bias  # whose gradient it sums with atomics
    return TEEngine(te.pytorch, problem, needs.delay_wgrad, counts_on_device, deterministic, recipe)


def describe(engine: TEEngine) -> str:
    """How it will run. TE fuses only weights with gate and up interleaved, which ours are not."""
    if engine.problem.fp8:
        return f"TE {installed.installed_te().version} runs unfused, on rows padded by the host"
    return (
        f"TE {installed.installed_te().version} runs unfused"
        f"{' in TF32' if engine.problem.dtype == torch.float32 else ''}, with the counts on the "
        f"{'device' if engine.counts_on_device else 'host'}; `backend: cuda` has fused kernels "
        "for Hopper, Ampere and Ada"
    )
