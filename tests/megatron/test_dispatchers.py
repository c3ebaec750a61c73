"""Routing in the experts against Megatron's own dispatchers and experts, on real ranks."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from moe_plugin.backends.torch.kernels import TorchKernels
from moe_plugin.megatron.versions import megatron_at_least
from tests.support import deepep, exhaustive
from tests.support.gpt_job import Job, experts_of, gpt
from tests.support.moe_layer import moe_layer, with_ddp
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve

pytestmark = pytest.mark.smoke
EP = {"expert_model_parallel_size": 2}
DEEPEP = EP | {"moe_token_dispatcher_type": "flex", "moe_router_dtype": "fp32"}
DROP = {"moe_expert_capacity_factor": 0.7}
PAD = {"moe_expert_capacity_factor": 1.3, "moe_pad_expert_input_to_capacity": True}
SHARED = {"moe_shared_expert_intermediate_size": 16, "add_bias_linear": False}
ETP = {"tensor_model_parallel_size": 2, "sequence_parallel": True, "add_bias_linear": False}
MANY = {"num_moe_experts": 160, "moe_router_topk": 8, "add_bias_linear": False}
TOP_1 = {"moe_router_topk": 1, "moe_router_pre_softmax": True}  # Megatron's all-to-all stays.
ON_INPUT = TOP_1 | {"moe_apply_probs_on_input": True}
BOTH = {"permute", "sort_chunks_by_idxs"}


def recomputing(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": [*modules]}


def curve_and_copies(plugin, settings):
    from megatron.core.transformer.moe import token_dispatcher

    with contextlib.ExitStack() as stack:
        deepep.stand_in()
        model = stack.enter_context(gpt(plugin, num_layers=1, **settings))
        with torch.no_grad():  # the same weights in any experts
            for name, parameter in experts_of(model)[0].named_parameters():
                place = "".join(sorted(name.replace("local_experts", "").replace(".", "")))
                seed = (
                    sum(map(ord, place)) + 7 * ("fc1" in name) + 99 * torch.distributed.get_rank()
                )
                parameter.normal_(0, 0.3, generator=torch.Generator().manual_seed(seed))
        copies = {
            name: stack.enter_context(
                mock.patch.object(token_dispatcher, name, wraps=getattr(token_dispatcher, name))
            )
            for name in BOTH
        }
        curve = Job(with_ddp(model, model.config)).curve()
    return curve, {name for name, function in copies.items() if function.called}


def follow_stock(plugin, settings):
    (wanted, _), (actual, copies) = (curve_and_copies(each, settings) for each in (False, plugin))
    assert_same_curve(actual, wanted)
    return copies


@pytest.mark.parametrize(
    ("ranks", "settings", "copies_left"),
    [
        (1, PAD | recomputing("moe"), set()),
        (1, DROP | SHARED | {"moe_shared_expert_overlap": True}, set()),
        (1, DROP | MANY, set()),
        (1, PAD | ON_INPUT, {"permute"}),
        (1, PAD | ON_INPUT | {"add_bias_linear": False}, set()),
        (1, {"moe_token_dispatcher_type": "allgather"} | SHARED, set()),
        (2, EP | TOP_1 | DROP | SHARED | {"moe_shared_expert_overlap": True}, {"permute"}),
        (2, DEEPEP | DROP | recomputing("moe"), set()),
        exhaustive(2, DEEPEP | SHARED, set()),
        (2, ETP | TOP_1, {"permute"}),
        exhaustive(2, EP | MANY, set()),
        exhaustive(2, EP | PAD, {"permute"}),
        exhaustive(2, EP | {"moe_token_dispatcher_type": "allgather"}, {"permute"}),
    ],
    ids=str,
)
def test_the_curve_follows_megatrons_with_fewer_copies(ranks, settings, copies_left):
    assert on_ranks(ranks, follow_stock, {"delay_wgrad": True}, settings) == [copies_left] * ranks


def test_one_option_turns_it_off():
    assert on_ranks(1, follow_stock, {"fused_routing": False}, {}) == [BOTH]


def scale_the_input():
    """Megatron's own experts take only a top-k of 1."""
    settings = {"moe_apply_probs_on_input": True, "moe_router_topk": 2}
    wanted, _ = curve_and_copies({"fused_routing": False}, settings)
    assert_same_curve(curve_and_copies({}, settings)[0], wanted)


def test_probabilities_on_the_input_of_several_experts():
    on_ranks(1, scale_the_input)


def overlap_1f1b(settings):
    """Megatron allows it only in 16 bits, where its own experts round differently from ours."""
    settings = settings | {"bf16": True, "params_dtype": torch.bfloat16}
    plugin = {"fused_routing": megatron_at_least("0.20.1")}
    wanted, _ = curve_and_copies(plugin, settings)
    actual, copies = curve_and_copies({}, settings | {"overlap_moe_expert_parallel_comm": True})
    assert_same_curve(actual, wanted)
    return copies


@pytest.mark.parametrize(
    ("settings", "copy"),
    [exhaustive(EP | TOP_1, "sort_chunks_by_idxs"), (DEEPEP, "permute")],
    ids=str,
)
def test_the_1f1b_overlap_keeps_megatrons_copy_where_it_frees_the_tokens(settings, copy):
    for copies in on_ranks(2, overlap_1f1b, settings):
        assert (copy in copies) != megatron_at_least("0.20.1")


def gather_that_picks_the_dispatcher():
    found = []
    for forced in ("", "1"):
        with (
            mock.patch.dict(os.environ, MOE_PLUGIN_FUSED_GATHER=forced),
            mock.patch.object(TorchKernels, "fuses_gather", True),
            moe_layer({"backend": "torch"}) as layer,
        ):
            found.append(layer.experts.fuses_gather)
    return found


def test_a_gather_that_one_rank_timed_faster_does_not_pick_its_dispatcher():
    assert on_ranks(1, gather_that_picks_the_dispatcher) == [[False, True]]


def what_the_experts_get():
    with moe_layer(**DROP) as layer:
        seen = {}
        layer.router.register_forward_hook(lambda _, __, output: seen.update(routers=output))
        layer.experts.register_forward_pre_hook(lambda _, inputs: seen.update(experts=inputs))
        layer(torch.randn(32, 1, 16))
        (probs, routing_map), (_, _, its_probs, routing) = seen["routers"], seen["experts"]
        assert its_probs is probs
        assert routing.indices is routing_map
        assert routing.top_k == layer.config.moe_router_topk


def test_on_one_rank_the_experts_get_the_routers_own_tensors():
    """So nothing runs between them, such as a second top-k."""
    on_ranks(1, what_the_experts_get)
