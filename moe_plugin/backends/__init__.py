"""The backends, and the choice among them."""

import functools
import importlib.util
import logging
import os
from collections.abc import Callable
from typing import NamedTuple, cast

from torch import distributed

from moe_plugin import installed
from moe_plugin.backends.engine import Engine, determinism_is_asked_for
from moe_plugin.backends.gpu import self_check
from moe_plugin.backends.gpu.slabs import SlabKernels
from moe_plugin.backends.interface import AnyKernels, Problem
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.errors import RunError, SettingError

logger = logging.getLogger(__name__)

# The environment variables that configure an engine when it is loaded.
_VARIABLES = (
    "MOE_PLUGIN_FUSED_GATHER",
    "MOE_PLUGIN_SELF_CHECK",
    "MOE_PLUGIN_SM_MARGIN",
    "MOE_PLUGIN_TILES",
    "NVTE_CUTEDSL_FUSED_GROUPED_MLP",
    "NVTE_EXT_MARGIN_SM",
    "NVTE_FP8_BLOCK_SCALING_FP32_SCALES",
    "TRITON_INTERPRET",
    "TRITON_OVERRIDE_ARCH",
)
_ENCODED_VARIABLES = [*map(os.fsencode, _VARIABLES)]


class UnavailableError(Exception):
    """Raised by a backend that cannot run a problem. The message is the reason."""


class _DistrustedError(UnavailableError):
    """It could have run, but for its self-check."""


class Needs(NamedTuple):
    """What a layer asks beyond its `Problem`. Only `te` can be short of any of it."""

    bias: bool = False
    delay_wgrad: bool = False
    deterministic: bool = False
    graphed: bool = False  # by `make_graphed`
    captured: bool = False  # in someone else's CUDA graph
    count_alignment: int = 1  # the caller's promise: every count is a multiple of it


def _load_cuda(problem: Problem, named: bool) -> AnyKernels:
    if problem.fp8:
        raise UnavailableError("has no FP8 kernels")
    from moe_plugin.backends.cuda import support

    kernels = support.load(problem, named)
    if problem.storage:
        try:
            kernels.decode = cast(SlabKernels, _load_triton(problem, named)).decode
        except UnavailableError as reason:
            raise UnavailableError(f"decodes these weights with Triton ({reason})") from reason
    return kernels


def _load_triton(problem: Problem, named: bool) -> AnyKernels:
    if problem.device.type != "cuda" and not named:
        raise UnavailableError(f"needs a GPU, and the layer is on {problem.device}")
    if importlib.util.find_spec("triton") is None:
        raise UnavailableError("Triton is not installed (pip install triton)")
    try:
        from moe_plugin.backends.triton import support
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(f"importing Triton failed with {error!r}") from error
    return support.load(problem)


def _load_torch(problem: Problem, named: bool) -> AnyKernels:
    from moe_plugin.backends.torch.fp8 import TorchFp8Kernels
    from moe_plugin.backends.torch.kernels import TorchKernels

    check_recipe(problem)
    if problem.fp8 and problem.device.type == "cuda" and not named:
        logger.warning("The torch backend only imitates FP8, slowly; on this GPU, unset fp8.")
    return TorchFp8Kernels(problem) if problem.fp8 else TorchKernels(problem)


def check_recipe(problem: Problem) -> None:
    """What `triton` and `torch` both ask of an FP8 layer."""
    if problem.fp8 and not problem.fp8.is_blockwise:
        raise UnavailableError(f"has the blockwise recipe, not fp8={problem.fp8.name!r}")
    if problem.fp8 and problem.dtype.itemsize > 4:
        raise UnavailableError(f"fp8 needs bfloat16, float16 or float32, not {problem.dtype}")


# A loader is told whether the user asked for it by name.
_LOADERS: dict[str, Callable[[Problem, bool], AnyKernels]] = {
    "cuda": _load_cuda,
    "triton": _load_triton,
    "torch": _load_torch,
}
BACKENDS = ("te", *_LOADERS)
BACKEND_CHOICES = ("auto", *BACKENDS)


def takes_factors(requested: str, fp8: str | None) -> bool:
    """Whether a layer with these options can compute LoRA from its factors."""
    return not fp8 and requested != "te"


def preference(problem: Problem) -> tuple[tuple[str, ...], str]:
    """The order in which `auto` tries the backends, and why."""
    if problem.fp8 and not problem.fp8.is_blockwise:
        return BACKENDS, f"only te has fp8={problem.fp8.name!r}"
    if installed.capability_of(problem.device) == (9, 0):
        why = "on Hopper, TE runs the MLP unfused, and our fused kernels are tuned for it"
        return ("cuda", "triton", "te", "torch"), why
    return BACKENDS, "our kernels are measured only on Hopper"


def load_backend(name: str, problem: Problem, needs: Needs, named: bool) -> tuple[Engine, str]:
    """The engine and a remark on how it will run, which may be empty; or `UnavailableError`."""
    engine: Engine
    failure, remark = None, ""
    if name == "te":
        if any(problem.ranks):
            raise UnavailableError("has no kernels for LoRA")
        if problem.storage:
            raise UnavailableError("cannot read packed or transposed weights")
        from moe_plugin.backends.te import support

        engine = te = support.load(problem, named, needs)
        remark, failure = support.describe(te), support.self_check_failure(te, needs)
    else:
        kernels = _LOADERS[name](problem, named)
        engine = SixGemms(name, kernels)
        if name != "torch" and problem.device.type == "cuda":
            failure = self_check.failure_apart(name, _LOADERS[name], kernels)
            if name == "cuda" and not failure:
                from moe_plugin.backends.cuda.gather_choice import choose_gather

                remark = choose_gather(_LOADERS[name], kernels, needs.bias)
    if failure:
        reason = f"failed its self-check on {problem.device}: {failure}"
        if not named:
            logger.warning("The %s backend %s. The next backend takes its place.", name, reason)
        raise _DistrustedError(reason)
    if problem.interleave and name != "te" and not problem.storage:
        reorders = "with gate and up interleaved, it reorders fc1 and its gradient at every call"
        remark = f"{remark}; {reorders}" if remark else reorders
    return engine, remark


def environment() -> object:
    """Return a value that changes with any environment variable that affects an engine."""
    # Every call comes here, and `os.environ.get` takes a microsecond for a name that is unset.
    return (*map(vars(os.environ)["_data"].get, _ENCODED_VARIABLES),)


def engine_for(requested: str, problem: Problem, needs: Needs) -> Engine:
    engine = shared_engine(requested, problem, needs, environment())
    if not engine.deterministic and determinism_is_asked_for():  # since the choice was made
        return shared_engine(requested, problem, needs._replace(deterministic=True), environment())
    return engine


@functools.cache
def shared_engine(requested: str, problem: Problem, needs: Needs, environment: object) -> Engine:
    """A model of many equal layers shares one engine, and logs one line."""
    return select_backend(requested, problem, needs)


def select_backend(requested: str, problem: Problem, needs: Needs = Needs()) -> Engine:  # noqa: B008
    """Load the named backend or, for `auto`, the first that can run the problem."""
    if problem.fp8 and any(problem.ranks):
        raise SettingError(
            f"LoRA on the experts cannot run with fp8={problem.fp8.name!r}; unset fp8, or leave "
            "the experts without adapters."
        )
    named = requested != "auto"
    declined: list[str] = []
    distrusted = False
    for name in [requested] if named else preference(problem)[0]:
        if name == "torch" and distrusted and _has_other_ranks():
            raise RunError(
                "The experts would fall to the torch backend on this rank, and hold up the others "
                f"({'; '.join(declined)}). Start again, or name backend='torch' to accept that."
            )
        try:
            engine, remark = load_backend(name, problem, needs, named)
        except UnavailableError as reason:
            declined.append(f"{name}: {reason}")
            distrusted |= isinstance(reason, _DistrustedError)
            continue
        passed_over = declined and f" (not {'; not '.join(declined)})"
        why = " as requested" if named else passed_over or ""
        logger.info("experts run on the %s backend%s%s", name, why, remark and f": {remark}")
        return engine
    if not named and problem.fp8:  # `torch` runs any layer that is not quantised.
        raise SettingError(
            f"No backend can run this layer with fp8={problem.fp8.name!r} ({'; '.join(declined)}). "
            "Use fp8='blockwise' in bfloat16, or unset it."
        )
    raise SettingError(
        f"backend={requested!r} cannot run this layer ({declined[0]}). "
        "Use backend='auto' to take one that can."
    )


def _has_other_ranks() -> bool:
    joined = distributed.is_available() and distributed.is_initialized()
    return joined and distributed.get_world_size() > 1
