"""Time the experts beside other implementations, or tune their tiles."""

import argparse
import contextlib
import io
import itertools
import math
import sys
from pathlib import Path
from typing import Any

import torch

from moe_plugin.backends import BACKEND_CHOICES
from moe_plugin.backends.fp8 import BLOCKWISE
from moe_plugin.bench.contestants import LAYER_PEERS, PEERS, PEERS_ON_RANKS
from moe_plugin.bench.model import ModelChoice, read_model
from moe_plugin.bench.results import Task
from moe_plugin.bench.run import MODES, run_benchmark
from moe_plugin.bench.shapes import BREAK_EVEN_SHAPES, SHAPES, Shape, shape_named
from moe_plugin.bench.worker import Rank, Worker, usual_patience
from moe_plugin.cli.model import add_model_arguments, chosen_model, launched_ranks
from moe_plugin.errors import SettingError, require_positive_int
from moe_plugin.layer.grouped_linear import LAYOUTS
from moe_plugin.notices import is_first_process
from moe_plugin.training.stack import require_usable_gpu

_PEERS_BY_MODE = {
    "experts": PEERS,
    "layer": LAYER_PEERS,
    "step": ("sequential",),
    "lora": ("grouped_mm", "frozen"),
    "packed": ("expanded",),
    "host": ("loop", "triton_dispatch", "ddp"),
}
_CHART_FORMATS = (".png", ".svg", ".pdf")
_CLONE = Path(__file__).parents[2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--shape",
        nargs="+",
        help=f"{', '.join(SHAPES)}, or HxFxExR; default: the models on a GPU, tiny on a CPU",
    )
    sizes.add_argument("--config", metavar="MODEL", help="another way to name the MODEL")
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--mode",
        choices=MODES,
        default="experts",
        help="the experts alone (default), a whole MoELayer, a whole training step of MODEL, "
        "a step with peft's LoRA, frozen experts in FP8 and MXFP4, "
        "or the host's work over a driver that launches nothing",
    )
    what.add_argument(
        "--tune",
        type=float,
        metavar="SECONDS",
        help="try other tiles for this long in all, and write the tile table to --output",
    )
    parser.add_argument(
        "--backend", nargs="+", choices=BACKEND_CHOICES, help="default: all that can run"
    )
    parser.add_argument(
        "--peer",
        nargs="*",
        choices=[*dict.fromkeys(itertools.chain(*_PEERS_BY_MODE.values(), PEERS_ON_RANKS))],
        help="default: all that are installed",
    )
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: bfloat16, or the config's",
    )
    parser.add_argument(
        "--fp8", choices=BLOCKWISE, help="also time our backends in FP8; default: the config's"
    )
    parser.add_argument("--layout", choices=LAYOUTS, help="of our parameters; default: stacked")
    parser.add_argument(
        "--narrow-router",
        action="store_true",
        help="in --mode layer: route in --dtype, not in fp32",
    )
    parser.add_argument("--layers", type=int, help="in --mode packed; default: 1")
    parser.add_argument("--rank", type=int, help=f"in --mode lora; default: {Task.lora_rank}")
    parser.add_argument(
        "--top-k", type=int, help="in --mode lora: experts for each token; default: MODEL's, or 8"
    )
    parser.add_argument("--repeats", type=int, default=10, help="samples for each figure")
    parser.add_argument("--output", type=Path, help="also write the results to this JSON file")
    parser.add_argument("--chart", type=Path, help="also draw them in this .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    _check(options)
    if options.mode != "host":
        require_usable_gpu()
    worker = Rank() if launched_ranks() > 1 else Worker(usual_patience())
    with contextlib.ExitStack() as stack:
        if options.mode == "host":
            stack.enter_context(_idle_driver())
        if isinstance(worker, Rank) and not is_first_process():  # The first rank reports.
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            options.output = options.chart = None
        stack.callback(worker.close)
        tasks = _tasks(options, worker)
        if options.tune is not None:
            from moe_plugin.bench.tune import run_tuning

            return int(not run_tuning(worker, tasks, options.tune, options.output))
        return int(not run_benchmark(worker, options.mode, tasks, options.output, options.chart))


def _idle_driver() -> contextlib.AbstractContextManager[None]:
    if not (_CLONE / "scripts" / "host_time").is_dir():
        raise SettingError(
            "--mode host is a development tool, which the installed package leaves out; run "
            "`python -m moe_plugin bench --mode host` in a clone of the repository."
        )
    sys.path.insert(0, str(_CLONE))  # the worker inherits it
    from scripts.host_time.idle_gpu import idle_driver_for_new_processes

    return idle_driver_for_new_processes()


def _tasks(options: argparse.Namespace, worker: Worker) -> list[Task]:
    dtype, fp8, top_k = torch.bfloat16, None, None
    if (model := chosen_model(options)) is not None:
        shape, top_k, dtype, fp8 = worker.call(_share_of, model, launched_ranks())
        path = Path(model.name)
        shapes = {path.stem if path.suffix in (".yaml", ".yml") else model.name: shape}
    else:
        on_gpu = torch.cuda.is_available()
        names = options.shape or [name for name in SHAPES if (name != "tiny") == on_gpu]
        if options.fp8 and on_gpu and not options.shape:
            names = [*BREAK_EVEN_SHAPES, "deepseek-v3", "qwen3-30b"]
        shapes = {name: shape_named(name) for name in names}
    fp8 = options.fp8 or fp8
    has_fp8 = options.mode in ("experts", "layer") and options.tune is None
    if fp8 and not (fp8 in BLOCKWISE and has_fp8):
        raise SettingError(
            f"fp8={fp8} cannot be measured so: only blockwise FP8 is, in --mode experts or "
            "layer and without --tune. Change those, or leave FP8 out."
        )
    dtype = getattr(torch, options.dtype) if options.dtype else dtype
    backends, peers = (
        names and [*dict.fromkeys(names)] for names in (options.backend, options.peer)
    )
    common: dict[str, Any] = {
        "model": model,
        "fp8": fp8,
        "layout": options.layout or "stacked",
        "fp32_router": not options.narrow_router,
        "ranks": launched_ranks(),
        "top_k": options.top_k or top_k,
        "lora_rank": options.rank or Task.lora_rank,
        "layers": options.layers or Task.layers,
    }
    return [
        Task(name, shape, dtype, options.repeats, backends, peers, **common)
        for name, shape in shapes.items()
    ]


def _share_of(choice: ModelChoice, ranks: int) -> tuple[Shape, int, torch.dtype, str | None]:
    """Runs in the worker, because it imports Megatron or transformers."""
    model = read_model(choice, ranks)
    return *model.share(ranks), model.dtype, model.options.fp8


def _check(options: argparse.Namespace) -> None:
    """Before anything slow starts."""
    require_positive_int("--repeats", options.repeats)
    allowed, where = _PEERS_BY_MODE[options.mode], ""
    if (ranks := launched_ranks()) > 1:
        allowed, where = PEERS_ON_RANKS, " on several ranks"
        if options.mode != "layer":
            raise SettingError(
                f"WORLD_SIZE={ranks}, but only --mode layer runs on several ranks; use that, or "
                "start one process."
            )
    if (model := chosen_model(options)) and options.shape:
        raise SettingError(f"{model.name} and --shape both give the sizes; leave one out.")
    for peer in options.peer or ():
        if peer not in allowed:
            raise SettingError(
                f"--mode {options.mode} has no --peer {peer}{where}; use {', '.join(allowed)}."
            )
    if options.mode == "step" and (
        not model or model.is_for_transformers or options.dtype or model.ep or model.tokens
    ):
        source = model.name if model and model.is_for_transformers else "FOLDER"
        raise SettingError(
            "--mode step takes everything from a training config, and no --dtype, --ep or "
            f"--tokens; name one, such as `tiny` or `finetune training.init_from={source}`."
        )
    if options.layout and (options.mode == "step" or options.tune is not None):
        raise SettingError(
            "--layout does not apply to --tune, whose tiles serve both layouts, or to --mode step, "
            "which follows its config; leave it out."
        )
    _check_options_of_one_mode(options)
    if options.tune is not None:
        if not 0 < options.tune < math.inf:
            raise SettingError(f"--tune {options.tune:g} is not valid; give positive seconds.")
        if options.output is None or options.peer or options.chart:
            raise SettingError(
                "--tune writes a tile table; pass --output tiles.json, and no --peer or --chart."
            )
    chart = options.chart
    if chart and (chart.suffix.lower() not in _CHART_FORMATS or not chart.parent.is_dir()):
        raise SettingError(
            f"--chart {chart} cannot be written; name a {' or '.join(_CHART_FORMATS)} file in a "
            "folder that exists."
        )


def _check_options_of_one_mode(options: argparse.Namespace) -> None:
    for flag, value, mode in (
        ("--rank", options.rank, "lora"),
        ("--top-k", options.top_k, "lora"),
        ("--layers", options.layers, "packed"),
        ("--narrow-router", 1 if options.narrow_router else None, "layer"),
    ):
        if value is not None:
            require_positive_int(flag, value)
            if options.mode != mode:
                raise SettingError(
                    f"{flag} applies only to --mode {mode}; add that, or leave it out."
                )
    if options.mode in ("lora", "packed") and (options.layout or len(options.backend or ()) > 1):
        raise SettingError(
            f"--mode {options.mode} runs transformers' experts, which have one layout and one "
            "backend at a time; pass no --layout, and at most one --backend."
        )
