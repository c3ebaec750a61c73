"""From one checkpoint, every parallel layout gives the curve of stock experts on one rank."""

import pytest

from moe_plugin.megatron.versions import megatron_at_least
from tests.support import exhaustive
from tests.support.training import (
    DELAY,
    EP,
    OVERLAP,
    PER_EXPERT,
    PP,
    SHARDED,
    TP,
    assert_same_curve,
    curve,
)

NO_BIAS = ("model.add_bias_linear=false",)
WHOLE_EXPERTS = (*TP, "model.expert_tensor_parallel_size=1")

# Settings of the model, and of the layout on two ranks. Tests below repeat the exhaustive ones.
LAYOUTS = {
    "DP": exhaustive((), OVERLAP),
    "EP alltoall": exhaustive((), (EP, *OVERLAP)),
    "EP allgather": ((), (EP, "model.moe_token_dispatcher_type=allgather")),
    "EP with one local expert": (("model.num_moe_experts=2",), (EP,)),
    "TP with expert TP": (NO_BIAS, TP),
    "TP without expert TP": ((), WHOLE_EXPERTS),
    "PP": exhaustive((), (PP,)),
    "interleaved PP with a dense stage": (
        ("model.num_layers=4", "model.moe_layer_freq=[0,1,1,1]"),
        (PP, "model.virtual_pipeline_model_parallel_size=2", *OVERLAP),
    ),
    "distributed optimizer": exhaustive((), SHARDED),
}
each_kind_of_experts = pytest.mark.parametrize(
    "experts",
    [(), (PER_EXPERT, DELAY), exhaustive((DELAY,)), exhaustive((PER_EXPERT,))],
    ids=["stacked", "per_expert delayed", "stacked delayed", "per_expert"],
)


@pytest.mark.thinned
@each_kind_of_experts
@pytest.mark.parametrize(("model", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_two_ranks(stock, tmp_path, model, layout, experts):
    shared, wanted = stock(*model)
    assert_same_curve(curve(2, tmp_path, *shared, *layout, *experts), wanted)


def route_to_the_first_experts(run):
    for name, parameter in run.model[0].named_parameters():
        if name.endswith("router.bias"):
            parameter.data[4:] = -50


@each_kind_of_experts
def test_a_rank_that_gets_no_tokens(stock, tmp_path, experts):
    shared, wanted = stock(prepare=route_to_the_first_experts)
    assert wanted[0]["grad_norm"] != stock()[1][0]["grad_norm"]
    assert_same_curve(curve(2, tmp_path, *shared, EP, *OVERLAP, *experts), wanted)


@pytest.mark.parametrize(
    "options",
    [
        (EP, *WHOLE_EXPERTS),
        (
            *(*SHARDED, DELAY, "model.recompute_granularity=selective"),
            "model.recompute_modules=[moe,layernorm]",
        ),
        (
            *(EP, DELAY, *OVERLAP, "model.recompute_granularity=full"),
            *("model.recompute_method=uniform", "model.recompute_num_layers=1"),
        ),
        pytest.param(
            (EP, *OVERLAP, "model.overlap_dispatch_backward_with_experts_wgrad=true"),
            marks=[
                pytest.mark.current,
                pytest.mark.skipif(
                    not megatron_at_least("0.18"), reason="needs megatron-core 0.18"
                ),
            ],
        ),
    ],
    ids=["TP with EP", "recomputed experts", "recomputed layers", "Megatron's dispatch overlap"],
)
def test_combinations(stock, tmp_path, options):
    shared, wanted = stock()
    assert_same_curve(curve(2, tmp_path, *shared, *options), wanted)


@pytest.mark.smoke
def test_expert_and_data_parallelism_on_four_ranks(stock, tmp_path):
    shared, wanted = stock()
    assert_same_curve(curve(4, tmp_path, *shared, EP, *SHARDED, DELAY), wanted)
