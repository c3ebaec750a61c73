"""The expert layer as one would write it in plain PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_plugin.backends.activation import Activation
from moe_plugin.bench.workload import Counts, Workload
from moe_plugin.functional import reference


class Experts(NamedTuple):
    """An implementation under autograd."""

    forward: Callable[[Tensor, Counts, Tensor], Tensor]  # of x, counts and probs
    leaves: Sequence[Tensor] = ()  # to freeze, so that backward is the dgrads alone


def loop(work: Workload) -> Experts:
    """One pair of linear layers per expert: cuBLAS on a GPU."""
    experts = [_leaves(work, expert) for expert in range(work.shape.num_experts)]

    def forward(x: Tensor, counts: Counts, probs: Tensor) -> Tensor:
        outputs, sizes = [], counts.host.tolist()
        for expert, rows, p in zip(
            experts, x.split(sizes), probs[:, None].split(sizes), strict=True
        ):
            h = F.linear(rows, expert["linear_fc1.weight"], expert.get("linear_fc1.bias"))
            y = F.linear(activate(work.problem.activation, h, p), expert["linear_fc2.weight"])
            outputs.append(y + p.to(y.dtype) * expert["linear_fc2.bias"] if work.shape.bias else y)
        return torch.cat(outputs)

    return Experts(forward, [leaf for expert in experts for leaf in expert.values()])


def grouped_mm(work: Workload) -> Experts:
    """PyTorch's grouped GEMM, with eager elementwise steps between."""
    leaves = _leaves(work, slice(None))
    mlp = functools.partial(_grouped_mlp, work.problem.activation, leaves)
    return Experts(lambda x, counts, probs: mlp(x, counts.device, probs), list(leaves.values()))


def grouped_mm_compiled(work: Workload) -> Experts:
    """The same as one compiled graph. Freezing its weights would compile it a second time."""
    allow_many_compilations()
    leaves = _leaves(work, slice(None))
    mlp = torch.compile(_grouped_mlp, fullgraph=True, dynamic=False)

    def forward(x: Tensor, counts: Counts, probs: Tensor) -> Tensor:
        with torch.compiler.set_stance("default"):  # Megatron's CPU mode turns compiling off
            return mlp(work.problem.activation, leaves, x, counts.device, probs)

    return Experts(forward)


def allow_many_compilations() -> None:
    """After eight shapes, a compiled peer would fail or fall back to eager."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, 64)


def activate(activation: Activation, h: Tensor, probs: Tensor) -> Tensor:
    return reference.activate(h, activation) * probs.to(h.dtype)


def _grouped_mlp(
    activation: Activation, leaves: dict[str, Tensor], x: Tensor, counts: Tensor, probs: Tensor
) -> Tensor:
    def bias(linear: str) -> Tensor:  # in fp32, so that its gradient is summed in fp32
        rows = leaves[f"{linear}.bias"].float().repeat_interleave(counts, 0, output_size=len(x))
        return rows.to(x.dtype)

    biased = "linear_fc1.bias" in leaves
    ends, p = counts.cumsum(0, dtype=torch.int32), probs[:, None]
    h = torch._grouped_mm(x, leaves["linear_fc1.weight"].mT, ends)
    a = activate(activation, h + bias("linear_fc1") if biased else h, p)
    y = torch._grouped_mm(a, leaves["linear_fc2.weight"].mT, ends)
    return y + p.to(y.dtype) * bias("linear_fc2") if biased else y


def _leaves(work: Workload, index: int | slice) -> dict[str, Tensor]:
    return {
        name: work.lend(work.x.new_empty(0), name, index, uses_grad=True)
        for name in work.parameters
    }
