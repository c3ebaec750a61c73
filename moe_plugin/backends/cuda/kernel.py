"""Names each kernel in C++. A kernel is specialised on types and tile, never on any size."""

import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import torch

from moe_plugin.backends.activation import ACTIVATIONS, Activation
from moe_plugin.backends.cuda.tiles import Tile, Tiles, built_in_tiles, narrow_tile

SOURCES = Path(__file__).with_name("kernels")

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "float",
    torch.float64: "double",
}
# The operand of each GEMM that can be x or dy.
_GATHERED = {
    "fc1_forward": "LEFT",
    "fc2_dgrad": "LEFT",
    "fc2_wgrad": "LEFT",
    "fc1_wgrad": "RIGHT",
    "narrow": "LEFT",
    "narrow_wgrad": "RIGHT",
}


class Kernel(NamedTuple):
    name: str
    source: str  # a few definitions, then one file of SOURCES
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


def _source(file: str, **definitions: object) -> str:
    lines = [f"#define {name} {value}" for name, value in definitions.items()]
    return "\n".join([*lines, f'#include "{file}"\n'])


PLAN = Kernel("plan", _source("plan.cu", NAME="plan"), threads=32)


@functools.cache
def probs_grad(probs: torch.dtype) -> Kernel:
    name, threads = "probs_grad", 256
    source = _source("probs_grad.cu", NAME=name, THREADS=threads, PROBS=_TYPES[probs])
    return Kernel(name, source, threads)


@functools.cache
def move(name: str, dtype: torch.dtype) -> Kernel:
    """`gather` or `combine`."""
    threads, way = 256, _cpp(name == "combine")
    source = _source("moves.cu", NAME=name, THREADS=threads, ELEMENT=_TYPES[dtype], COMBINES=way)
    return Kernel(name, source, threads)


@functools.cache
def sort(name: str, probs: torch.dtype) -> Kernel:
    """`count_slots`, `place_slots` or `unsort`."""
    threads, shared = 512, 8192
    source = _source(
        "sort.cu", NAME=name, THREADS=threads, SHARED_BYTES=shared, PROBS=_TYPES[probs]
    )
    return Kernel(name, source, threads, shared)


def token_gemm(
    name: str,
    tile: Tile,
    dtype: torch.dtype,
    activation: Activation,
    probs: torch.dtype,
    gathers: bool = False,
    low_rank: bool = False,
) -> Kernel:
    flags = _cpp(activation.gated, bool(activation.clamp or activation.up_softcap))
    activation_type = f"ActivationOf<Function::{activation.function.upper()}, {flags}>"
    op, last = {
        "fc1_forward": ("Fc1Forward", activation_type),
        "fc2_forward": ("Linear", "Major::K"),
        "fc2_dgrad": ("Fc2Dgrad", activation_type),
        "fc1_dgrad": ("Linear", "Major::MN"),
        "narrow": ("Linear", "Major::K"),
    }[name]
    return _gemm(name, tile, op, _cpp(dtype, probs, last), gathers, low_rank)


def weight_gemm(
    name: str,
    tile: Tile,
    dtype: torch.dtype,
    probs: torch.dtype,
    weight_grad: torch.dtype,
    bias_grad: torch.dtype,
    gathers: bool = False,
) -> Kernel:
    return _gemm(name, tile, "Wgrad", _cpp(dtype, probs, weight_grad, bias_grad), gathers)


def kernels_of_a_step(
    tiles: Tiles,
    activation: Activation,
    dtype: torch.dtype,
    probs: torch.dtype,
    grad: torch.dtype,
    routed: bool = False,
    fuses_gather: bool = False,
    lora: bool = False,
) -> list[Kernel]:
    """What `CudaKernels` launches when all parameter gradients go to tensors of dtype `grad`.

    With `lora`, both projections have factors.
    """
    kernels, fp32 = [PLAN, probs_grad(probs)], torch.float32
    kernels += [sort(name, probs) for name in ("count_slots", "place_slots", "unsort") if routed]
    kernels += [move(name, dtype) for name in ("gather", "combine") if routed]
    for name, tile in tiles._asdict().items():
        gathers = routed and fuses_gather and name in _GATHERED
        scale = fp32 if name in ("fc1_dgrad", "fc1_wgrad") else probs  # they take none
        if name.endswith("wgrad"):
            kernels.append(weight_gemm(name, tile, dtype, scale, grad, grad, gathers))
        else:
            kernels.append(token_gemm(name, tile, dtype, activation, scale, gathers, lora))
    if lora:
        tile = narrow_tile(tiles)
        for gathers in {False, routed and fuses_gather}:  # a and dh are never gathered
            kernels.append(token_gemm("narrow", tile, dtype, activation, fp32, gathers))
            kernels.append(weight_gemm("narrow_wgrad", tile, dtype, fp32, fp32, fp32, gathers))
    return kernels


def kernels_of_any_model(arch: str, dtype: torch.dtype, lora: bool = False) -> list[Kernel]:
    """Every activation and both gathers, with probabilities and gradients in fp32 or `dtype`.

    With `lora`, also the kernels of a layer that has factors.
    """
    activations = [Activation.named(name) for name in ACTIVATIONS]
    clamped = [each.name for each in activations if each.gated and not each.gate_softcap]
    activations += [Activation.named(name, clamp=1.0) for name in clamped]
    activations.append(Activation.named("situ_glu", softcaps=(1.0, None)))
    either = (torch.float32, dtype)
    steps = [
        (built_in_tiles(arch, activation), activation, dtype, probs, grad, True, fused, low_rank)
        for activation in activations
        for probs, grad, fused in itertools.product(either, either, (False, True))
        for low_rank in {False, lora}
    ]
    return [*dict.fromkeys(kernel for step in steps for kernel in kernels_of_a_step(*step))]


def _gemm(
    name: str, tile: Tile, op: str, arguments: str, gathers: bool, low_rank: bool = False
) -> Kernel:
    sizes = _cpp(tile.n, tile.stages, tile.buffers, tile.cluster, tile.prefetch)
    sizes += f", Gather::{_GATHERED[name] if gathers else 'NONE'}, {_cpp(low_rank)}"
    name += "_lora" * low_rank
    source = _source(
        "gemm.cu",
        NAME=name,
        OP=f"{op}<TilingOf<Loop::{tile.loop.upper()}, {sizes}>, {arguments}>",
        MAIN_LOOP="HopperLoop" if tile.uses_tma else "AmpereLoop",
        THREADS=tile.threads,
        BLOCKS_PER_CLUSTER=tile.cluster,
        SHARED_BYTES=tile.shared_bytes,
    )
    return Kernel(name, source, tile.threads, tile.shared_bytes, tile.cluster)


def _cpp(*arguments: torch.dtype | int | str) -> str:
    """Template arguments."""

    def spell(argument: torch.dtype | int | str) -> str:
        if isinstance(argument, torch.dtype):
            return _TYPES[argument]
        return argument if isinstance(argument, str) else str(argument).lower()

    return ", ".join(map(spell, arguments))
