"""What reinforcement learning relies on: replayed routes, and buffers that come and go."""

import pytest
import torch

from tests.support import exhaustive
from tests.support.moe_layer import moe_layer, with_ddp
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.smoke


def replay(plugin, settings):
    from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

    ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    settings = settings | {"expert_model_parallel_size": ranks, "add_bias_linear": False}
    with moe_layer(plugin, moe_enable_routing_replay=True, **settings) as layer:
        torch.manual_seed(0)
        w1, w2 = (torch.randn(4, 16, n).double().mul(0.3).requires_grad_() for n in (16, 8))
        tokens = torch.randn(12, 1, 16, requires_grad=True)  # The same on every rank.
        ours = [*layer.experts.linear_fc1.parameters(), *layer.experts.linear_fc2.parameters()]

        def local(*whole):
            return [expert for tensor in whole for expert in tensor.chunk(ranks)[rank].float()]

        for parameter, value in zip(ours, local(w1, w2), strict=True):
            parameter.data.copy_(value)
        routes = torch.tensor([[n % 4, (n + 1) % 4] for n in range(12)])
        routes[9:] = 0  # Rollouts pad with zeros, so these tokens name one expert twice.
        RouterReplay.set_replay_data([routes])
        RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)

        probs, _ = layer.router(tokens)
        assert torch.equal(probs > 0, torch.zeros(12, 4).scatter(1, routes, 1).bool())
        gate, up = torch.einsum("th,efh->tef", tokens[:, 0].double(), w1).chunk(2, -1)
        a = torch.nn.functional.silu(gate) * up
        wanted, actual = torch.einsum("tef,ehf,te->th", a, w2, probs.double()), layer(tokens)[0]
        torch.testing.assert_close(actual[:, 0], wanted.float())
        dx, dw1, dw2 = torch.autograd.grad(wanted.square().sum(), (tokens, w1, w2))
        actual.square().sum().backward()
        torch.testing.assert_close(
            [each.grad for each in (tokens, *ours)],
            [dx, *local(ranks * dw1, ranks * dw2)],
            rtol=1e-5,
            atol=1e-4,
        )


@pytest.mark.parametrize(
    ("ranks", "plugin", "settings"),
    [
        (1, {}, {}),
        (2, {"delay_wgrad": True}, {}),
        exhaustive(1, {"fused_routing": False}, {}),
        exhaustive(2, {"fused_routing": False}, {}),
        exhaustive(2, {}, {"moe_token_dispatcher_type": "allgather"}),
    ],
    ids=str,
)
def test_replayed_routes_may_name_an_expert_twice(ranks, plugin, settings):
    on_ranks(ranks, replay, plugin, settings)


def free_and_restore(tensor, values):
    """As verl does. Meanwhile other tensors take the memory, so that a stale address shows."""
    storage, address, others = tensor.untyped_storage(), tensor.data_ptr(), []
    while tensor.data_ptr() == address:
        storage.resize_(0)
        others += [torch.full(tensor.shape, torch.nan, dtype=tensor.dtype) for _ in range(8)]
        storage.resize_(tensor.nbytes)
    tensor.copy_(values)
    return others


def steps(plugin, frees):
    """After a training pass, other weights come back, as when a reference model takes its turn."""
    settings = {"bf16": True, "params_dtype": torch.bfloat16, "add_bias_linear": False}
    with moe_layer(plugin, **settings) as layer:
        options = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True}
        model = with_ddp(layer.bfloat16(), layer.config, **options)
        [buffer], results, kept = model.buffers, [], []
        tokens = torch.randn(8, 1, 16, dtype=torch.bfloat16, requires_grad=True)
        for training in (True, True, False):
            model.train(training).zero_grad_buffer()
            # Megatron's schedules signal each step, and that turns the FP8 weight cache on.
            layer.experts.is_first_microbatch = frees
            output, _ = model(tokens)
            output.square().sum().backward()
            results += [output.detach(), buffer.grad_data.clone()]
            halved = buffer.param_data / 2
            if frees:
                kept.append(free_and_restore(buffer.param_data, halved))
                kept.append(free_and_restore(buffer.grad_data, torch.zeros(())))
            else:
                buffer.param_data.copy_(halved)
        assert layer.experts.backend_name == plugin["backend"]
        assert all(result.any() for result in results)
        return results


def follow_the_buffers(plugin):
    torch.testing.assert_close(steps(plugin, True), steps(plugin, False), rtol=0, atol=0)


@pytest.mark.parametrize(
    "plugin",
    [
        {"backend": "torch", "fp8": "blockwise"},
        pytest.param({"backend": "triton", "delay_wgrad": True}, marks=pytest.mark.slow),
        exhaustive({"backend": "triton", "fp8": "blockwise", "layout": "stacked"}),
    ],
    ids=str,
)
def test_weights_and_gradients_may_be_freed_and_restored_between_steps(plugin):
    on_ranks(1, follow_the_buffers, plugin)
