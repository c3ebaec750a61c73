"""Megatron's three kinds of CUDA graph, emulated, against the same job without them."""

from unittest import mock

import pytest
import torch

from tests.megatron.test_settings import build
from tests.support import exhaustive
from tests.support.cases import give_main_grads, main_grads, make_batch, variant_selected
from tests.support.gpt_job import LENGTH, Job, experts_of, gpt
from tests.support.graphs import Graph, megatron_on_emulated_graphs
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve

# Megatron captures its own dispatchers only with fixed shapes.
PADDED = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
SMALL = {
    "num_layers": 1,
    "bf16": True,
    "params_dtype": torch.bfloat16,
}  # TE's graphs take only that


def job_on(model):
    return Job(with_ddp(model, model.config, overlap_grad_reduce=True, grad_reduce_in_fp32=True))


def whole_iteration(job):
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper

    job.forward_backward = FullCudaGraphWrapper(job.forward_backward, cuda_graph_warmup_steps=1)


def by_te(job):
    from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
    from megatron.core.transformer.cuda_graphs import TECudaGraphHelper

    batch = {"global_batch_size": 8, "micro_batch_size": 2, "data_parallel_size": 2}
    init_num_microbatches_calculator(torch.distributed.get_rank(), **batch)
    TECudaGraphHelper([job.model], job.model.config, LENGTH, 2, [job.optimizer]).create_cudagraphs()


def follow_eager(variant, delay, graphs, settings):
    with variant_selected(variant) as backend, megatron_on_emulated_graphs():
        plugin = {"backend": backend, "delay_wgrad": delay}
        settings = SMALL | settings
        with gpt(plugin, **settings) as model:
            wanted = job_on(model).curve(range(4))
        with gpt(plugin, **settings, **graphs) as model:
            job, [experts] = job_on(model), experts_of(model)
            if graphs["cuda_graph_impl"] == "full_iteration":
                whole_iteration(job)
            actual = job.curve([0])
            if graphs["cuda_graph_impl"] == "transformer_engine":
                by_te(job)
            actual += job.curve([1])
            with mock.patch.object(experts, "_eagerly", wraps=experts._eagerly) as eager_calls:
                Graph.replays = 0
                actual += job.curve([2, 3])
        assert experts.backend_name == backend
        assert Graph.replays
        assert_same_curve(actual, wanted, tolerance=0)
        return eager_calls.call_count


def graphs_of(impl, *modules):
    return {"cuda_graph_impl": impl, "cuda_graph_modules": [*modules], "cuda_graph_warmup_steps": 1}


@pytest.mark.parametrize(
    ("variant", "delay", "graphs"),
    [
        ("cuda_sm90", True, graphs_of("full_iteration")),
        exhaustive("triton", False, graphs_of("full_iteration")),
        ("triton", True, graphs_of("local", "attn")),  # which takes the whole layer
        ("triton", True, graphs_of("transformer_engine")),
        exhaustive("cuda_sm90", False, graphs_of("local")),
    ],
    ids=str,
)
def test_captured_experts_are_right_on_replay(variant, delay, graphs):
    assert on_ranks(2, follow_eager, variant, delay, graphs, PADDED) == [0, 0]


def test_experts_stay_eager_between_graphs_of_attention_and_the_router():
    graphs = graphs_of("transformer_engine", "attn", "moe_router", "moe_preprocess")
    assert on_ranks(2, follow_eager, "torch", True, graphs, {}) == [4, 4]


def test_experts_stay_eager_between_megatrons_own_graphs_of_the_router():
    from megatron.core.transformer.transformer_layer import MoETransformerLayer

    graphs, layers = graphs_of("local", "moe_router"), {"layer_class": MoETransformerLayer}
    assert on_ranks(2, follow_eager, "torch", True, graphs, layers) == [4, 4]


def replay_other_counts(recipe):
    """As under HybridEP with a rank capacity: padded counts on the device, in a fixed buffer."""
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper
    from megatron.core.tensor_parallel.random import initialize_rng_tracker

    initialize_rng_tracker()
    fields = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"}
    fields |= {"use_transformer_engine_op_fuser": True, "moe_mlp_glu_interleave_size": 32}
    fields |= {"hidden_size": 128, "moe_ffn_hidden_size": 128, "params_dtype": torch.bfloat16}
    fields |= {"delay_wgrad_compute": True, "add_bias_linear": False}
    experts = build(recipe=recipe, **fields, **graphs_of("full_iteration"))
    assert experts.backend_name == "te"
    give_main_grads(experts)

    def step(data_iterator, **_):
        x, counts, probs, dy = next(data_iterator[0]).values()
        x = x.detach().requires_grad_()
        y = experts(x, counts, probs)[0]
        y.backward(dy)
        experts.backward_dw()
        return y, x.grad

    def results(run, batch):
        torch._foreach_zero_([parameter.main_grad for parameter in experts.parameters()])
        unused = dict.fromkeys(("seq_length", "forward_only"))
        outputs = run(data_iterator=[iter([batch])], model=[experts], num_microbatches=1, **unused)
        return [each.clone() for each in (*outputs, *main_grads(experts).values())]

    graphed = FullCudaGraphWrapper(step, cuda_graph_warmup_steps=1)
    with megatron_on_emulated_graphs():
        for counts in ([256, 256], [512, 0], [0, 256], [256, 256]):
            batch = vars(make_batch(experts, counts, surplus=512 - sum(counts), seed=counts[0]))
            batch = {name: value.detach() for name, value in batch.items()}
            torch.testing.assert_close(
                results(graphed, batch), results(step, batch), rtol=0, atol=0
            )
    return Graph.replays


def test_tes_fused_mlp_replays_with_other_counts():
    assert on_ranks(1, replay_other_counts, "mxfp8") == [3]


def test_what_cannot_be_captured_is_refused_when_it_is_built():
    whole = graphs_of("full_iteration")
    with pytest.raises(ValueError, match="te: would read the counts on the host in a CUDA graph"):
        build(recipe="mxfp8", hidden_size=128, moe_ffn_hidden_size=128, **whole)
    with pytest.raises(ValueError, match="The 'torch' backend reads the counts on the host"):
        build(**whole)
    with pytest.raises(ValueError, match=r"cuda_graph_warmup_steps=0 .* use 1 or more"):
        build(**whole | {"cuda_graph_warmup_steps": 0})
