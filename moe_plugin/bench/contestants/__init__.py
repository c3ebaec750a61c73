"""Who can take part, and how each is built."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from moe_plugin.backends import BACKENDS, Needs, UnavailableError, engine_for, load_backend
from moe_plugin.backends.engine import Engine
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import Problem
from moe_plugin.bench.contestants import deepgemm, optional, peers, rivals, stock
from moe_plugin.bench.contestants.ceilings import CEILINGS
from moe_plugin.bench.contestants.peers import Experts
from moe_plugin.bench.results import FP8_SUFFIX, GRAD_SUFFIX, backend_of, uses_grad
from moe_plugin.bench.workload import Counts, Workload, build_layer

_PLAIN = {
    "loop": peers.loop,
    "grouped_mm": peers.grouped_mm,
    "grouped_mm_compiled": peers.grouped_mm_compiled,
}
_UNDIRECTED = "triton_dispatch"  # our kernels, launched by Triton and not directly
PEERS = (*_PLAIN, *stock.STOCK, *CEILINGS, deepgemm.NAME, _UNDIRECTED)
LAYER_PEERS = (*stock.STOCK, *rivals.RIVALS)
PEERS_ON_RANKS = (*stock.STOCK, stock.STOCK_DISPATCHER)


def runnable_backends(problem: Problem, bias: bool = False) -> list[str]:
    names = []
    for name in BACKENDS:
        with contextlib.suppress(UnavailableError):
            names.append(load_backend(name, problem, Needs(bias=bias), named=True)[0].name)
    return names


def installed_peers(among: Sequence[str]) -> list[str]:
    """Compiling for a CPU takes long and needs a C++ compiler, so there it must be asked for."""
    only_if_named = [_UNDIRECTED] + ([] if torch.cuda.is_available() else ["grouped_mm_compiled"])
    return [name for name in among if name not in only_if_named and not optional.missing(name)]


def build_experts(name: str, work: Workload) -> Experts:
    """Any contestant but a ceiling."""
    if name in _PLAIN:
        return _PLAIN[name](work)
    if name in stock.STOCK:
        return stock.stock_experts(name, work)
    engine = _undirected(work) if name == _UNDIRECTED else engine_of(name, work)
    options = {"fp8": work.fp8 if engine.problem.fp8 else None, "layout": work.layout}
    layer = build_layer(work.shape, engine.name, work.dtype, torch.device("meta"), **options)
    for parameter_name, _ in [*layer.named_parameters()]:
        stacked, index = stock.stacked_place(parameter_name)
        parameter = torch.nn.Parameter(work.parameters[stacked].data[index])
        if uses_grad(name):
            work.lend(parameter, stacked, index, uses_grad=True)
        else:
            parameter.main_grad = work.main_grads[stacked][index]  # type: ignore[attr-defined]
        linear, _, kind = parameter_name.partition(".")
        setattr(layer.get_submodule(linear), kind, parameter)
    layer.cache_fp8_weights()
    if name == _UNDIRECTED:
        layer._graphs = engine
    return Experts(lambda x, counts, probs: layer(x, counts_for(engine, counts), probs))


def engine_of(name: str, work: Workload) -> Engine:
    """What one of our contestants runs."""
    problem = work.problem._replace(
        fp8=Recipe.named(work.fp8 if name.endswith(FP8_SUFFIX) else None)
    )
    return engine_for(backend_of(name), problem, Needs(work.shape.bias))


def _undirected(work: Workload) -> Engine:
    from moe_plugin.backends.triton.dispatch import DirectDispatch, Dispatch

    engine: Any = load_backend("triton", work.problem, Needs(), named=True)[0]
    if isinstance(engine.kernels.dispatch, DirectDispatch):
        engine.kernels.dispatch = Dispatch(work.device)
    return engine


def ours_against(peers: Sequence[str], backends: Sequence[str], work: Workload) -> list[str]:
    """Each backend, and again with `.grad` if a peer has that, and again in FP8 if asked."""
    with_grad = [name + GRAD_SUFFIX for name in backends] if any(map(uses_grad, peers)) else []
    return [*backends, *with_grad, *(in_fp8(backends, work) if work.fp8 else ())]


def in_fp8(backends: Sequence[str], work: Workload) -> list[str]:
    """Those of the backends that have the recipe. If none has, `auto` stands in."""
    able = runnable_backends(work.problem._replace(fp8=Recipe.named(work.fp8)), work.shape.bias)
    if work.device.type == "cuda" and len(backends) > 1:
        able = [name for name in able if name != "torch"]  # which only imitates FP8, and slowly
    return [name + FP8_SUFFIX for name in [name for name in backends if name in able] or ["auto"]]


def counts_for(engine: Engine, counts: Counts) -> torch.Tensor:
    return counts.device if engine.counts_on_device else counts.host
