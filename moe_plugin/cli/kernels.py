"""Compile the cuda backend's kernels into the cache before a job starts. This needs no GPU."""

import argparse
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import torch

from moe_plugin.backends import UnavailableError
from moe_plugin.backends.cuda.kernel import kernels_of_any_model
from moe_plugin.backends.cuda.support import require_nvrtc
from moe_plugin.backends.cuda.tiles import SHARED_LIMITS
from moe_plugin.backends.gpu import cache
from moe_plugin.backends.triton.tiles import architecture_name
from moe_plugin.errors import SettingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=["cuda"], required=True)
    parser.add_argument(
        "--arch",
        nargs="+",
        type=architecture_name,
        choices=SHARED_LIMITS,
        default=["sm_80", "sm_90"],
    )
    parser.add_argument("--all", action="store_true", required=True, help="for every model")
    parser.add_argument("--lora", action="store_true", help="also for LoRA on the experts")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")


def run(options: argparse.Namespace) -> int:
    try:
        require_nvrtc()
    except UnavailableError as reason:
        raise SettingError(f"--backend cuda {reason}") from reason
    if not cache.write("writable", b""):
        raise SettingError(f"--all cannot fill {cache.folder()}; set MOE_PLUGIN_CACHE elsewhere.")
    from moe_plugin.backends.cuda.compiler import compiled

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        for arch in options.arch:
            kernels = kernels_of_any_model(arch, getattr(torch, options.dtype), options.lora)
            list(pool.map(functools.partial(compiled, arch=arch), kernels))
            print(f"{cache.folder()} has the {len(kernels)} kernels for {arch}.")
    return 0
