"""The experts inside a real MoELayer, under Megatron's DDP."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
import torch

from moe_plugin import GroupedMLP, make_graphed
from moe_plugin.layer import graphs
from tests.support import exhaustive
from tests.support.cases import (
    assert_matches,
    expected_parameter_grads,
    main_grads,
    make_batch,
    stacked,
)
from tests.support.graphs import record_launches
from tests.support.moe_layer import SETTINGS, moe_layer, with_ddp
from tests.support.ranks import on_ranks


def initial_weights(layout, **settings):
    with moe_layer({"layout": layout}, add_bias_linear=False, **settings) as layer:
        return {name: value.numpy() for name, value in stacked(layer.experts).items()}


@pytest.mark.parametrize(("layout", "cpu_init"), [("stacked", True), ("per_expert", False)])
def test_initial_weights_differ_among_experts_and_ignore_the_layout(layout, cpu_init):
    weights = functools.partial(initial_weights, use_cpu_initialization=cpu_init)
    [whole] = on_ranks(1, weights, "stacked")
    assert len({expert.tobytes() for expert in whole["w1"]}) == 4
    assert whole["w1"].std() == pytest.approx(0.3, rel=0.1)
    assert whole["w2"].std() == pytest.approx(0.3 / 2**0.5, rel=0.1)

    for rank, local in enumerate(on_ranks(4, weights, layout, expert_model_parallel_size=2)):
        experts = slice(rank % 2 * 2, rank % 2 * 2 + 2)
        assert all(np.array_equal(local[name], whole[name][experts]) for name in whole)

    split = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    for rank, local in enumerate(on_ranks(4, weights, layout, **split)):
        columns = np.arange(4) + rank % 2 * 4
        assert np.array_equal(local["w1"], whole["w1"][:, [*columns, *columns + 8]])
        assert np.array_equal(local["w2"], whole["w2"][:, :, columns])


def starve_the_second_rank(delay):
    with moe_layer({"delay_wgrad": delay}, expert_model_parallel_size=2) as layer:
        layer.router.bias.data = torch.tensor([50.0, 50, -50, -50])
        shapes = []
        layer.experts.register_forward_hook(lambda _, __, out: shapes.append(tuple(out[0].shape)))
        for _ in range(3):
            layer(torch.randn(6, 1, 16, requires_grad=True))[0].square().sum().backward()
        return shapes, [bool(parameter.grad.any()) for parameter in layer.experts.parameters()]


@pytest.mark.parametrize("delay", [False, True])
def test_a_rank_with_no_tokens_keeps_up_and_gets_zero_gradients(delay):
    fed, starved = on_ranks(2, starve_the_second_rank, delay)
    assert fed == ([(12, 16)] * 3, [True] * 8)
    assert starved == ([(0, 16)] * 3, [False] * 8)


def reduce_under_ddp(
    layout, overlap, delay, regularise=False, graphed=False, backend="torch", **settings
):
    backend = "triton" if graphed else backend
    plugin = {"layout": layout, "delay_wgrad": delay, "backend": backend}
    with moe_layer(plugin, **settings) as layer:
        experts = layer.experts
        assert experts.backend_name == backend
        ddp = with_ddp(experts, layer.config, overlap_grad_reduce=overlap, grad_reduce_in_fp32=True)
        counts = ([3, 0, 5, 1], [0, 7, 2, 2])
        batches = [[make_batch(experts, c, seed=10 * r + c[0]) for c in counts] for r in (0, 1)]
        wanted = expected_parameter_grads(experts, *batches[0], *batches[1])
        wanted = {k: v / 2 + regularise * 2 * stacked(experts)[k] for k, v in wanted.items()}

        if graphed:
            graphs._capture, sample = record_launches, batches[0][1]
            ddp.module = make_graphed(experts, (sample.x, sample.counts, sample.probs))
        fired = []
        accumulators = [p.expand_as(p).grad_fn.next_functions[0][0] for p in experts.parameters()]
        for accumulator in accumulators:  # where DDP has its hooks
            accumulator.register_hook(lambda *_: fired.append(True))

        for _ in range(2):  # Megatron learns in the first step how often each hook fires
            ddp.zero_grad_buffer()
            for batch, last in zip(
                batches[torch.distributed.get_rank()], (False, True), strict=True
            ):
                with contextlib.nullcontext() if last else ddp.no_sync():
                    loss = (batch.forward(ddp)[0] * batch.dy).sum()
                    if regularise:
                        loss = loss + sum(p.square().sum() / 2 for p in experts.parameters())
                    loss.backward()
                    experts.backward_dw()
            ddp.finish_grad_sync()
            assert_matches(main_grads(experts), wanted, layer.config.params_dtype)
        # Each of the four micro-batches visits w1 and w2 once, and b1 and b2 if there are any.
        assert regularise or len(fired) == 4 * len(wanted)


def with_and_without_overlap_and_delay(layout, **options):
    for overlap, delay in itertools.product([False, True], repeat=2):
        reduce_under_ddp(layout, overlap, delay, **options)


@pytest.mark.smoke
@pytest.mark.parametrize("layout", ["stacked", "per_expert"])
def test_ddp_reduces_after_the_wgrad(layout):
    on_ranks(2, with_and_without_overlap_and_delay, layout)


@pytest.mark.parametrize("layout", ["stacked", "per_expert"])
def test_ddp_keeps_a_gradient_from_another_use_of_the_parameters(layout):
    on_ranks(2, with_and_without_overlap_and_delay, layout, regularise=True)


def reduce_with_every_wgrad_at_the_end():
    """The docs' loop, with a number of micro-batches that changes, and a backward for `inputs`."""
    with moe_layer({"delay_wgrad": True}) as layer:
        experts = layer.experts
        ddp = with_ddp(experts, layer.config, overlap_grad_reduce=True)
        for count in (2, 3, 1):
            each = [
                [make_batch(experts, [3, 0, 5, n], seed=r) for n in range(count)] for r in (0, 1)
            ]
            ddp.zero_grad_buffer()
            for batch in each[torch.distributed.get_rank()]:
                batch.forward(ddp)[0].backward(batch.dy)
            for _ in range(count):
                experts.backward_dw()
            ddp.finish_grad_sync()
            wanted = expected_parameter_grads(experts, *each[0], *each[1])
            assert_matches(main_grads(experts), {name: v / 2 for name, v in wanted.items()})

        def forward():
            ddp.zero_grad_buffer()
            return batch.forward(ddp)[0]

        forward().backward(batch.dy)
        with pytest.raises(RuntimeError, match=r"finish_grad_sync.* 1 backward.*delay_wgrad"):
            ddp.finish_grad_sync()
        experts.backward_dw()
        ddp.finish_grad_sync()
        with pytest.raises(RuntimeError, match="experts with delay_wgrad cannot serve"):
            forward().backward(batch.dy, inputs=[batch.x, *experts.parameters()])
        forward().backward(batch.dy, inputs=[*experts.parameters()])  # It does not reach the layer.
        with pytest.raises(RuntimeError, match="no weight gradients to compute; with delay_wgrad"):
            experts.backward_dw()


def test_ddp_reduces_after_the_last_wgrad_that_waits():
    on_ranks(2, reduce_with_every_wgrad_at_the_end)


def reduce_too_early_with_a_bare_layer():
    from megatron.core.transformer import TransformerConfig

    from moe_plugin.megatron.compat import APPLIED, Scope
    from moe_plugin.training import ranks

    config, layer = TransformerConfig(**SETTINGS), GroupedMLP(2, 16, 8, delay_wgrad=True)
    with ranks.model_parallel(config):
        ddp = with_ddp(layer, config)
        assert {patch.scope for patch in APPLIED} == {Scope.CPU}
        ddp(torch.ones(3, 16, requires_grad=True), [1, 2], torch.ones(3)).sum().backward()
        with pytest.raises(RuntimeError, match=r"finish_grad_sync.* 1 backward.*delay_wgrad"):
            ddp.finish_grad_sync()
        layer.backward_dw()
        ddp.finish_grad_sync()
        assert layer.linear_fc1.weight.main_grad.any()
        assert {patch.scope for patch in APPLIED} == {Scope.CPU, Scope.REDUCTIONS}


def test_ddp_cannot_reduce_before_the_wgrads_of_a_layer_that_is_alone_in_its_job():
    on_ranks(1, reduce_too_early_with_a_bare_layer)


@pytest.mark.parametrize("delay", [exhaustive(False), True])
@pytest.mark.slow
def test_ddp_reduces_after_a_replay(delay):
    on_ranks(2, reduce_under_ddp, "stacked", overlap=True, delay=delay, graphed=True)


def order_of_backward():
    with moe_layer({"delay_wgrad": True}) as layer:
        events = []
        dispatch = layer.token_dispatcher.token_dispatch

        def watched_dispatch(hidden_states, probs):
            hidden_states, probs = dispatch(hidden_states.clone(), probs)
            hidden_states.register_hook(lambda _: events.append("dispatch"))
            return hidden_states, probs

        layer.token_dispatcher.token_dispatch = watched_dispatch
        ddp = with_ddp(layer, layer.config)
        weight = layer.experts.linear_fc1.weight0
        weight.register_post_accumulate_grad_hook(lambda p: events.append(bool(p.main_grad.any())))
        for inputs in (None, [*layer.experts.parameters()]):  # Nothing before the layer is trained.
            ddp.zero_grad_buffer()
            ddp(torch.randn(16, 1, 16))[0].sum().backward(inputs=inputs)
        x = torch.randn(16, 1, 16, requires_grad=True)
        ddp.zero_grad_buffer()
        torch.autograd.grad(ddp(x)[0].sum(), x)
        assert not weight.main_grad.any()
        with pytest.raises(RuntimeError, match="experts with delay_wgrad cannot serve"):
            torch.autograd.grad(ddp(x)[0].sum(), weight)
        return events[:4]


def test_the_plugin_runs_a_delayed_wgrad_after_the_dispatch_backward():
    assert on_ranks(1, order_of_backward) == [["dispatch", True] * 2]


def rows_beyond_a_ranks_capacity():
    with moe_layer() as layer:
        layer.config.moe_expert_rank_capacity_factor = 1.0
        experts, batch = layer.experts, make_batch(layer.experts, [3, 4, 1, 0])
        overflowing = experts(batch.x, torch.tensor([3, 4, 5, 2]), batch.probs)[0]
        assert torch.equal(overflowing, batch.forward(experts)[0])


def test_counts_of_rows_that_the_dispatcher_dropped_are_not_an_error():
    on_ranks(1, rows_beyond_a_ranks_capacity)


def exchange_with_stock(folder, layout, singleton):
    from megatron.core import dist_checkpointing, parallel_state

    def sharded(layer):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"singleton_local_shards": singleton, "dp_cp_group": group}
        return layer.experts.sharded_state_dict("mlp.experts.", metadata=metadata)

    def load(layer, path):
        loaded = dist_checkpointing.load(sharded(layer), str(path))
        layer.experts.load_state_dict(
            {k.removeprefix("mlp.experts."): v for k, v in loaded.items()}
        )

    with moe_layer(stock=True, expert_model_parallel_size=2) as stock:
        for parameter in stock.parameters():
            parameter.data.normal_().add_(torch.distributed.get_rank())
        original = {name: p.detach().clone() for name, p in stock.experts.named_parameters()}
        dist_checkpointing.save(sharded(stock), str(folder / "stock"))
    with moe_layer({"layout": layout}) as fused:
        load(fused, folder / "stock")
        first = 2 * torch.distributed.get_rank()
        assert torch.equal(
            stacked(fused.experts)["w1"][first], original["local_experts.0.linear_fc1.weight"]
        )
        dist_checkpointing.save(sharded(fused), str(folder / "fused"))
    with moe_layer(stock=True, expert_model_parallel_size=2) as stock:
        load(stock, folder / "fused")
        assert all(torch.equal(p, original[name]) for name, p in stock.experts.named_parameters())


@pytest.mark.parametrize(("layout", "singleton"), [("stacked", True), ("per_expert", False)])
def test_weights_pass_to_and_from_stock_experts_bit_for_bit(tmp_path, layout, singleton):
    for name in ("stock", "fused"):
        (tmp_path / name).mkdir()
    on_ranks(2, exchange_with_stock, tmp_path, layout, singleton)


def undecayed_parameters(layout):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    with moe_layer({"layout": layout}) as layer:
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=1), [with_ddp(layer, layer.config)])
        spared = {p for g in optimizer.param_groups if g["wd_mult"] == 0 for p in g["params"]}
        return [name for name, p in layer.experts.named_parameters() if p in spared]


def test_the_grouped_bias_gets_no_weight_decay():
    assert on_ranks(1, undecayed_parameters, "stacked") == [["linear_fc1.bias", "linear_fc2.bias"]]
