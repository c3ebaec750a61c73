"""Packed and transposed weights on every backend, against the same backend on ordinary ones."""

import functools
from unittest import mock

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moe_plugin import backends
from moe_plugin.backends import Needs
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.gpu.slabs import BUFFER_BYTES, experts_in_slab
from moe_plugin.backends.gpu.trial import difference_in_kernels
from moe_plugin.backends.interface import Factors, Problem, Projection, Weights, WeightUse
from moe_plugin.backends.interleaving import gate_first
from moe_plugin.backends.random_weights import expanded, random_stored
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.storage import BLOCK_FP8, E4M3, MXFP4, Storage, StoredWeight
from moe_plugin.backends.torch import kernels as torch_kernels
from moe_plugin.backends.torch.decoding import decoded_expert
from moe_plugin.bench import footprint
from moe_plugin.errors import SettingError
from moe_plugin.functional.choice import EngineChoice
from moe_plugin.layer.routed_experts import run_experts
from tests.support import exhaustive
from tests.support.cases import DEVICE, variant_selected

BF16 = torch.bfloat16
# Without a GPU, fp16 has the emulated kernels that other tests have compiled.
HALF = BF16 if DEVICE.type == "cuda" else torch.float16
SWIGLU = Activation.named("swiglu")
TRANSPOSED = Storage(transposed=True)
EVERY_BYTE = torch.arange(256, dtype=torch.uint8)
DTYPES = [BF16, exhaustive(torch.float16), exhaustive(torch.float32)]


def decode(name, data, scales, storage, dtype):
    """One matrix, by that backend's decoder."""
    columns = data.shape[1] * (2 if storage.codes == "e2m1" else 1)
    weight = StoredWeight(data[None], scales[None], storage.layout(len(data), columns)).to(DEVICE)
    if name == "torch":
        return decoded_expert(weight, 0, dtype).cpu()
    buffer = torch.zeros(1, *weight.layout.shape, dtype=dtype, device=DEVICE)
    kernels = backends._LOADERS[name](Problem(1, 8, 8, SWIGLU, dtype, DEVICE), True)
    kernels.decode(weight, torch.ones(1, dtype=torch.int64, device=DEVICE), range(1), buffer)
    return buffer[0].cpu()


def assert_same_bits(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), wanted.signbit() | wanted.isnan())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_mxfp4_has_transformers_values_for_every_byte_and_scale(name, dtype):
    data, scales = EVERY_BYTE.repeat(256, 1), EVERY_BYTE[:, None].repeat(1, 16)
    actual = decode(name, data, scales, MXFP4, dtype)
    as_in_deepseek = data.view(torch.int8), scales.view(torch.float8_e8m0fnu)
    assert_same_bits(actual, Fp8Dequantize(None)._dequantize_one(*as_in_deepseek, dtype))
    # The format makes a scale of 255 NaN, where gpt-oss's dequantiser takes it for 2^128.
    assert actual[255].isnan().all()
    gpt_oss = convert_moe_packed_tensors(data.view(1, 256, 16, 16), scales[None], dtype=dtype)
    assert_same_bits(actual[:255], gpt_oss[0].T[:255])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_fp8_has_transformers_values_for_every_code_and_scale(name, dtype):
    data = EVERY_BYTE.repeat(256, 1).view(torch.float8_e4m3fn)
    exponents = EVERY_BYTE[:, None].view(torch.float8_e8m0fnu)
    mantissas = 1 + torch.rand(256, 1, generator=torch.Generator().manual_seed(0))
    floats = exponents.float() * mantissas
    for scales in (exponents, floats, floats.bfloat16()):
        actual = decode(name, data, scales, Storage(E4M3, 1, 256), dtype)
        assert_same_bits(actual, Fp8Dequantize(None)._dequantize_one(data, scales, dtype))


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_each_fp8_block_has_its_own_scale_and_the_last_may_be_partial(name):
    data = torch.ones(136, 264).to(torch.float8_e4m3fn)
    scales = torch.arange(1.0, 7.0).view(2, 3)
    wanted = torch.kron(scales, torch.ones(128, 128))[:136, :264].to(BF16)
    assert_same_bits(decode(name, data, scales, BLOCK_FP8, BF16), wanted)


class Layer:
    """Random weights in a storage, and the same in the kernels' own order."""

    def __init__(self, backend, storage, interleave=None, rank=0, sizes=(5, 64, 32)):
        options = {"interleave": interleave, "ranks": (rank, rank), "storage": storage}
        self.choice = EngineChoice(backend, sizes, SWIGLU, Needs(bias=True), **options)
        self.problem = problem = self.choice.problem_on(DEVICE, HALF)
        self.generator, projections = torch.Generator(DEVICE).manual_seed(0), []
        for is_fc1, (out, in_) in zip((True, False), problem.weight_shapes(), strict=True):
            weight, bias = random_stored(problem, is_fc1, self.generator), self.leaf(sizes[0], out)
            factors = Factors(self.leaf(sizes[0], rank, in_), self.leaf(sizes[0], out, rank))
            weight = weight if storage.codes else weight.requires_grad_()
            projections.append(Projection(weight, bias, factors if rank else None))
        self.weights = Weights(*projections)
        self.engine = self.choice.engine_on(DEVICE, HALF)
        assert self.engine.name == backend

    def leaf(self, *shape):
        values = torch.randn(shape, generator=self.generator, device=DEVICE, dtype=HALF)
        return values.mul_(0.3).requires_grad_()

    def batch(self, indices):
        indices = torch.tensor(indices, device=DEVICE)
        tokens = self.leaf(len(indices), self.problem.hidden_size)
        return Batch(tokens, self.leaf(*indices.shape).float(), Routing(indices))

    def run(self, batch):
        return run_experts(self.choice, batch, self.weights)

    def run_on_ordinary_weights(self, batch):
        """Autograd takes the gradients back through the reordering."""
        fc1, fc2 = (
            each._replace(
                weight=expanded(self.problem, is_fc1, each.weight)
                if self.problem.storage.codes
                else each.weight.mT.contiguous()
            )
            for is_fc1, each in zip((True, False), self.weights, strict=True)
        )
        if self.problem.interleave:
            order = functools.partial(gate_first, block=1, axis=1)
            factors = fc1.factors and fc1.factors._replace(b=order(fc1.factors.b))
            fc1 = Projection(order(fc1.weight), order(fc1.bias), factors)
        choice = self.choice._replace(interleave=None, storage=None)
        return run_experts(choice, batch, Weights(fc1, fc2))

    def results(self, run, batch):
        leaves = (batch.x, batch.probs, *self.weights.flat(), *self.weights.flat_factors())
        y = run(batch)
        return [y, *torch.autograd.grad(y, [each for each in leaves if each.requires_grad], y)]


# Expert 1 has no rows, and neither has the whole slab of expert 4. One slot is dropped.
ROUTES = [[0, 2], [3, 2], [-1, 3], [2, 0]]


@pytest.mark.parametrize(
    ("storage", "interleave", "rank", "slab"),
    [
        pytest.param(MXFP4, 1, 3, 2, marks=pytest.mark.slow, id="mxfp4-lora-slabs"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive, id=name)
            for name, case in {
                "gpt_oss": (TRANSPOSED, 1, 0, 5),
                "fp8-slabs": (Storage(E4M3, 16, 48), None, 0, 1),
                "mxfp4": (MXFP4, None, 0, 5),
                "transposed-lora-slabs": (TRANSPOSED, None, 3, 2),
            }.items()
        ),
    ],
)
def test_a_step_has_the_bits_of_ordinary_weights(backend, storage, interleave, rank, slab):
    layer = Layer(backend, storage, interleave, rank)
    layer.engine.kernels.buffer_bytes = slab * 64 * 64 * 2
    batch = layer.batch(ROUTES)
    actual, wanted = (
        layer.results(run, batch) for run in (layer.run, layer.run_on_ordinary_weights)
    )
    assert all(each.any() for each in wanted)
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


@pytest.mark.exhaustive
def test_slabs_with_several_tiles_for_an_expert_and_with_no_tokens(backend):
    layer = Layer(backend, BLOCK_FP8)
    layer.engine.kernels.buffer_bytes = 2 * 64 * 64 * 2
    for batch in (layer.batch([[4, 1]] * 300 + ROUTES), layer.batch([[-1, -1]])):
        actual = layer.results(layer.run, batch)
        wanted = layer.results(layer.run_on_ordinary_weights, batch)
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("storage", [MXFP4, TRANSPOSED], ids=["packed", "transposed"])
def test_experts_without_rows_are_not_decoded(storage):
    layer = Layer("torch", storage)
    with mock.patch.object(torch_kernels, "decoded_expert", wraps=decoded_expert) as spy:
        layer.results(layer.run, layer.batch(ROUTES))
    assert [call.args[1] for call in spy.call_args_list] == 4 * [0, 2, 3]

    kernels = Layer("triton", storage).engine.kernels
    weight = kernels.prepare_weight(layer.weights.fc2.weight, WeightUse.FC2_DGRAD)
    buffer = torch.zeros(3, 64, 32, dtype=HALF, device=DEVICE)
    kernels.decode(weight, torch.tensor([1, 0, 7, 0, 1], device=DEVICE), range(1, 4), buffer)
    assert buffer.flatten(1).any(1).tolist() == [False, True, False]
    assert torch.equal(buffer[1], decoded_expert(weight, 2, HALF))


@pytest.mark.parametrize("storage", [MXFP4, TRANSPOSED], ids=["packed", "transposed"])
def test_nothing_decoded_is_kept_and_the_peak_does_not_grow_with_the_experts(storage):
    peaks, expert_bytes = [], 256 * 256 * 2
    for experts in (2, 16):
        layer = Layer("torch", storage, interleave=1, sizes=(experts, 256, 128))
        batch = layer.batch([[0, 1]])
        layer.run(batch)
        held, peak = footprint.allocated(functools.partial(layer.run, batch), DEVICE)
        assert held < expert_bytes / 10
        peaks.append(peak)
    assert peaks[1] < peaks[0] + expert_bytes / 4


def test_a_gpus_buffer_is_bounded():
    deepseek_v3, gpt_oss_120b = (256, 4096 * 7168 * 2), (128, 5760 * 2880 * 2)
    assert experts_in_slab(*deepseek_v3, BUFFER_BYTES) == 18
    assert experts_in_slab(*gpt_oss_120b, BUFFER_BYTES) == 32
    assert experts_in_slab(8, 2 * BUFFER_BYTES, BUFFER_BYTES) == 1

    layer = Layer("triton", MXFP4)
    kernels, buffers = layer.engine.kernels, []
    with (
        mock.patch.object(kernels, "buffer_bytes", limit := 2 * 64 * 64 * 2),
        mock.patch.object(kernels, "decode", lambda *each: buffers.append(each[-1].nbytes)),
        mock.patch.object(kernels, "_launch_gemm"),
    ):
        layer.run(layer.batch(ROUTES))
    assert buffers == 3 * [limit] + 2 * [3 * limit // 4]


@pytest.mark.gpu
def test_two_streams_share_no_buffer(backend):
    layers = [Layer(backend, storage, sizes=(5, 2048, 1024)) for storage in (MXFP4, MXFP4)]
    layers[1].weights.fc1.weight.data.bitwise_not_()
    batch = layers[0].batch(ROUTES * 64)
    wanted, outputs = [layer.run(batch) for layer in layers], []
    torch.cuda.synchronize()
    for layer, stream in 10 * [
        *zip(layers, (torch.cuda.Stream(), torch.cuda.Stream()), strict=True)
    ]:
        with torch.cuda.stream(stream):
            outputs.append(layer.run(batch))
    torch.cuda.synchronize()
    torch.testing.assert_close(outputs, 10 * wanted, rtol=0, atol=0)


def test_scales_of_another_shape_are_refused():
    layer = Layer("torch", MXFP4)
    fc1, fc2 = layer.weights
    cut = fc2._replace(weight=fc2.weight._replace(scales=fc2.weight.scales[:, :8]))
    with pytest.raises(ValueError, match=r"fc2's scales has shape \(5, 8, 1\).*\(5, 64, 1\)"):
        run_experts(layer.choice, layer.batch(ROUTES), Weights(fc1, cut))


def test_te_declines():
    with pytest.raises(SettingError, match="cannot read packed or transposed weights"):
        Layer("te", MXFP4)


def self_check_of(variant, storage, interleave=None):
    """Of the decoder alone: the GEMMs' own trial is slow, and has its own tests."""
    problem = Problem(8, 64, 64, SWIGLU, HALF, DEVICE, interleave=interleave, storage=storage)
    with (
        variant_selected(variant) as name,
        mock.patch("moe_plugin.backends.gpu.trial._first_difference", return_value=""),
        mock.patch("moe_plugin.backends.gpu.trial._difference_in_sort", return_value=""),
        mock.patch("moe_plugin.backends.gpu.trial._PLAIN", (72, 40, (3, 0, 1, 2))),
    ):
        return difference_in_kernels(backends._LOADERS[name](problem, True))


@pytest.mark.parametrize(
    ("variant", "storage", "interleave"),
    [
        pytest.param("cuda_sm90", MXFP4, 1, marks=pytest.mark.slow),
        exhaustive("triton_descriptors", BLOCK_FP8, None),
        exhaustive("triton_pointers", TRANSPOSED, 1),
    ],
)
def test_the_self_check_passes(variant, storage, interleave):
    assert self_check_of(variant, storage, interleave) == ""


@pytest.mark.slow
def test_the_self_check_finds_a_wrong_decoder_and_a_wrong_slab():
    from moe_plugin.backends.triton import decoding

    def with_scales_of_255_as_254(dispatch, weight, *others, decode=decoding.decode):
        scales = weight.scales.clamp(max=254)
        decode(dispatch, StoredWeight(weight.data, scales, weight.layout), *others)

    def always_the_first_slab(dispatch, weight, counts, experts, buffer, decode=decoding.decode):
        decode(dispatch, weight, counts, range(len(experts)), buffer)

    for bug, verdict in ((with_scales_of_255_as_254, "decoded"), (always_the_first_slab, "slabs")):
        with mock.patch.object(decoding, "decode", bug):
            assert verdict in self_check_of("triton", MXFP4)
