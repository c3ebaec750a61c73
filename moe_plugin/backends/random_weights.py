"""Stored weights of random codes, for the self-check and the benchmark."""

import torch
from torch import Tensor

from moe_plugin.backends.interface import Problem
from moe_plugin.backends.storage import E2M1, Packed, StoredWeight
from moe_plugin.backends.torch.decoding import decoded_expert

_E8M0_OF_ONE = 127


def random_stored(problem: Problem, is_fc1: bool, generator: torch.Generator) -> Tensor | Packed:
    """In the problem's storage, on the generator's device. A product keeps its input's size."""
    layout, experts = problem.layout(is_fc1), problem.num_experts
    options = {"generator": generator, "device": generator.device}
    shape, spread = (experts, *layout.data_shape), layout.columns**-0.5
    if layout.codes is None:
        return torch.randn(shape, dtype=problem.dtype, **options).mul_(spread)  # type: ignore[call-overload]
    data = torch.randint(256, shape, dtype=torch.uint8, **options)  # type: ignore[call-overload]
    scales = torch.rand(experts, *layout.scales_shape, **options).add_(0.5)  # type: ignore[call-overload]
    if layout.codes == E2M1:  # whose codes are about 3 in size
        exponents = scales.mul_(spread / 3).log2_().round_()
        return Packed(data, exponents.add_(_E8M0_OF_ONE).to(torch.uint8))
    # Without the exponent's top bit, codes are below 2, and none is NaN.
    return Packed(data.bitwise_and_(0b1011_1111).view(torch.float8_e4m3fn), scales.mul_(2 * spread))


def expanded(problem: Problem, is_fc1: bool, weight: Tensor | Packed) -> Tensor:
    """As a layer with no storage holds it: `[E, out, in]`, with its rows still in their order."""
    layout = problem.layout(is_fc1)._replace(interleave=0)
    data, scales = weight if isinstance(weight, Packed) else (weight, None)
    stored = StoredWeight(data, scales, layout)
    matrices = data.new_empty(len(data), *layout.shape, dtype=problem.dtype)
    for expert, matrix in enumerate(matrices):
        matrix.copy_(decoded_expert(stored, expert, problem.dtype))
    return matrices
