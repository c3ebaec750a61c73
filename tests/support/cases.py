"""Builds layers and batches, and compares a step with the oracle."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from moe_plugin import GroupedMLP
from moe_plugin.backends import shared_engine
from moe_plugin.backends.cuda.tiles import SHARED_LIMITS
from moe_plugin.backends.engine import Request
from moe_plugin.backends.gpu.limits import chip_of
from moe_plugin.backends.interface import (
    Destination,
    Prepared,
    ProjectionDestinations,
    WgradOperands,
)
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.functional.gradients import Gradients
from tests.support import oracle

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

# The kernels that every conformance test runs on.
VARIANTS = ("torch", "triton_descriptors", "triton_pointers", "cuda_sm90", "cuda_sm80")

# Relative error in the norm: a few roundings of the dtype, for h, a, dh and the result.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 3e-6,
    torch.float16: 1.5e-3,
    torch.bfloat16: 1.2e-2,
}


@contextlib.contextmanager
def variant_selected(variant):
    """Yield the backend's name, with the backend held to the variant's kernels."""
    backend, _, kernels = variant.partition("_")
    hold = {"triton": _triton_held_to, "cuda": _cuda_held_to}.get(backend)
    shared_engine.cache_clear()
    try:
        with hold(kernels) if kernels else contextlib.nullcontext():
            yield backend
    finally:
        shared_engine.cache_clear()


def _triton_held_to(kernels):
    from moe_plugin.backends.triton import support

    descriptors, tiles_for = kernels == "descriptors", support.tiles_for
    on_gpu = DEVICE.type == "cuda"
    if descriptors and on_gpu and (torch.version.hip or torch.cuda.get_device_capability()[0] < 9):
        pytest.skip("this GPU has no tensor descriptors")

    def variant_tiles(arch, problem):
        if tiles_for(arch, problem).linear.descriptors != descriptors:
            arch = "sm_90" if descriptors else "sm_80" if arch == "sm_90" else "sm_86"
        tiles = tiles_for(arch, problem)
        assert {tile.descriptors for tile in tiles} == {descriptors}
        return tiles

    return mock.patch.object(support, "tiles_for", variant_tiles)


def _cuda_held_to(kernels):
    """A Hopper GPU also runs Ampere's kernels. With no GPU, the emulator runs both."""
    from moe_plugin.backends.cuda import support
    from tests.emulator.gpu import emulated_gpu

    wanted, tiles_for = kernels.replace("sm", "sm_"), support.tiles_for
    if DEVICE.type != "cuda":
        return emulated_gpu(wanted)
    arch, _ = chip_of(DEVICE)
    if arch not in SHARED_LIMITS or arch < wanted:
        pytest.skip(f"the kernels for {wanted} do not run on {arch}")
    chosen = wanted if arch == "sm_90" else arch
    return mock.patch.object(support, "tiles_for", lambda _, problem: tiles_for(chosen, problem))


def fp32_or(dtype, backend):
    """fp32, or `dtype` on a backend that takes only 16 bits."""
    return dtype if backend == "cuda" else torch.float32


def dtype_of(layer):
    return next(layer.parameters()).dtype


def engine_of(layer):
    return layer._choice().engine_for(layer.linear_fc1.first_weight())


def step_on(kernels, layer, x, counts, probs):
    """Forward and backward of the layer's weights, on these kernels and with no checks."""
    engine, request = SixGemms("", kernels), Request(weights := weights_of(layer))
    trained = [each.requires_grad for each in weights.flat()]
    into = Gradients(weights, trained, [None] * len(trained), check=None).destinations
    with torch.no_grad():
        engine.backward(request, *engine.forward(request, x, probs, counts), into)


def weights_of(layer):
    return layer._weights()


def make_layer(backend, experts=4, hidden=32, ffn=24, bias=True, seed=0, dtype=None, **options):
    """By default in the backend's most precise dtype, short of float64."""
    torch.manual_seed(seed)
    options |= {"bias": bias, "dtype": dtype or fp32_or(torch.float16, backend), "device": DEVICE}
    layer = GroupedMLP(experts, hidden, ffn, backend=backend, **options)
    assert layer.backend_name == backend
    layer.oracle_options = {
        "activation": options.get("activation", "swiglu"),
        "clamp": options.get("clamp"),
        "offset": options.get("linear_offset", 0),
        "softcaps": options.get("softcaps"),
    }
    if "glu_interleave_size" in options:
        layer.oracle_options["interleave"] = options["glu_interleave_size"]
    return layer


@dataclass
class Batch:
    x: torch.Tensor
    counts: torch.Tensor
    probs: torch.Tensor
    dy: torch.Tensor

    def forward(self, layer):
        return layer(self.x, self.counts, self.probs)

    def step(self, layer):
        y = self.forward(layer)
        y.backward(self.dy)
        return y.detach()


def make_batch(layer, counts, surplus=0, seed=0, probs_dtype=None):
    """Random rows, with NaN in every surplus row."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    dtype, live = dtype_of(layer), sum(counts)
    probs_dtype = probs_dtype or torch.promote_types(dtype, torch.float32)
    x, dy = torch.randn(2, live + surplus, layer.hidden_size, generator=generator, device=DEVICE)
    probs = 0.1 + torch.rand(live + surplus, generator=generator, device=DEVICE)
    x[live:] = dy[live:] = probs[live:] = torch.nan
    return Batch(
        x.to(dtype, copy=True).requires_grad_(),
        torch.tensor(counts, device=DEVICE),
        probs.to(probs_dtype).requires_grad_(),
        dy.to(dtype, copy=True),
    )


def input_grads_after_recomputation(layer, first, second):
    """Backward through the graph of `first`, with the tensors that `second` saved."""
    recomputed = []
    hooks = torch.autograd.graph.saved_tensors_hooks
    with hooks(lambda tensor: recomputed.append(tensor.detach()), lambda _: None):
        second.forward(layer)
    with hooks(lambda _: recomputed.pop(0), lambda tensor: tensor):
        y = first.forward(layer)
    dx, dp = torch.autograd.grad(y, (first.x, first.probs), second.dy)
    return {"x": dx, "probs": dp}


def stacked(layer, read=lambda parameter: parameter.detach()):
    """`read` of every parameter, stacked over experts, under the oracle's names."""
    result = {}
    for index, linear in ((1, layer.linear_fc1), (2, layer.linear_fc2)):
        for kind in ("weight", "bias"):
            found = [read(p) for name, p in linear.named_parameters() if name.startswith(kind)]
            if found:
                result[f"{kind[0]}{index}"] = found[0] if linear.stacked else torch.stack(found)
    return result


def grads(layer):
    return stacked(layer, lambda parameter: parameter.grad)


def main_grads(layer):
    return stacked(layer, lambda parameter: parameter.main_grad)


def give_main_grads(layer, fill=0.0, dtype=torch.float32):
    for parameter in layer.parameters():
        parameter.main_grad = torch.full_like(parameter, fill, dtype=dtype)


def expected(layer, batch):
    counts = batch.counts.tolist()
    return oracle.step(
        batch.x, counts, batch.probs, batch.dy, stacked(layer), **layer.oracle_options
    )


def expected_parameter_grads(layer, *batches):
    steps = [expected(layer, batch) for batch in batches]
    return {name: sum(step[name] for step in steps) for name in stacked(layer)}


def assert_matches(actual, wanted, dtype=torch.float32):
    """Compare by name, as a whole and row by row, so that one bad row or expert cannot hide."""
    assert actual.keys() == wanted.keys()
    for name, reference in wanted.items():
        assert actual[name].shape == reference.shape, name
        error = actual[name].double() - reference
        relative = error.norm() / reference.norm().clamp(min=1e-300)
        assert relative <= TOLERANCE[dtype], f"{name}: relative error {relative:.2e}"
        if reference.dim() > 1 and reference.numel():
            row_norms = reference.norm(dim=-1)
            limit = 8 * TOLERANCE[dtype] * row_norms.clamp(min=row_norms.mean())
            assert (error.norm(dim=-1) <= limit).all(), f"{name}: a row is off"


def results(layer, batch):
    y = batch.step(layer)
    return {"y": y, "x": batch.x.grad, "probs": batch.probs.grad, **grads(layer)}


def check_step(layer, batch):
    """One forward and backward against the oracle. Zeros that are promised must be exact."""
    actual = results(layer, batch)
    assert_matches(actual, expected(layer, batch), batch.x.dtype)
    assert_promised_zeros(actual, batch)
    return actual


def check_far_rows(layer, batch, groups, skipped):
    """A step of the kernels themselves, whose plan puts the rows after so many untouched ones."""

    def far(rows):
        buffer = rows.new_empty(skipped + len(rows), *rows.shape[1:])
        buffer[skipped:] = rows
        return buffer

    kernels = engine_of(layer).kernels
    with torch.no_grad():
        x, probs, dy = map(far, (batch.x, batch.probs, batch.dy))
        fc1, fc2 = (Prepared(weight) for weight in stacked(layer).values())
        h, a = kernels.fc1_forward(groups, x, probs, fc1)
        y = kernels.fc2_forward(groups, a, probs, fc2)
        dh, a, dp = kernels.fc2_dgrad(groups, dy, h, probs, fc2)
        dx = kernels.fc1_dgrad(groups, dh, fc1)
        w1, w2 = torch.empty_like(fc1.weight), torch.empty_like(fc2.weight)
        into1, into2 = (ProjectionDestinations(Destination(w, accumulate=False)) for w in (w1, w2))
        kernels.wgrad(groups, WgradOperands("fc1_wgrad", dh, x), into1)
        kernels.wgrad(groups, WgradOperands("fc2_wgrad", dy, a, probs), into2)
    actual = {"y": y[skipped:], "x": dx[skipped:], "probs": dp[skipped:], "w1": w1, "w2": w2}
    assert_matches(actual, expected(layer, batch), dtype_of(layer))


def assert_promised_zeros(actual, batch):
    live, empty = int(batch.counts.sum()), batch.counts == 0
    for name, value in actual.items():
        promised_zero = value[live:] if name in ("y", "x", "probs") else value[empty]
        assert not promised_zero.any(), name


@contextlib.contextmanager
def poisoned_allocations():
    """`torch.empty` gives NaN, so that reading what was never written cannot go unnoticed."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
