"""Under Megatron's DDP, the first expert's parameters stand for all of `per_expert`'s."""

import contextlib

import pytest
import torch

from tests.support.cases import assert_matches, expected_parameter_grads, make_batch, stacked
from tests.support.moe_layer import moe_layer, with_ddp
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.smoke


def hook_one_expert(experts):
    experts.linear_fc1.weight2.register_post_accumulate_grad_hook(lambda _: None)


def reduce(delay, calls, prepare, change):
    """Return how many parameters autograd sees. Small buckets make some hold no first expert."""
    with moe_layer({"delay_wgrad": delay}) as layer:
        prepare(experts := layer.experts)
        ddp = with_ddp(experts, layer.config, overlap_grad_reduce=True, bucket_size=200)
        assert len(ddp.bucket_groups) > 1
        change(experts)
        for step in range(3):
            each = [
                [make_batch(experts, [3, 1, 5, 2], seed=10 * step + 5 * rank + n) for n in range(4)]
                for rank in (0, 1)
            ]
            ours = each[torch.distributed.get_rank()]
            ddp.zero_grad_buffer()
            for start in range(0, 4, calls):
                with contextlib.nullcontext() if start + calls == 4 else ddp.no_sync():
                    batches = ours[start : start + calls]
                    outputs = [batch.forward(ddp)[0] for batch in batches]
                    torch.autograd.backward(outputs, [batch.dy for batch in batches])
                    for _ in batches:
                        experts.backward_dw()
            ddp.finish_grad_sync()
            trained = stacked(experts, lambda p: torch.full_like(p, p.requires_grad))
            wanted = expected_parameter_grads(experts, *each[0], *each[1])
            found = stacked(experts, lambda p: getattr(p, "main_grad", torch.zeros_like(p)))
            assert_matches(found, {name: wanted[name] * trained[name] / 2 for name in wanted})
        weights = experts._weights()
        return len(experts._owners_policy(weights).graph_inputs(weights))


def reduce_in_every_way():
    def nothing(_):
        pass

    cases = [
        (False, 1, nothing, nothing),
        (False, 2, nothing, nothing),
        (True, 2, nothing, nothing),
        (True, 1, lambda experts: experts.linear_fc1.requires_grad_(False), nothing),
        (False, 1, lambda experts: experts.linear_fc2.weight1.requires_grad_(False), nothing),
        (False, 1, nothing, hook_one_expert),
    ]
    return [reduce(*case) for case in cases]


def test_every_bucket_is_reduced_and_an_expert_that_differs_ends_the_short_cut():
    assert on_ranks(2, reduce_in_every_way) == [[4, 4, 4, 4, 16, 16]] * 2


def ask_for_values():
    with moe_layer() as layer:
        ddp, batch = with_ddp(layer.experts, layer.config), make_batch(layer.experts, [3, 1, 5, 2])
        torch.autograd.grad(batch.forward(ddp)[0], batch.x, batch.dy)
        assert not any(parameter.main_grad.any() for parameter in ddp.parameters())
        with pytest.raises(RuntimeError, match="read main_grad, or use 'stacked'"):
            torch.autograd.grad(batch.forward(ddp)[0], layer.experts.linear_fc1.weight0, batch.dy)


def test_autograd_grad_serves_the_input_and_refuses_the_parameters():
    on_ranks(1, ask_for_values)
