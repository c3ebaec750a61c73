"""Builds the layers, holds each against the reference, and times them in turns."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moe_plugin.backends import Needs, engine_for
from moe_plugin.backends.fp8 import BLOCKWISE
from moe_plugin.bench import families, footprint
from moe_plugin.bench.compare import fit
from moe_plugin.bench.compare.case import Case, Results
from moe_plugin.bench.compare.layers import InMegatron, InTransformers, Layer, TransformersWeights
from moe_plugin.bench.compare.verdict import MEGATRON, TRANSFORMERS, Row, problems
from moe_plugin.bench.contestants import optional, stock
from moe_plugin.bench.model import Model, ModelChoice, read_model
from moe_plugin.bench.race import Race
from moe_plugin.bench.results import FP8_SUFFIX, environment
from moe_plugin.bench.timing import Step, unmarked
from moe_plugin.bench.worker import largest_of_ranks, world_size
from moe_plugin.errors import SettingError
from moe_plugin.functional.reference import Piece, differences
from moe_plugin.installed import current_device
from moe_plugin.layer.options import Options
from moe_plugin.notices import is_first_process
from moe_plugin.transformers import register_for_job
from moe_plugin.transformers.coverage import NAME

CPU_TOKENS = 256  # the most that a CPU gets by default

Entry = tuple[Row, Callable[[], Layer]]


@dataclass(frozen=True)
class Request:
    """None stands for what the model's config says."""

    model: ModelChoice
    backend: str | None = None
    dtype: torch.dtype | None = None
    fp8: str | None = None
    lora_rank: int | None = None
    repeats: int = 5
    ranks: int = 1


@dataclass(frozen=True)
class Comparison:
    machine: dict[str, Any]
    model: dict[str, Any]
    rows: list[Row]
    left_out: list[str]
    problems: list[str]


def compare(request: Request) -> Comparison:
    """Every rank must call this."""
    _say(f"Reading the config of {request.model.name}")
    model = _settled(read_model(request.model, request.ranks), request)
    if not request.lora_rank:
        stock.start_megatron()  # which gives each rank its GPU
    fit.require_fit(model)
    try:
        rows, left_out = _measure(model, request)
    except torch.OutOfMemoryError as error:
        raise fit.out_of_memory(model) from error
    if any("OutOfMemoryError" in (row.failure or "") for row in rows):
        raise fit.out_of_memory(model)
    facts = _facts(model, request)
    return Comparison(environment(), facts, rows, left_out, problems(rows, model.dtype))


def _settled(model: Model, request: Request) -> Model:
    """With the options in place of the config's values."""
    fp8, backend = request.fp8 or model.options.fp8, request.backend or model.options.backend
    if fp8 and fp8 not in BLOCKWISE:
        raise SettingError(f"fp8={fp8} cannot be compared; pass --fp8 {' or '.join(BLOCKWISE)}.")
    if request.lora_rank and fp8:
        raise SettingError(
            f"--lora does not run with fp8={fp8}; leave out --fp8, or set experts.fp8=null."
        )
    if request.lora_rank and request.ranks > 1:
        raise SettingError(
            "--lora is compared in transformers, with no dispatcher; start one process, and pass "
            f"--ep {request.ranks} for one rank's share."
        )
    if request.model.tokens is None:
        tokens = model.tokens if torch.cuda.is_available() else min(model.tokens, CPU_TOKENS)
        model = model.with_tokens(max(tokens, fit.FEWEST_TOKENS))
    if model.tokens < fit.FEWEST_TOKENS:
        raise SettingError(
            f"--tokens {model.tokens} is too few to tell rounding from a bug; use "
            f"{fit.FEWEST_TOKENS} or more."
        )
    options = dataclasses.replace(model.options, backend=backend, fp8=fp8)
    dtype = request.dtype or model.dtype
    return dataclasses.replace(model, options=options, dtype=dtype, interleave=None)


def _measure(model: Model, request: Request) -> tuple[list[Row], list[str]]:
    _say("Choosing a backend, which on a GPU compiles and checks its kernels")
    problem = model.problem(current_device())._replace(ranks=(request.lora_rank or 0,) * 2)
    backend = engine_for(model.options.backend, problem, Needs(model.layer.bias)).name
    _say("Drawing random weights and tokens")
    case = Case(model, request.lora_rank)
    entries: list[Entry] = []
    left_out = []
    for framework, find in ((MEGATRON, _in_megatron), (TRANSFORMERS, _in_transformers)):
        try:
            entries += find(model, case, backend)
        except SettingError as reason:
            left_out.append(f"{framework} is left out: {reason}")
    if not entries:
        raise SettingError(f"There is no stock layer to compare with. {' '.join(left_out)}")

    _say("Computing the reference in float64")
    reference = case.reference()
    builders = {str(row): build for row, build in entries}
    rows, rounded = [row for row, _ in entries], Row("reference", "rounded to FP8", fp8=True)
    if case.fp8:
        _record_errors(rounded, reference, case.results_in_fp8())

    def check(row: Row) -> dict[str, Step]:
        _say(f"Checking {row}")
        layer = builders[str(row)]()
        if row.is_ours:
            row.backend = footprint.backend(lambda: layer.step(unmarked))
        _record_errors(row, reference, layer.results())
        if world_size() == 1 or case.device.type == "cuda":  # gloo's threads free memory unseen
            row.peak_bytes, row.kept_bytes = footprint.peak_bytes(layer.step), layer.kept_bytes()
        return {"step": layer.step}

    race = Race(str).enter(rows, check)
    reference.clear()
    _say("Timing the layers in turns")
    race.run(request.repeats)
    return [*rows, rounded] if case.fp8 else rows, left_out


def _in_megatron(model: Model, case: Case, backend: str) -> list[Entry]:
    if case.weights.fc1.factors:
        raise SettingError("Megatron-Core has no LoRA of its own.")
    stock.megatron_config("sequential", case)  # It may lack the activation.
    ours = model.options.backend + (FP8_SUFFIX if case.fp8 else "")
    rows = {ours: Row(MEGATRON, NAME, backend, bool(case.fp8))}
    if not optional.missing("te_grouped"):
        if case.fp8:
            rows["te_grouped" + FP8_SUFFIX] = Row(MEGATRON, "TEGroupedMLP, FP8", fp8=True)
        rows["te_grouped"] = Row(MEGATRON, "TEGroupedMLP")
    rows["sequential"] = Row(MEGATRON, "SequentialMLP")
    return [(row, functools.partial(InMegatron, case, name)) for name, row in rows.items()]


def _in_transformers(model: Model, case: Case, backend: str) -> list[Entry]:
    if world_size() > 1:
        raise SettingError("its experts are compared in one process only.")
    if case.fp8:
        raise SettingError("the plugin has no FP8 there.")
    if reason := optional.missing("transformers"):
        raise SettingError(f"it {reason}.")
    weights = TransformersWeights(case, model.experts or families.experts_like(model.layer))
    register_for_job(Options(model.options.backend))
    # While it trains, transformers takes grouped_mm unless the family cannot run on that.
    is_eager = weights.experts.config._experts_implementation == "eager"
    rows = (
        Row(TRANSFORMERS, NAME, backend),
        Row(TRANSFORMERS, "eager" if is_eager else "grouped_mm"),
    )
    return [(row, functools.partial(InTransformers, case, weights, row.name)) for row in rows]


def _record_errors(row: Row, reference: list[Piece], results: Results) -> None:
    """Those of the worst rank. A NaN counts as infinite."""
    [found], device = differences(reference, results), current_device()
    for name, difference in found.items():
        both = torch.tensor([difference.overall, difference.worst_part])
        overall, worst = both.nan_to_num(torch.inf, torch.inf).tolist()
        row.errors[name] = largest_of_ranks(overall, device)
        row.worst_errors[name] = largest_of_ranks(worst, device)


def _facts(model: Model, request: Request) -> dict[str, Any]:
    layer = {name: value for name, value in vars(model.layer).items() if name != "rows"}
    return {
        "name": request.model.name,
        **layer,
        "top_k": model.top_k,
        "moe_layers": model.layers,
        "tokens": model.tokens,
        "ep": model.ep,
        "ranks": request.ranks,
        "dtype": str(model.dtype).removeprefix("torch."),
        "fp8": model.options.fp8,
        "lora_rank": request.lora_rank,
    }


def _say(progress: str) -> None:
    if is_first_process():
        print(f"{progress} ...", file=sys.stderr, flush=True)
