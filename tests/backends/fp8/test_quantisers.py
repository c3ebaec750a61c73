"""The quantisers against the plain recipe, bit for bit, and that against Transformer Engine's."""

import itertools

import pytest
import torch

from moe_plugin.backends import select_backend
from moe_plugin.backends.activation import Activation
from moe_plugin.backends.fp8 import Recipe
from moe_plugin.backends.interface import Prepared, Problem, WeightUse
from moe_plugin.backends.rows import buffers_of, for_wgrad
from tests.support import fp8_oracle, te_source
from tests.support.cases import DEVICE
from tests.support.fp8_oracle import E4M3, E5M2
from tests.support.ranks import on_ranks

COUNTS, WIDTH = [1, 127, 0, 129], 136
EDGES = [448.0, 448.5, 447.9, 57344.0, 57400.0, 1.75, 1.7578125, 1.0, 2.0**-126, 2.0**-133, 3e38]


def hard_rows(num_rows, dtype):
    """Rows of very different sizes, with zeros, ties, and maxima on each side of a boundary."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(num_rows, WIDTH, generator=generator)
    rows *= 2.0 ** torch.randint(-20, 10, (num_rows, 1), generator=generator)
    rows[3], rows[:, 5] = 0, 0
    rows[4] = torch.arange(WIDTH) - 64
    for row, edge in enumerate(EDGES, start=140):
        rows[row] = torch.linspace(-1, 1, WIDTH) * min(edge, torch.finfo(dtype).max)
    return rows.to(dtype)


def kernels_for(backend, dtype, recipe="blockwise"):
    problem = Problem(
        len(COUNTS), WIDTH, WIDTH, Activation.named("swiglu"), dtype, DEVICE, Recipe.named(recipe)
    )
    engine = select_backend(backend, problem)
    assert engine.name == backend
    return engine.kernels


def assert_same_bits(data, scales, block, fmt, square=False):
    padded = torch.zeros(128, 128, dtype=block.dtype)
    padded[: block.shape[0], : block.shape[1]] = block
    wanted, factors = fp8_oracle.quantise(padded, fmt, square)
    data, is_nan = data.cpu(), wanted.float().isnan()
    assert data.dtype == fmt
    assert torch.equal(scales.cpu(), factors[:, 0])
    assert torch.equal(data.float().isnan(), is_nan)
    assert torch.equal(data.view(torch.uint8)[~is_nan], wanted.view(torch.uint8)[~is_nan])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("gradient", "fmt"), [(False, E4M3), (True, E5M2)], ids=["x", "dy"])
def test_rows_in_both_orientations(backend, dtype, gradient, fmt):
    rows = hard_rows(sum(COUNTS) + 9, dtype)
    rows[20, 1], rows[21, 2], rows[22, 130] = torch.inf, torch.nan, -torch.inf
    rows[20, 3], rows[sum(COUNTS) :] = 60000, torch.nan
    kernels = kernels_for(backend, dtype, "blockwise_hybrid")
    groups = kernels.group(torch.tensor(COUNTS), len(rows))
    grouped = kernels.prepare_rows(groups, rows.to(DEVICE), gradient, wgrad=True, rowwise=True)

    assert grouped.offsets.tolist() == [0, 1, 2, 2, 4]
    experts = rows[: sum(COUNTS)].split(COUNTS)
    tiles = [tile for expert in experts if len(expert) for tile in expert.split(128)]
    for t, tile in enumerate(tiles):
        for c, block in enumerate(tile.split(128, dim=1)):
            assert_same_bits(*(part[t, 0, c] for part in grouped.rowwise), block, fmt)
            assert_same_bits(*(part[t, 0, c] for part in grouped.columnwise), block.T, fmt)


@pytest.mark.parametrize(
    ("backend", "transpose"),
    [("torch", False), ("triton_sm_90", False), ("triton_sm_90", True)],
    indirect=["backend"],
    ids=["torch", "triton-forward", "triton-dgrad"],
)
def test_weights(backend, transpose):
    sizes = 2.0 ** torch.arange(-40, 40, 10).view(4, 2, 1, 1)
    weights = (torch.randn(4, 2, WIDTH, WIDTH) * sizes).bfloat16()
    weights[1, 0, :128, :128], weights[2, 1, 130, 0] = 0, torch.inf
    fc1, use = tuple(weights.flatten(1, 2).to(DEVICE)), WeightUse((True, transpose))
    blocks = kernels_for(backend, torch.bfloat16).prepare_weight(fc1, use)
    for e, half, r, c in itertools.product(range(4), *[range(2)] * 3):
        block = weights[e, half, 128 * r :, 128 * c :][:128, :128]
        index = (2 * e + c, half, r) if transpose else (4 * e + 2 * half + r, 0, c)
        parts = (part[index] for part in blocks)
        assert_same_bits(*parts, block.T if transpose else block, E4M3, square=True)


def test_epilogues_quantise_as_a_separate_pass_would(backend):
    """dh is also written unquantised, for its bias, so the two can be compared."""
    kernels, rows = kernels_for(backend, torch.bfloat16, "blockwise_hybrid"), sum(COUNTS)

    def random(*shape):
        return torch.randn(shape).to(DEVICE, torch.bfloat16)

    groups = kernels.group(torch.tensor(COUNTS), rows)
    dy = kernels.prepare_rows(groups, random(rows, WIDTH), gradient=True, wgrad=True, rowwise=True)
    weight = kernels.prepare_weight(random(4, WIDTH, WIDTH), WeightUse.FC2_DGRAD)
    fc2 = Prepared(weight, random(4, WIDTH))
    dh, _, _ = kernels.fc2_dgrad(groups, dy, random(rows, 2 * WIDTH), random(rows).abs(), fc2)
    for half, original in enumerate(dh.original.chunk(2, dim=1)):
        separate = kernels.prepare_rows(
            groups, original.contiguous(), gradient=True, wgrad=True, rowwise=True
        )
        for fused, wanted in zip(buffers_of(dh)[1:5], buffers_of(separate)[1:5], strict=True):
            assert torch.equal(fused[:4, half].float(), wanted[:4, 0].float())


def test_a_wgrads_view_shares_storage_and_holds_only_what_it_reads(backend):
    kernels, rows = kernels_for(backend, torch.bfloat16), hard_rows(257, torch.bfloat16).to(DEVICE)
    grouped = kernels.prepare_rows(
        kernels.group(torch.tensor(COUNTS), 257), rows, False, wgrad=True, rowwise=True
    )

    for view, reached in (
        (grouped, [grouped.offsets, *grouped.rowwise, *grouped.columnwise, rows]),
        (for_wgrad(grouped, bias=True), [grouped.offsets, *grouped.columnwise, rows]),
        (for_wgrad(grouped, bias=False), [grouped.offsets, *grouped.columnwise]),
    ):
        assert [*map(id, buffers_of(view))] == [*map(id, reached)]


def compare_with_te(folders):
    """Its reference has one scale for a tensor, so each block is given to it as a tensor."""
    te_source.import_te(folders)
    from transformer_engine.pytorch.custom_recipes import quantization_ref_current_scaling as theirs

    # Its scales stop at 2^-126, and its cast does not saturate, so only finite blocks compare.
    rows = hard_rows(256, torch.bfloat16)[:, :128].clamp(-1e30, 1e30)
    for fmt in (E4M3, E5M2):
        quantiser = theirs.CurrentScalingQuantizerRef(fmt, columnwise=False, pow_2_scales=True)
        for block in (*rows.split(1), *rows.split(128)):
            wanted = quantiser.quantize(block)
            data, factors = fp8_oracle.quantise(block, fmt, square=len(block) > 1)
            assert torch.equal(data.view(torch.uint8), wanted.data.view(torch.uint8))
            assert factors.item() == wanted.scale.item()


@pytest.mark.current
def test_the_reference_agrees_with_transformer_engines():
    on_ranks(1, compare_with_te, te_source.folders_of("2.17.0"))
