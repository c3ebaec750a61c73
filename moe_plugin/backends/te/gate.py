"""Decides whether Transformer Engine can run a layer as configured. The docs show this table."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from moe_plugin import installed
from moe_plugin.backends import Needs, UnavailableError
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.engine import determinism_is_asked_for
from moe_plugin.backends.gpu.limits import check_sizes
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.te import recipes
from moe_plugin.errors import quoted
from moe_plugin.installed import Installed


class Feature(NamedTuple):
    name: str
    since: str
    probe: str  # in transformer_engine.pytorch.ops; a development build may not have it yet
    needed: Callable[[Activation, Needs], bool]


_OPERATIONS = {
    "swiglu": "ScaledClampedQGeGLU",
    "quick_geglu": "ScaledClampedQGeGLU",
    "situ_glu": "ScaledSiTUGLU",
    "squared_relu": "ScaledSReLU",
}


def operation_for(activation: Activation) -> str | None:
    """TE's name for the activation times the probabilities."""
    if activation == Activation.named("swiglu"):
        return "ScaledSwiGLU"
    return _OPERATIONS.get(activation.name)


def _runs_on(operation: str) -> Callable[[Activation, Needs], bool]:
    return lambda activation, _: operation_for(activation) == operation


FEATURES = (
    Feature("the grouped linear operation", "2.13", "GroupedLinear", lambda *_: True),
    Feature(
        "accumulation into main_grad",
        "2.13",
        "GroupedLinear.accumulate_into_main_grad",
        lambda *_: True,
    ),
    Feature("swiglu", "2.13", "ScaledSwiGLU", _runs_on("ScaledSwiGLU")),
    Feature(
        "delayed wgrad",
        "2.14",
        "GroupedLinear.delay_wgrad_compute",
        lambda _, needs: needs.delay_wgrad,
    ),
    Feature(
        "grouped bias scaled by probabilities",
        "2.15",
        "GroupedLinear.scale_bias",
        lambda _, needs: needs.bias,
    ),
    Feature(
        "quick_geglu, or swiglu with a clamp or an offset",
        "2.15",
        "ScaledClampedQGeGLU.alpha",
        _runs_on("ScaledClampedQGeGLU"),
    ),
    Feature(
        "either of those with a linear_offset other than 1",
        "2.17",
        "ScaledClampedQGeGLU.glu_linear_offset",
        lambda act, _: operation_for(act) == "ScaledClampedQGeGLU" and act.linear_offset != 1,
    ),
    Feature("squared_relu", "2.17", "ScaledSReLU", _runs_on("ScaledSReLU")),
    Feature("situ_glu", "2.20", "ScaledSiTUGLU", _runs_on("ScaledSiTUGLU")),
)

# Limits of the native grouped GEMM that reads the counts on the device.
MAX_EXPERTS = 64
_CUBLAS, _CUBLAS_ON_HOPPER = 130300, 130400
_CORRUPTING_CUBLAS = range(130700, 130801)


class Verdict(NamedTuple):
    reasons: tuple[str, ...]  # against; none if the gate is passed
    counts_on_device: bool = False  # unless the layer is quantised


def judge(problem: Problem, needs: Needs) -> Verdict:
    te = installed.installed_te()
    if te.failure:
        return Verdict((te.failure,))
    reasons = [*_missing_features(te, problem, needs), *_ignored_settings(problem, needs)]
    capability = installed.capability_of(problem.device)
    if capability is None:
        reasons.append(f"needs a GPU, and the layer is on {problem.device}")
    elif capability < (8, 0):
        reasons.append("needs compute capability 8.0, found {}.{}".format(*capability))
    if reasons or capability is None:
        return Verdict(tuple(reasons))
    try:
        with torch.cuda.device(problem.device if problem.device.type == "cuda" else -1):
            on_device = te.keeps_counts_on_device(problem.dtype)
            faults = tuple(recipes.reasons_against(te, problem))
        # Which recipes take that path changes with each release, so all are held to its limits.
        faults += tuple(_device_path_faults(te, problem, capability)) if on_device else ()
    except (AttributeError, RuntimeError, TypeError) as error:  # a fork, or a later release
        return Verdict((f"probing TE {te.version} failed with {quoted(error)}",))
    return Verdict(faults, on_device)


def _missing_features(te: Installed, problem: Problem, needs: Needs) -> Iterator[str]:
    for name, since, probe, needed in FEATURES:
        if not needed(problem.activation, needs):
            continue
        if not te.is_at_least(since):
            yield f"{name} needs TE {since}, found {te.version}"
        elif not te.has(probe):
            yield f"{name} needs ops.{probe} of TE {since}, which {te.version} lacks"


def _ignored_settings(problem: Problem, needs: Needs) -> Iterator[str]:
    """What no release of TE would do as asked."""
    activation = problem.activation
    if operation_for(activation) is None:
        yield f"TE has no {activation.name} that it scales by the probabilities"
    if activation.gate_softcap and (activation.linear_offset or not activation.up_softcap):
        yield "TE's situ_glu needs both soft caps, and has no linear_offset"
    if problem.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        yield f"needs bfloat16, float16 or float32, not {problem.dtype}"
    try:
        check_sizes(problem)
    except UnavailableError as reason:
        yield str(reason)
    if needs.bias and (needs.deterministic or determinism_is_asked_for()):
        yield "deterministic mode is on, and TE sums bias gradients with atomics"
    if needs.graphed:
        yield "make_graphed cannot capture TE's operations"
    margin = os.environ.get("MOE_PLUGIN_SM_MARGIN")
    if margin and margin != (os.environ.get("NVTE_EXT_MARGIN_SM") or "0"):
        yield f"TE would ignore MOE_PLUGIN_SM_MARGIN={margin} (set NVTE_EXT_MARGIN_SM={margin})"


def _device_path_faults(
    te: Installed, problem: Problem, capability: tuple[int, int]
) -> Iterator[str]:
    """TE can choose this path and then fail in it."""
    cublas, least = te.cublas_version(), _CUBLAS if capability >= (10, 0) else _CUBLAS_ON_HOPPER
    if cublas < least:
        yield f"TE {te.version} needs cuBLAS {_dotted(least)} on this GPU, found {_dotted(cublas)}"
    if cublas in _CORRUPTING_CUBLAS:
        fixed = _dotted(_CORRUPTING_CUBLAS.stop)
        yield f"cuBLAS {_dotted(cublas)} corrupts TE's grouped wgrad (upgrade to {fixed})"
    if problem.num_experts > MAX_EXPERTS:
        yield f"TE's grouped GEMM takes {MAX_EXPERTS} local experts, not {problem.num_experts}"


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
