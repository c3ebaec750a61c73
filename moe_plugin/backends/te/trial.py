"""The self-check of `te`: one small step, compared with the `torch` backend on the CPU.

It finds what no version shows, such as a build against an older cuBLAS. TE reports such faults
with exceptions, so unlike our own kernels it is tried in this process.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vector_norm

from moe_plugin.backends.interface import Destination, Problem, Projection
from moe_plugin.backends.te.installed import quoted
from moe_plugin.backends.te.step import Step, TEBackend
from moe_plugin.backends.torch import TorchKernels

_COUNTS, _SURPLUS = (37, 0, 1, 14), 5  # repeated over the experts
_HIDDEN, _WIDTH = 72, 40
_TOLERANCE = 2**-5  # of the largest value: a few bf16 roundings
_FP8_TOLERANCE, _FP4_TOLERANCE = 0.2, 0.5  # in the norm, from results that are not quantised


def failure_of(backend: TEBackend, bias: bool) -> str | None:
    """Why the backend must not be trusted, or None."""
    real, sizes = backend.problem, (_HIDDEN, _WIDTH)
    order, measure, tolerance = torch.inf, "largest value", _TOLERANCE
    if real.fp8:  # with the layer's own alignment, of which TE's quantisers are particular
        sizes = (128 + real.hidden_size % 128, 128 + real.ffn_hidden_size % 128)
        order, measure = 2, "norm"
        tolerance = _FP4_TOLERANCE if real.fp8 == "nvfp4" else _FP8_TOLERANCE
    problem = real._replace(hidden_size=sizes[0], ffn_hidden_size=sizes[1])
    on_cpu = problem._replace(device=torch.device("cpu"))
    # A layer may be first called under any of PyTorch's modes.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        wanted = _Trial(on_cpu, bias).on_torch()
        try:
            actual = _Trial(problem, bias).on_te(replace(backend, problem=problem))
        except Exception as error:
            return quoted(error)
    for name, reference in wanted.items():
        difference = vector_norm(actual[name].float() - reference.float(), order)
        if not (share := difference / vector_norm(reference.float(), order)) <= tolerance:
            return f"{name} differs from the torch backend's by {share:.2g} of its {measure}"
    return None


class _Trial:
    def __init__(self, problem: Problem, bias: bool) -> None:
        generator, experts = torch.Generator().manual_seed(0), problem.num_experts

        def random(*shape: int, scale: float = 1, dtype: torch.dtype = problem.dtype) -> Tensor:
            # Small multiples of a power of two give an exact h, which no clamp can see two ways.
            values = torch.randint(-2, 3, shape, generator=generator, device="cpu") * scale
            return values.to(problem.device, dtype)

        def projection(out: int, inputs: int, dtype: torch.dtype) -> Projection:
            weight = random(experts, out, inputs, scale=1 / 8, dtype=dtype)
            return Projection(weight, random(experts, out, dtype=dtype) if bias else None)

        self.problem = problem
        counts = [_COUNTS[expert % len(_COUNTS)] for expert in range(experts)]
        self.counts = torch.tensor(counts, device=problem.device)
        rows = sum(counts) + _SURPLUS
        hidden, width = problem.hidden_size, problem.ffn_hidden_size
        self.x, self.dy = random(rows, hidden), random(rows, hidden)
        self.probs = random(rows, dtype=torch.float32).sigmoid()
        shapes = ((problem.activation.halves * width, hidden), (hidden, width))
        self.fc1, self.fc2 = (projection(*shape, problem.dtype) for shape in shapes)
        self.grads = [projection(*shape, torch.float32) for shape in shapes]
        self.weights = [Destination(grad.weight, True) for grad in self.grads]
        self.biases = [None if b is None else Destination(b, True) for _, b in self.grads]

    def on_torch(self) -> dict[str, Tensor]:
        kernels = TorchKernels(self.problem)
        groups = kernels.group(self.counts, len(self.x))
        h, a = kernels.fc1_forward(groups, self.x, self.probs, self.fc1)
        y = kernels.fc2_forward(groups, a, self.probs, self.fc2)
        dh, a, dp = kernels.fc2_dgrad(groups, self.dy, h, self.probs, self.fc2)
        kernels.wgrad(groups, dh, self.x, None, self.weights[0], self.biases[0])
        kernels.wgrad(groups, self.dy, a, self.probs, self.weights[1], self.biases[1])
        return self._results(y, kernels.fc1_dgrad(groups, dh, self.fc1), dp)

    def on_te(self, backend: TEBackend) -> dict[str, Tensor]:
        step = Step(backend, (self.fc1, self.fc2), trained=(True, True))
        y, _, saved = step.forward(self.x, self.probs, self.counts, for_backward=True)
        dx, dp, rest = step.backward(self.dy, saved, () if backend.delay_wgrad else self.weights)
        for remainder, weight, bias in zip(rest, self.weights, self.biases, strict=True):
            remainder.send(weight if backend.delay_wgrad else None, bias)
        return self._results(y, dx, dp)

    def _results(self, y: Tensor, dx: Tensor, dp: Tensor) -> dict[str, Tensor]:
        (dw1, db1), (dw2, db2) = self.grads
        named = {"y": y, "dx": dx, "dp": dp, "dW1": dw1, "db1": db1, "dW2": dw2, "db2": db2}
        return {name: value.cpu() for name, value in named.items() if isinstance(value, Tensor)}
