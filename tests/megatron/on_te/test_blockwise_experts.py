"""A job that scales by tensor, with its experts on our blockwise kernels."""

import logging
from unittest import mock

import torch

from moe_plugin import GroupedMLP
from moe_plugin.megatron import precision
from tests.support.gpt_job import Job, batches, experts_of, gpt
from tests.support.moe_layer import with_ddp
from tests.support.quantisations import quantisations
from tests.support.ranks import on_ranks

JOB = {"num_layers": 1, "hidden_size": 128, "moe_ffn_hidden_size": 128, "add_bias_linear": False}
JOB |= {"bf16": True, "params_dtype": torch.bfloat16, "moe_grouped_gemm": True}
JOB |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}


def train(plugin):
    """Two steps; then an RL loop's swap of weights, and a forward pass outside any schedule."""
    with gpt(plugin, on_te=True, **JOB) as model, quantisations() as count:
        curve, in_steps = Job(with_ddp(model, model.config)).curve(range(2)), count()
        [experts] = experts_of(model)
        for parameter in experts.parameters():
            parameter.data.neg_()
        future = torch.ones(2, 1, 16, 16, dtype=torch.bool).triu(1)
        logits = model(next(batches(0))["tokens"], torch.arange(16).expand(2, 16), future)
    dense = model.module.decoder.layers[0].self_attention.linear_proj.fp8_meta["recipe"]
    kinds = type(dense).__name__, experts._fp8, experts.backend_name
    return kinds, in_steps, (curve, logits.tolist())


def compare():
    plugin = {"fp8": "blockwise", "backend": "triton"}
    kinds, cached, actual = train(plugin)
    assert kinds == ("Float8CurrentScaling", "blockwise", "triton")
    with mock.patch.object(GroupedMLP, "cache_fp8_weights"):  # the switch would reach TE's too
        _, uncached, wanted = train(plugin)
    assert (cached, uncached) == (2 * 4, 2 * 2 * 4), (cached, uncached)
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


def test_the_other_layers_keep_their_recipe_and_megatrons_flag_turns_the_cache_on():
    on_ranks(1, compare)


def start_up(plugin, chip):
    logging.getLogger("moe_plugin.notices").addHandler(handler := logging.Handler())
    handler.emit = (records := []).append
    with (
        mock.patch.object(precision, "capability_of", return_value=chip),
        gpt(plugin, on_te=True, **JOB | {"num_layers": 2}) as model,
    ):
        return experts_of(model)[0]._fp8, ["fp8=blockwise" in r.getMessage() for r in records]


def test_the_option_is_pointed_out_once_on_hopper_and_never_taken_unasked():
    assert on_ranks(1, start_up, {}, (9, 0)) == [("tensorwise_hybrid", [True])]
    assert on_ranks(1, start_up, {}, (10, 0)) == [("tensorwise_hybrid", [])]
    assert on_ranks(1, start_up, {"fp8": "blockwise"}, (9, 0)) == [("blockwise", [])]
