"""Run `moe-plugin check`, with this checkout's GPU tests as further parts."""

import argparse
import dataclasses
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from moe_plugin.check import parts
from moe_plugin.check.parts import cuda_kernels, package
from moe_plugin.check.runner import Need, Part
from moe_plugin.cli import check
from moe_plugin.cli.exits import exit_status

ROOT = Path(__file__).resolve().parents[1]
WORKERS = min(len(os.sched_getaffinity(0)), 12)  # Compiling takes most of the tests' time.


def _sanitizer() -> str | None:
    return None if shutil.which("compute-sanitizer") else "no compute-sanitizer is on PATH"


def pytest_part(
    name: str,
    seconds: int,
    files: str,
    selection: str,
    rehearsed: str | None = None,
    *,
    needs: Sequence[Need] = (),
    gpu_needs: Sequence[Need] = (),
    workers: int = WORKERS,
) -> Part:
    """`files` are under tests/. `selection` is pytest's -k, and `rehearsed` is that on a CPU."""
    paths = [f"tests/{file}" for file in files.split()]
    pytest = [sys.executable, "-m", "pytest", "-v", "-m", "", *paths]
    command = [*pytest, f"--numprocesses={workers}", "-k", selection]
    rehearsal = [*pytest, "-k", rehearsed or selection]
    return Part(name, seconds, command, rehearsal, needs, gpu_needs, folder=ROOT, summary_lines=1)


def sanitized(part: Part, *gpu_needs: Need) -> Part:
    # cuda-bindings probes for functions that a driver may lack, which counts as an API error.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
    return dataclasses.replace(
        part,
        command=[*sanitizer, *part.command],
        gpu_needs=[*gpu_needs, _sanitizer],
        environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so each tensor has its own bounds
    )


def usable_te() -> str | None:
    """Asked in another process, because importing a broken Transformer Engine can crash."""
    gate = "from tests.support.te_layers import reasons_against as r; print(*r()[:1], end='')"
    answer = subprocess.run([sys.executable, "-c", gate], cwd=ROOT, capture_output=True, text=True)
    return answer.stdout or None


CONFORMANCE = "backends/test_conformance.py"
LOW_RANK = "backends/test_low_rank.py"
ROUTING = "backends/test_routing.py backends/test_sort.py"
LAYER = (
    f"{CONFORMANCE} backends/gpu/test_real_sizes.py backends/gpu/test_bad_counts.py "
    "layer/test_graphs.py"
)
FEW = "(probs_dtype and float64 or half_precision)"
MOVES = (
    "(routed_edges or routed_step and per_expert) and (cuda_sm90 or triton_pointers and copied) "
    "or plain_forms_bits and a_map-70-45"
)
ONE_ADAPTER = "frozen and A1 and not B1 and copied"
NEITHER = "not triton and not cuda"  # "torch" is in nearly every test's dtype.

CORE = [
    pytest_part(
        "test-routed",
        60,
        ROUTING,
        "not compile",
        "test_routed_edges and torch and not compile",
    ),
    parts.BENCH_LAYER,
    pytest_part(
        "test-fp8",
        90,
        "backends/fp8",
        "not transformer_engine",
        "other_dtypes and not transformer_engine",
    ),
    pytest_part(
        "self-check",
        70,
        "backends/gpu/test_self_check.py",
        "this_gpu_passes",
        "this_gpu_passes or a_pass_is_cached",
    ),
    pytest_part("train", 150, "training/test_on_device.py", "test", "half_precision"),
    pytest_part("test-cuda", 90, LAYER, "cuda", f"cuda and {FEW}", gpu_needs=[cuda_kernels]),
]
TESTS = [
    pytest_part(
        "test-inductor",
        140,
        "backends/gpu/test_capture.py",
        "inductors_graphs",
        "inductors_graphs or graphs_pool",
    ),
    pytest_part("test-megatron-graphs", 120, "backends/gpu/test_megatron_graphs.py", "test"),
    pytest_part(
        "test-outside",
        70,
        "backends/test_routing.py test_transformers.py",
        "under_the_compiler or on_the_gpus",
        "torch and under_the_compiler or on_the_gpus",
    ),
    pytest_part("test-triton", 120, LAYER, "triton", f"triton and {FEW}"),
    pytest_part(
        "test-te",
        50,
        "backends/te/test_conformance.py backends/te/test_layer.py backends/te/test_fp8.py",
        "test",
        needs=[usable_te],
    ),
    pytest_part("test-torch", 40, LAYER, NEITHER, f"{NEITHER} and {FEW}"),
]
SANITIZER = [
    sanitized(
        pytest_part(
            "sanitize-cuda",
            180,
            CONFORMANCE,
            "cuda and (ragged_edges and per_expert or test_counts or test_main_grad and add)",
            f"cuda and {FEW}",
            workers=0,
        ),
        cuda_kernels,
    ),
    sanitized(
        pytest_part("sanitize-moves", 240, ROUTING, MOVES, f"({MOVES}) and one and slot", workers=0)
    ),
]
FINE_TUNING = [
    pytest_part(
        "test-lora",
        150,
        "test_peft.py bench/test_lora.py",
        "on_the_gpus or on_an_h100",
        "fp32_adapters",
        needs=[package("peft")],
        workers=0,  # It times the GPU.
    ),
    pytest_part(
        "test-packed",
        120,
        "test_quantised.py bench/test_packed.py",
        "on_the_gpus or on_an_h100",
        "a_wrong_decoder",
        needs=[package("peft")],
        workers=0,
    ),
]
LORA_KERNELS = [
    pytest_part("test-lora-kernels", 380, LOW_RANK, "test", f"torch and {ONE_ADAPTER}"),
    sanitized(
        pytest_part(
            "sanitize-lora", 160, LOW_RANK, "cuda and frozen", f"cuda and {ONE_ADAPTER}", workers=0
        ),
        cuda_kernels,
    ),
]
QUANTISED = [
    pytest_part(
        "test-packed-kernels",
        300,
        "backends/test_stored_weights.py",
        "test",
        "partial and torch",
        needs=[package("transformers")],
    ),
    pytest_part(
        "test-gpt-oss-120b",
        240,
        "test_gpt_oss_120b.py",
        "tried",
        "counted",
        needs=[package("peft")],
        workers=0,  # It fills the GPU.
    ),
]
GROUPS = {"core": CORE, "tests": TESTS, "sanitizer": SANITIZER, "lora-kernels": LORA_KERNELS}
GROUPS |= {"quantised": QUANTISED} | parts.GROUPS
GROUPS["fine-tuning"] = FINE_TUNING + parts.FINE_TUNING


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    check.add_arguments(parser, GROUPS)
    return exit_status(
        lambda options: check.run(options, GROUPS), parser.parse_intermixed_args(arguments)
    )


if __name__ == "__main__":
    sys.exit(main())
