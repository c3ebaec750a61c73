"""Compare errors, time and memory with the stock layers, on one MoE layer of your model."""

import argparse
import contextlib
import os
from pathlib import Path

import torch

from moe_plugin.backends import BACKEND_CHOICES
from moe_plugin.backends.fp8 import BLOCKWISE
from moe_plugin.bench.run import write_json
from moe_plugin.bench.worker import Rank, Worker, WorkerError, usual_patience
from moe_plugin.cli.model import add_model_arguments, chosen_model, launched_ranks
from moe_plugin.cli.train import prepare_for_megatron
from moe_plugin.errors import RunError, SettingError, require_positive_int
from moe_plugin.notices import is_first_process
from moe_plugin.training.stack import require_usable_gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=True)
    parser.add_argument("--fp8", choices=BLOCKWISE, help="run in FP8; default: as the YAML says")
    parser.add_argument(
        "--lora", type=int, metavar="RANK", help="freeze the weights, and train LoRA of this rank"
    )
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: the config's"
    )
    parser.add_argument("--backend", choices=BACKEND_CHOICES, help="default: the YAML's, or auto")
    parser.add_argument("--repeats", type=int, default=5, help="samples for each time")
    parser.add_argument("--output", type=Path, help="also write the results to this JSON file")


def run(options: argparse.Namespace) -> int:
    _check(options)
    require_usable_gpu()
    from moe_plugin.bench.compare import report
    from moe_plugin.bench.compare.measure import Request, compare

    model, ranks = chosen_model(options), launched_ranks()
    assert model is not None, "the command line demands it"
    dtype = options.dtype and getattr(torch, options.dtype)
    request = Request(
        model, options.backend, dtype, options.fp8, options.lora, options.repeats, ranks
    )
    if ranks > 1:
        prepare_for_megatron()
    elif not torch.cuda.is_available():  # The profiler would warn of blocks that it did not see.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with contextlib.closing(Rank() if ranks > 1 else Worker(usual_patience())) as worker:
        try:
            comparison = worker.call(compare, request)
        except WorkerError as error:
            raise RunError(f"The comparison could not be made: {error}") from error
    if not is_first_process():
        return 0  # On any other status, torchrun would end the first rank before it has reported.
    print(f"\n{report.as_text(comparison)}", flush=True)
    write_json(options.output, report.as_json(comparison))
    return 1 if comparison.problems else 0


def _check(options: argparse.Namespace) -> None:
    """Before anything slow starts."""
    require_positive_int("--repeats", options.repeats)
    if options.lora is not None:
        require_positive_int("--lora", options.lora)
    if (path := options.output) and (path.is_dir() or not path.parent.is_dir()):
        raise SettingError(
            f"--output {path} cannot be written; name a file in a folder that exists."
        )
