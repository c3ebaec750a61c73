"""The parts that need only the installed package. scripts/gpu_check.py adds the tests.

The time limits of a group add up to at most `GROUP_SECONDS`, so that it fits in a ten-minute job.
"""

import importlib.util
import sys
from collections.abc import Sequence

import torch

from moe_plugin.check.runner import Need, Part

GROUP_SECONDS = 540


def package(name: str) -> Need:
    return lambda: None if importlib.util.find_spec(name) else f"{name} is not installed"


def _nvidia_gpu(*majors: int, otherwise: str) -> Need:
    def lack() -> str | None:
        major = None if torch.version.hip else torch.cuda.get_device_properties(0).major
        return None if major in majors else otherwise

    return lack


cuda_kernels = _nvidia_gpu(8, 9, otherwise="the cuda backend has no kernels for this GPU")
fp8_kernels = _nvidia_gpu(9, 10, otherwise="triton has no FP8 kernels for this GPU")


def _command(arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "moe_plugin", *arguments.split()]


def _bench(
    name: str,
    seconds: int,
    shapes: str,
    options: str,
    *,
    rehearsed: str | None = None,
    needs: Sequence[Need] = (),
    gpu_needs: Sequence[Need] = (),
    **environment: str,
) -> Part:
    """Where the mode has a choice of peers, `options` makes it, or all installed ones are timed."""
    command = f"bench --repeats 5 --shape {shapes} {options} --output {{json}}"
    rehearsal = f"bench --repeats 1 --shape 64x32x4x256 {rehearsed or options} --output {{json}}"
    environment["MOE_PLUGIN_SELF_CHECK"] = "0"  # It would take much of the time limit.
    commands = _command(command), _command(rehearsal)
    return Part(f"bench-{name}", seconds, *commands, needs, gpu_needs, environment)


def _compare(name: str, options: str, gpu_needs: Sequence[Need] = ()) -> Part:
    options += " --output {json}"
    # At the recipe's own EP, a token would have one expert here, and nothing to be summed.
    command = f"compare qwen3-30b-a3b --ep 4 {options}"
    small = "tiny model.add_bias_linear=false --tokens 64 --repeats 1"
    rehearsal = f"compare {small} {options} --backend torch"
    commands = _command(command), _command(rehearsal)
    return Part(f"compare-{name}", 110, *commands, gpu_needs=gpu_needs, summary_lines=50)


_LAYER = "--mode layer --backend auto"
_FP8 = "--fp8 blockwise --backend auto"
_TE_PEERS = "te_grouped te_op_fuser" if importlib.util.find_spec("transformer_engine") else ""
_TRAIN = (
    "launch tiny model.bf16=true experts.verify=2 training.global_batch_size=null "
    "training.output_dir={scratch} training.steps="
)

BENCH_LAYER = _bench(
    "layer",
    80,
    "fine-grained qwen3-30b-ep16",
    f"{_LAYER} --peer sequential transformers {_TE_PEERS}",
)
QUICK = [
    # Each names its backend, because `auto` would replace one that fails its self-check.
    _compare("cuda", "--backend cuda", gpu_needs=[cuda_kernels]),
    _compare("triton", "--backend triton"),
    _compare("fp8", "--backend triton --fp8 blockwise", gpu_needs=[fp8_kernels]),
    Part(
        "launch",
        130,
        _command(f"{_TRAIN}20"),
        _command(f"{_TRAIN}2"),
        environment={"NNODES": "1", "NODE_RANK": "0"},
    ),
    BENCH_LAYER,
]
BENCHMARKS = [
    _bench("per-expert", 80, "qwen3-30b-8k qwen3-30b-ep16", f"{_LAYER} --layout per_expert --peer"),
    _bench(
        "cuda",
        120,
        "fine-grained deepseek-v3 gpt-oss qwen3-235b qwen3-30b-ep16 qwen3-30b mixtral",
        "--backend cuda --peer gemms dense grouped_mm sequential",
        rehearsed="--backend cuda --peer loop --mode host",
        gpu_needs=[cuda_kernels],
    ),
    _bench(
        "fp8",
        100,
        "deepseek-v3 qwen3-30b 2048x768x16x4096 2048x768x16x32768",
        f"{_FP8} --peer",
        gpu_needs=[fp8_kernels],
    ),
    _bench("fp8-layer", 60, "deepseek-v3", f"--mode layer {_FP8} --peer", gpu_needs=[fp8_kernels]),
    _bench("gather", 30, "fine-grained", f"{_LAYER} --peer", MOE_PLUGIN_FUSED_GATHER="1"),
    _bench("router", 30, "fine-grained", f"{_LAYER} --narrow-router --peer"),
    _bench(
        "launches",
        40,
        "qwen3-30b-ep16 small-batch",
        "--backend triton --peer triton_dispatch",
        rehearsed="--backend triton --peer triton_dispatch --mode host",
    ),
    _bench("triton", 50, "fine-grained gpt-oss", "--backend triton --peer loop grouped_mm"),
    _bench("torch", 30, "fine-grained gpt-oss", "--backend torch --peer loop grouped_mm"),
]
FINE_TUNING = [
    _compare("lora", "--lora 16"),
    _bench(
        "lora",
        90,
        "2048x768x128x32768 qwen3-30b",
        "--mode lora",
        needs=[package("peft")],
    ),
    _bench("packed", 70, "gpt-oss", "--mode packed"),
]
# These compile or autotune for minutes, so they never share a time limit with our own figures.
RIVALS = [
    _bench("liger", 260, "fine-grained", f"{_LAYER} --peer liger", needs=[package("liger_kernel")]),
    _bench(
        "sonicmoe", 160, "fine-grained", f"{_LAYER} --peer sonicmoe", needs=[package("sonicmoe")]
    ),
    _bench(
        "deepgemm",
        120,
        "deepseek-v3",
        f"{_FP8} --peer deepgemm",
        needs=[package("deep_gemm")],
        gpu_needs=[fp8_kernels],
    ),
]
# The first is the default.
GROUPS = {"quick": QUICK, "benchmarks": BENCHMARKS, "fine-tuning": FINE_TUNING, "rivals": RIVALS}
