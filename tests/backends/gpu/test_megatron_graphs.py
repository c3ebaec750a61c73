"""A real `MoELayer` under Megatron's DDP and its graph of a whole iteration, on one rank.

This needs no Transformer Engine, so that any GPU can run it. With no GPU, the graph is emulated.
"""

import contextlib

import pytest
import torch

from moe_plugin.bench.worker import Worker
from moe_plugin.megatron.versions import megatron_at_least
from tests.support.cases import DEVICE, assert_matches, variant_selected
from tests.support.graphs import emulated_graphs
from tests.support.moe_layer import moe_layer, with_ddp

# The emulated capture cannot undo what a kernel wrote through a tensor descriptor.
TRITON = "triton" if DEVICE.type == "cuda" else "triton_pointers"
SETTINGS = {
    "hidden_size": 64,
    "moe_ffn_hidden_size": 32,
    "add_bias_linear": False,
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "cuda_graph_impl": "full_iteration",
    "cuda_graph_warmup_steps": 1,
    # Megatron captures its own dispatchers only with fixed shapes.
    "moe_expert_capacity_factor": 1.0,
    "moe_pad_expert_input_to_capacity": True,
}


def in_worker_follow_eager(variant, layout, delay):
    from megatron.core.tensor_parallel.random import initialize_rng_tracker

    from moe_plugin.training import ranks

    graphs = contextlib.nullcontext() if DEVICE.type == "cuda" else emulated_graphs()
    with ranks.world(), variant_selected(variant) as backend, graphs:
        initialize_rng_tracker(use_cudagraphable_rng=DEVICE.type == "cuda")
        plugin = {"backend": backend, "layout": layout, "delay_wgrad": delay}
        with moe_layer(plugin, **SETTINGS) as layer:
            assert layer.experts.backend_name == backend
            return compare_replays(layer.to(DEVICE))


def compare_replays(layer):
    """Return how many of four iterations ran any of the layer's Python."""
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper

    layer.set_layer_number(1)
    with torch.cuda.stream(torch.cuda.Stream()):  # as Megatron-LM builds it
        model = with_ddp(layer, layer.config, grad_reduce_in_fp32=True)
    torch.cuda.synchronize()
    calls = []

    def iteration(data_iterator, **_):
        batch = next(data_iterator[0])
        x = batch["x"].detach().requires_grad_()
        y, _ = model(x)
        y.backward(batch["dy"])
        return {"y": y.detach(), "x": x.grad}

    def counted(**arguments):
        calls.append(None)
        return iteration(**arguments)

    def results(run, batch):
        model.zero_grad_buffer()
        options = {"num_microbatches": 1, "seq_length": None, "forward_only": False}
        outputs = run(data_iterator=[iter([batch])], model=[model], **options)
        grads = {name: parameter.main_grad for name, parameter in layer.named_parameters()}
        return {name: value.double() for name, value in (outputs | grads).items()}

    graphed = FullCudaGraphWrapper(counted, cuda_graph_warmup_steps=1)
    for _ in range(4):
        x, dy = torch.randn(2, 24, 1, 64, dtype=torch.bfloat16, device=DEVICE)
        batch = {"x": x, "dy": dy}
        actual, wanted = results(graphed, batch), results(iteration, batch)
        assert all(value.any() for value in wanted.values())
        assert_matches(actual, wanted, torch.bfloat16)
    return len(calls)


@pytest.mark.exhaustive  # with no GPU, tests/megatron/on_te/test_cuda_graphs.py proves more
@pytest.mark.skipif(not megatron_at_least("0.21"), reason="it is written for megatron-core 0.21")
@pytest.mark.parametrize(
    ("variant", "layout", "delay"),
    [("cuda_sm90", "per_expert", True), (TRITON, "stacked", False)],
)
def test_replays_follow_eager_iterations(variant, layout, delay):
    with variant_selected(variant), contextlib.closing(Worker(patience=None)) as worker:
        warm_up_and_capture = 2
        assert worker.call(in_worker_follow_eager, variant, layout, delay) == warm_up_and_capture
