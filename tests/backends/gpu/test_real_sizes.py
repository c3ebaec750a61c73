"""What only a GPU can show: real sizes and streams."""

import pytest
import torch

from tests.support import oracle
from tests.support.cases import (
    DEVICE,
    assert_matches,
    check_step,
    expected,
    expected_parameter_grads,
    give_main_grads,
    main_grads,
    make_batch,
    make_layer,
    results,
)

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


@pytest.mark.parametrize("layout", ["stacked", "per_expert"])
def test_real_size_with_many_tiles_for_each_program(backend, layout):
    options = {"activation": "quick_geglu", "clamp": 7.0, "linear_offset": 1.0, "layout": layout}
    layer = make_layer(backend, 4, 2880, 2880, dtype=BF16, **options)
    batch = make_batch(layer, [4099, 0, 1, 1500], surplus=333)
    check_step(layer, batch)
    give_main_grads(layer)
    for _ in range(2):
        batch.step(layer)
    assert_matches(main_grads(layer), expected_parameter_grads(layer, batch, batch), BF16)


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_row_offsets_beyond_32_bits(name):
    layer = make_layer(name, 2, 4096, 128, dtype=BF16)
    tail = make_batch(layer, [0, 256])
    x, probs, dy = (
        torch.cat([rows.new_zeros(2**19, *rows.shape[1:]), rows.detach()])
        for rows in (tail.x, tail.probs, tail.dy)
    )
    y = layer(x.requires_grad_(), [2**19, 256], probs)
    y.backward(dy)
    actual = {"y": y[-256:], "x": x.grad[-256:], "w1": layer.linear_fc1.weight.grad}
    wanted = expected(layer, tail)
    assert_matches(actual, {key: wanted[key] for key in actual}, BF16)


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_expert_offsets_beyond_32_bits(name):
    layer = make_layer(name, 20, 4096, 14336, bias=False, dtype=BF16)
    batch = make_batch(layer, [0] * 19 + [16])
    with torch.no_grad():
        w1, w2 = (linear.weight[19:].double() for linear in (layer.linear_fc1, layer.linear_fc2))
        wanted = oracle.experts(batch.x.double(), [16], batch.probs.double(), w1, w2)
        assert_matches({"y": batch.forward(layer)}, {"y": wanted}, BF16)


@pytest.mark.parametrize("options", [{"hidden": 2048, "ffn": 768}, {"hidden": 4096, "ffn": 1536}])
def test_real_size_repeats_bit_for_bit_while_other_work_takes_sms(backend, options):
    """A race shows as a result that moves."""
    layer = make_layer(backend, 6, dtype=BF16, **options)
    batch = make_batch(layer, [5000, 0, 1, 2049, 127, 700], surplus=77)
    first = {name: value.clone() for name, value in check_step(layer, batch).items()}
    other_stream, noise = torch.cuda.Stream(DEVICE), torch.rand(2**16, device=DEVICE)
    for _ in range(40):
        layer.zero_grad()
        batch.x.grad = batch.probs.grad = None
        with torch.cuda.stream(other_stream):
            for _ in range(20):
                noise.sin_()
        again = results(layer, batch)
        assert [name for name in first if not torch.equal(again[name], first[name])] == []


def test_wgrad_on_another_stream_with_counts_from_the_host(backend):
    layer = make_layer(backend, dtype=BF16, delay_wgrad=True)
    give_main_grads(layer)
    batch = make_batch(layer, [70, 0, 130, 5])
    batch.counts = batch.counts.cpu()
    y = batch.forward(layer)
    torch.cuda._sleep(10**8)  # the dgrads are still to come when the wgrad is issued
    y.backward(batch.dy)
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        layer.backward_dw()
    torch.cuda.synchronize()
    assert_matches(main_grads(layer), expected_parameter_grads(layer, batch), BF16)


def test_a_ddp_hook_built_on_another_stream_sees_the_finished_wgrad(backend):
    layer = make_layer(backend, dtype=BF16)
    give_main_grads(layer)
    batch, weight, seen = make_batch(layer, [70, 0, 130, 5]), layer.linear_fc1.weight, []
    batch.counts, weight.grad_added_to_main_grad = batch.counts.cpu(), False
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):  # as Megatron-LM builds its DDP
        accumulator = weight.expand_as(weight).grad_fn.next_functions[0][0]
    accumulator.register_hook(lambda *_: seen.append(weight.main_grad.clone()))
    for _ in range(2):  # compiling would hide the race in the first pass
        y = batch.forward(layer)
        torch.cuda._sleep(10**8)
        y.backward(batch.dy)
        torch.cuda.synchronize()
    assert torch.equal(seen[-1], weight.main_grad)
