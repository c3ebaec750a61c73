"""The self-check of a GPU's decoder and of its slabs. Both must be right to the bit."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_plugin.backends.interface import Prepared, Problem, WeightUse
from moe_plugin.backends.random_weights import expanded, random_stored
from moe_plugin.backends.storage import Packed, StoredWeight
from moe_plugin.backends.torch.decoding import decoded_expert

_EXTREME_EXPONENTS = (0, 1, 254, 255)


def difference_in_decoding(kernels: Any, counts: Sequence[int]) -> str:
    """For small kernels whose problem has a storage. The result is empty if they are right."""
    problem, generator = kernels.problem, torch.Generator().manual_seed(0)
    groups = kernels.group(torch.tensor(counts, device=problem.device), sum(counts))
    for weight in _samples(problem, generator):
        buffer = torch.zeros(len(counts), *weight.layout.shape, dtype=problem.dtype, device="cpu")
        actual = buffer.to(problem.device, copy=True)
        kernels.decode(weight.to(problem.device), groups.counts, range(len(counts)), actual)
        for expert in (expert for expert, count in enumerate(counts) if count):
            buffer[expert] = decoded_expert(weight, expert, problem.dtype)
        if not actual.cpu().allclose(buffer, rtol=0, atol=0, equal_nan=True):
            return "a decoded weight differs from the torch backend's"

    stored = random_stored(problem, is_fc1=False, generator=generator)
    a = torch.randn(sum(counts), problem.ffn_hidden_size, generator=generator, device="cpu")
    a, probs = a.to(problem.device, problem.dtype), torch.ones(len(a), device=problem.device)
    kernels.buffer_bytes = 2 * problem.hidden_size * problem.ffn_hidden_size * a.itemsize
    weights = (
        kernels.prepare_weight(stored, WeightUse.FC2_FORWARD),
        expanded(problem, False, stored),
    )
    in_slabs, at_once = (
        kernels.fc2_forward(groups, a, probs, Prepared(each.to(problem.device))) for each in weights
    )
    return "" if in_slabs.equal(at_once) else "a GEMM over slabs differs from one over all experts"


def _samples(problem: Problem, generator: torch.Generator) -> Iterator[StoredWeight]:
    """fc1 with every code, under each kind of scale that a checkpoint may have."""

    def random_bytes(like: Tensor) -> Tensor:
        return torch.empty_like(like, dtype=torch.uint8).random_(generator=generator)

    layout, weight = problem.layout(is_fc1=True), random_stored(problem, True, generator)
    if not isinstance(weight, Packed):
        yield StoredWeight(weight, None, layout)
        return
    codes, exponents = map(random_bytes, weight)
    exponents.view(-1)[: len(_EXTREME_EXPONENTS)] = exponents.new_tensor(_EXTREME_EXPONENTS)
    floats = torch.rand(exponents.shape, generator=generator, device="cpu")
    for scales in (exponents, floats, floats.bfloat16()):
        yield StoredWeight(codes, scales, layout)
