"""Steps that stress a main loop, on tiles that do not depend on the table in tiles.py."""

import contextlib
from unittest import mock

import torch

from moe_plugin.backends.cuda import support
from moe_plugin.backends.cuda.tiles import Tile, Tiles
from tests.emulator.gpu import emulated_gpu
from tests.support.cases import (
    assert_matches,
    check_step,
    expected,
    give_main_grads,
    main_grads,
    make_batch,
    make_layer,
    poisoned_allocations,
    stacked,
)
from tests.support.low_rank import adapt, check, make_factors
from tests.support.routes import check_routed, gathering, make_routes


def _hopper(loop, n, stages, cluster):
    return "sm_90", Tile(loop, n, stages, buffers=4, cluster=cluster, prefetch=True, band=2)


LOOPS = {
    "cooperative256x1": _hopper("cooperative", 256, stages=3, cluster=1),
    "cooperative256x2": _hopper("cooperative", 256, stages=3, cluster=2),
    "cooperative192x1": _hopper("cooperative", 192, stages=4, cluster=1),
    "cooperative192x2": _hopper("cooperative", 192, stages=4, cluster=2),
    "pingpong128x1": _hopper("pingpong", 128, stages=5, cluster=1),
    "pingpong128x2": _hopper("pingpong", 128, stages=5, cluster=2),
    "ampere256": ("sm_80", Tile("ampere", 256, stages=3, buffers=4, band=2)),
    "ampere128": ("sm_86", Tile("ampere", 128, stages=3, buffers=4, band=2)),
}


@contextlib.contextmanager
def running_on(arch, tiles, **options):
    with (
        emulated_gpu(arch, **options) as device,
        mock.patch.object(support, "tiles_for", return_value=tiles),
        poisoned_allocations(),
    ):
        yield device


def running_loop(name, **options):
    """All six GEMMs, but for a forward that needs its boxes in pairs, of gate and up."""
    arch, tile = LOOPS[name]
    paired = LOOPS["cooperative256x2"][1] if tile.n == 192 else tile
    return running_on(arch, Tiles(*[tile] * 6)._replace(fc1_forward=paired), **options)


def deep_tiles():
    """Every GEMM has more steps than stages, and several tiles, ragged on every side.

    One wgrad adds to fp32 and the other to fp16, which are separate paths.
    """
    layer = make_layer("cuda", experts=3, hidden=328, ffn=328)
    give_main_grads(layer.linear_fc1, fill=0.5, dtype=torch.float32)
    give_main_grads(layer.linear_fc2, fill=0.5, dtype=torch.float16)
    batch = make_batch(layer, [331, 0, 70], surplus=5)
    wanted = expected(layer, batch)
    wanted |= {name: wanted[name] + 0.5 for name in stacked(layer)}
    actual = {"y": batch.step(layer), "x": batch.x.grad, "probs": batch.probs.grad}
    assert_matches(actual | main_grads(layer), wanted, torch.float16)


def gathered_tiles():
    """`deep_tiles`, with x and dy read through the map."""
    with gathering(fused=True):
        layer = make_layer("cuda", experts=3, hidden=328, ffn=136)
        check_routed(layer, _ragged_routes(layer, 331))


def _ragged_routes(layer, largest):
    indices = torch.tensor([0] * largest + [2] * 70 + [-1] * 5)
    shuffled = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
    unrouted = shuffled.new_full((2,), -1)  # so that token 0, where stray loads go, is NaN
    return make_routes(layer, torch.cat([unrouted, shuffled]).view(-1, 2))


def check_lora(layer, ranks, inputs):
    """Over frozen weights. Expert 1 is empty, so its gradients must be exactly zero."""
    factors = make_factors(layer.requires_grad_(False), ranks)
    adapt(layer, factors)
    actual = check(layer, factors, inputs, lambda: inputs.forward(layer))
    assert not any(actual[name][1].any() for name in factors)


def low_rank_tiles():
    """Terms of three steps and of one. The narrow GEMMs have more steps than stages, too."""
    layer = make_layer("cuda", experts=3, hidden=392, ffn=136)
    check_lora(layer, (133, 16), make_batch(layer, [395, 0, 70], surplus=5))


def gathered_low_rank_tiles():
    """Each stage holds gathered rows on one lap of the pipeline, and a term's rows on another."""
    with gathering(fused=True):
        layer = make_layer("cuda", experts=3, hidden=328, ffn=72)
        check_lora(layer, (5, 72), _ragged_routes(layer, 131))


def tied_weights_with_factors():
    """The blocks of a cluster have one weight, but must not share a factor."""
    layer = make_layer("cuda", experts=3, bias=False)
    for weight in layer.parameters():
        weight.data = weight.data[:1].expand_as(weight)
    check_lora(layer, (8, 8), make_batch(layer, [3, 0, 9]))


def many_short_low_rank_tiles():
    with gathering(fused=True):
        layer = make_layer("cuda", experts=53, hidden=16, ffn=8)
        indices = torch.arange(106).view(-1, 2) % 53
        check_lora(layer, (1, 256), make_routes(layer, indices.where(indices != 1, -1)))


def many_short_gathered_tiles():
    with gathering(fused=True):
        layer = make_layer("cuda", experts=53, hidden=16, ffn=8)
        check_routed(layer, make_routes(layer, torch.arange(106).view(-1, 2) % 53))


def many_short_tiles():
    """Tiles of one step, enough for one cluster to go twice round its queue."""
    layer = make_layer("cuda", experts=53, hidden=16, ffn=8)
    check_step(layer, make_batch(layer, [1 + expert % 3 for expert in range(53)]))
