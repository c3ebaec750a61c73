"""What the conformance tests' small shapes and one table of tiles leave unvisited."""

import pytest
import torch

from moe_plugin.backends.activation import ACTIVATIONS, Activation
from moe_plugin.backends.cuda.kernel import kernels_of_a_step
from moe_plugin.backends.cuda.tiles import built_in_tiles
from moe_plugin.backends.interface import Prepared
from tests.emulator.device import Schedule
from tests.emulator.gpu import emulated_gpu
from tests.emulator.scenarios import (
    LOOPS,
    check_lora,
    deep_tiles,
    gathered_low_rank_tiles,
    gathered_tiles,
    low_rank_tiles,
    many_short_gathered_tiles,
    many_short_low_rank_tiles,
    many_short_tiles,
    running_loop,
    running_on,
    tied_weights_with_factors,
)
from tests.support import exhaustive
from tests.support.cases import (
    assert_matches,
    check_far_rows,
    check_step,
    engine_of,
    expected,
    main_grads,
    make_batch,
    make_layer,
    poisoned_allocations,
    stacked,
)

FP16 = torch.float16
ARCHS = ["sm_90", "sm_80"]


def every_loop_and_schedule(**everyday):
    return pytest.mark.parametrize(
        ("loop", "schedule"),
        [
            (loop, schedule) if everyday.get(loop) is schedule else exhaustive(loop, schedule)
            for loop in LOOPS
            for schedule in Schedule
        ],
        ids=lambda value: getattr(value, "name", value),
    )


@every_loop_and_schedule(
    cooperative256x2=Schedule.FORWARD,
    pingpong128x2=Schedule.SHUFFLED,
    ampere128=Schedule.BACKWARD,
)
def test_more_steps_than_stages(loop, schedule):
    with running_loop(loop, schedule=schedule) as device:
        deep_tiles()
    assert device.launched[-1].shared_bytes == LOOPS[loop][1].shared_bytes


@every_loop_and_schedule(cooperative256x2=Schedule.SHUFFLED, pingpong128x2=Schedule.BACKWARD)
def test_more_tiles_than_the_queue_holds(loop, schedule):
    with running_loop(loop, schedule=schedule, num_sms=1) as device:
        many_short_tiles()
    assert device.launched[-1].shared_bytes == LOOPS[loop][1].shared_bytes


@every_loop_and_schedule(cooperative256x2=Schedule.FORWARD)
def test_gathering_in_the_gemms(loop, schedule):
    with running_loop(loop, schedule=schedule) as device:
        gathered_tiles()
    gathering = {kernel.name for kernel in device.launched if "Gather::NONE" not in kernel.source}
    assert gathering >= {"fc1_forward", "fc2_dgrad", "fc2_wgrad", "fc1_wgrad"}
    assert "gather" not in gathering


@every_loop_and_schedule()
def test_gatherers_go_round_the_queue(loop, schedule):
    with running_loop(loop, schedule=schedule, num_sms=1):
        many_short_gathered_tiles()


@pytest.mark.parametrize("arch", ["sm_90", exhaustive("sm_80")])
def test_lora_launches_the_kernels_that_are_reported(arch):
    activation = Activation.named("swiglu")
    tiles = built_in_tiles(arch, activation)
    with running_on(arch, tiles) as device:
        gathered_low_rank_tiles()
    types = (FP16, torch.float32, torch.float32)
    listed = kernels_of_a_step(tiles, activation, *types, routed=True, fuses_gather=True, lora=True)
    unused = {kernel.name for kernel in set(listed) ^ set(device.launched)}
    assert unused == {"gather", "fc1_wgrad", "fc2_wgrad"}
    assert sum(kernel.name.startswith("narrow") for kernel in device.launched) == 8


@pytest.mark.parametrize("arch", ["sm_90", exhaustive("sm_80")])
def test_tied_weights_with_factors(arch):
    with emulated_gpu(arch), poisoned_allocations():
        tied_weights_with_factors()


@every_loop_and_schedule()
def test_low_rank_terms(loop, schedule):
    with running_loop(loop, schedule=schedule):
        low_rank_tiles()
        gathered_low_rank_tiles()
        tied_weights_with_factors()
    with running_loop(loop, schedule=schedule, num_sms=1):
        many_short_low_rank_tiles()


@pytest.mark.exhaustive
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("arch", ARCHS)
def test_low_rank_terms_with_every_activation(arch, activation):
    with emulated_gpu(arch), poisoned_allocations():
        layer = make_layer("cuda", experts=3, ffn=72, activation=activation)
        check_lora(layer, (8, 8), make_batch(layer, [3, 0, 9], surplus=2))


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [*ARCHS, "sm_86"])
def test_every_tile_in_the_table(arch):
    for tiles in {built_in_tiles(arch, Activation.named(name)) for name in ACTIVATIONS}:
        with running_on(arch, tiles) as device:
            deep_tiles()
        launched = {kernel.name: kernel.shared_bytes for kernel in device.launched}
        assert all(launched[name] == tile.shared_bytes for name, tile in tiles._asdict().items())


@pytest.mark.parametrize("num_sms", [3, 16])
def test_an_odd_sm_out_and_more_sms_than_tiles(num_sms):
    with emulated_gpu("sm_90", num_sms=num_sms), poisoned_allocations():
        layer = make_layer("cuda")
        check_step(layer, make_batch(layer, [130, 0, 3, 9], surplus=200))


@pytest.mark.parametrize("trained", ["bias", "weight"])
@pytest.mark.parametrize("arch", ARCHS)
def test_only_one_kind_of_parameter_is_trained(arch, trained):
    with emulated_gpu(arch), poisoned_allocations():
        layer = make_layer("cuda", experts=3, hidden=264, ffn=72)
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(trained in name)
        batch = make_batch(layer, [70, 0, 9])
        batch.step(layer)
    found = stacked(layer, lambda parameter: parameter.grad)
    actual = {name: grad for name, grad in found.items() if grad is not None}
    wanted = {name: grad for name, grad in expected(layer, batch).items() if name[0] == trained[0]}
    assert_matches(actual, wanted, FP16)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_gemm_leaves_its_counter_ready_for_the_next(arch):
    with emulated_gpu(arch), poisoned_allocations():
        layer = make_layer("cuda", bias=False)
        batch, kernels = make_batch(layer, [130, 0, 3, 9]), engine_of(layer).kernels
        groups, fc1 = kernels.group(batch.counts, 142), Prepared(stacked(layer)["w1"])
        first, second = (kernels.fc1_forward(groups, batch.x, batch.probs, fc1) for _ in range(2))
    assert torch.equal(first[0], second[0])


# The offsets below reach into memory that is reserved, but never touched.


@pytest.mark.parametrize("arch", ARCHS)
def test_experts_beyond_32_bits(arch):
    def spread(tensor):
        strides = (2**31 + 64, *tensor.stride()[1:])
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)

    with emulated_gpu(arch):
        layer = make_layer("cuda", experts=2)
        for parameter in layer.parameters():
            parameter.data = spread(parameter.data)
            parameter.main_grad = spread(torch.zeros_like(parameter))
        batch = make_batch(layer, [3, 16])
        actual = {"y": batch.step(layer), "x": batch.x.grad, "probs": batch.probs.grad}
    assert_matches(actual | main_grads(layer), expected(layer, batch), FP16)


@pytest.mark.parametrize("arch", ["sm_90", exhaustive("sm_80")])
def test_rows_beyond_32_bits(arch):
    """Emulating every row would take days, so the plan is shifted to the last 20."""
    width = 512
    skipped = 2**31 // width

    with emulated_gpu(arch):
        layer = make_layer("cuda", experts=2, hidden=width, ffn=width, bias=False)
        batch, kernels = make_batch(layer, [9, 11]), engine_of(layer).kernels
        groups = kernels.group(batch.counts, 20)
        # As in plan.cuh: live_rows, and the start of each span.
        plan = groups.plan.view(torch.int32)
        plan[1] += skipped
        plan[13::4] += skipped
        check_far_rows(layer, batch, groups, skipped)
