"""Routing in the experts, among Transformer Engine's layers."""

import torch

from tests.megatron.test_once_per_rank import EMPTY, follow_stock_in_each
from tests.support.gpt_job import Job, gpt
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve


def recompute_the_norm():
    """That frees the tokens which the experts keep, and fills the same memory again in backward."""
    type(torch.cuda.current_stream()).device = None  # TE's layers have every tensor claim a GPU
    curves = []
    for settings in (
        {},
        {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]},
    ):
        plugin = {"backend": "torch", "delay_wgrad": True, "fused_routing": bool(settings)}
        with gpt(plugin, on_te=True, **settings) as model:
            curves.append(Job(with_ddp(model, model.config)).curve())
    assert_same_curve(*curves)


def test_the_norm_before_the_experts_may_be_recomputed():
    on_ranks(1, recompute_the_norm)


def test_te_runs_behind_the_all_to_all_that_sends_a_token_once():
    sizes = {"hidden_size": 32, "moe_ffn_hidden_size": 32, "add_bias_linear": False}
    plugins = ({"backend": "te"}, {"backend": "te", "fp8": "tensorwise"})
    on_ranks(2, follow_stock_in_each, [sizes | EMPTY | {"plugin": each} for each in plugins])
