"""Who can take part, and how each is built."""

import contextlib
from collections.abc import Sequence

import torch

from moe_plugin.backends import BACKENDS, Needs, UnavailableError, load_backend
from moe_plugin.backends.interface import Problem
from moe_plugin.bench import peers, stock
from moe_plugin.bench.ceilings import CEILINGS
from moe_plugin.bench.peers import Experts
from moe_plugin.bench.results import FP8_SUFFIX
from moe_plugin.bench.workload import Counts, Workload, build_layer

_PLAIN = {
    "loop": peers.loop,
    "grouped_mm": peers.grouped_mm,
    "grouped_mm_compiled": peers.grouped_mm_compiled,
}
PEERS = (*_PLAIN, *stock.STOCK, *CEILINGS)


def runnable_backends(problem: Problem, bias: bool = False) -> list[str]:
    names = []
    for name in BACKENDS:
        with contextlib.suppress(UnavailableError):
            names.append(load_backend(name, problem, Needs(bias=bias), named=True)[0].name)
    return names


def installed_peers(among: Sequence[str]) -> list[str]:
    """Compiling for a CPU takes long and needs a C++ compiler, so there it must be asked for."""
    absent = [name for name in stock.STOCK if stock.missing(name)]
    absent += [] if torch.cuda.is_available() else ["grouped_mm_compiled"]
    return [name for name in among if name not in absent]


def build_experts(name: str, work: Workload) -> Experts:
    """Any contestant but a ceiling."""
    if name in _PLAIN:
        return _PLAIN[name](work)
    if name in stock.STOCK:
        return stock.stock_experts(name, work)
    backend, problem = backend_and_problem(name, work)
    layer = build_layer(work.shape, backend, work.dtype, torch.device("meta"), problem.fp8)
    layer.linear_fc1, layer.linear_fc2 = work.weights.linear_fc1, work.weights.linear_fc2
    backend = layer.backend_name
    return Experts(lambda x, counts, probs: layer(x, counts_for(backend, counts), probs))


def backend_and_problem(name: str, work: Workload) -> tuple[str, Problem]:
    """What one of our contestants runs."""
    fp8 = work.fp8 if name.endswith(FP8_SUFFIX) else None
    return name.removesuffix(FP8_SUFFIX), work.problem._replace(fp8=fp8)


def in_fp8(backends: Sequence[str], work: Workload) -> list[str]:
    """Those of the backends that have the recipe. If none has, `auto` stands in."""
    able = runnable_backends(work.problem._replace(fp8=work.fp8), work.shape.bias)
    if work.device.type == "cuda" and len(backends) > 1:
        able = [name for name in able if name != "torch"]  # which only imitates FP8, and slowly
    return [name + FP8_SUFFIX for name in [name for name in backends if name in able] or ["auto"]]


def counts_for(backend: str, counts: Counts) -> torch.Tensor:
    """The counts where this backend of ours reads them."""
    return counts.host if backend == "torch" else counts.device
