"""Layouts and batches that do not divide are refused before any rank is joined."""

import re

import pytest

from moe_plugin.errors import SettingError
from moe_plugin.megatron.versions import megatron_at_least
from moe_plugin.training.config import layout, load_config
from moe_plugin.training.config.megatron_config import build_megatron_config
from tests.support.training import EP, PP, TINY, TP

SPLIT = (*TP, "model.add_bias_linear=false")
INTERLEAVED = (PP, "model.virtual_pipeline_model_parallel_size=2", "model.num_layers=4")
UNEVEN_GROUPS = "heads=4 is not a multiple of model.num_query_groups=3"
if megatron_at_least("0.21"):  # which checks this first
    UNEVEN_GROUPS = "num_query_groups (3) must be a divisor of num_attention_heads (4)"


def batch_size(ranks, *overrides):
    config = load_config(TINY, overrides)
    model = build_megatron_config(config).transformer
    layout.check_ranks(model, ranks)
    return layout.global_batch_size(model, config.training, ranks)


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (
            3,
            (EP,),
            "model.expert_model_parallel_size=2 needs a multiple of 2 ranks, but there are 3",
        ),
        (
            2,
            (*SPLIT, PP),
            "size=2 times model.pipeline_model_parallel_size=2 needs a multiple of 4",
        ),
        (2, (EP, "model.num_moe_experts=7"), "model.num_moe_experts=7 is not a multiple of"),
        (2, (PP, "model.num_layers=3"), "model.num_layers=3 is not a multiple of model.pipeline"),
        (2, (*INTERLEAVED, "model.num_layers=6"), "times model.virtual_pipeline_model_parallel"),
        (2, (*SPLIT, "model.num_attention_heads=1"), "num_attention_heads (1) must be a multiple"),
        (1, ("model.num_query_groups=3",), UNEVEN_GROUPS),
        (2, (*SPLIT, "data.sequence_length=63"), "data.sequence_length=63 is not a multiple of"),
        (2, (*SPLIT, "model.moe_ffn_hidden_size=63"), "moe_ffn_hidden_size=63 is not a multiple"),
        (2, (*SPLIT, "model.moe_shared_expert_intermediate_size=9"), "size=9 is not a multiple"),
        (
            2,
            (*SPLIT, "model.moe_layer_freq=2", "model.ffn_hidden_size=9"),
            "model.ffn_hidden_size=9",
        ),
        (2, (*SPLIT, "model.sequence_parallel=false"), "needs model.sequence_parallel=true"),
        (1, INTERLEAVED[1:], "interleaves nothing with model.pipeline_model_parallel_size=1"),
        (2, (*INTERLEAVED, "model.microbatch_group_size_per_vp_stage=1"), "stage=1 is below"),
        (
            2,
            (PP, "model.overlap_p2p_comm=true"),
            "needs model.virtual_pipeline_model_parallel_size",
        ),
        (3, (), "training.global_batch_size=32 must be a multiple of 24"),
        (2, (*INTERLEAVED, "training.global_batch_size=24"), "groups of 2; use a multiple of 16"),
    ],
)
def test_what_does_not_divide_is_named(ranks, overrides, message):
    with pytest.raises(SettingError, match=re.escape(message)):
        batch_size(ranks, *overrides)


def test_what_divides_is_accepted():
    assert batch_size(8, *SPLIT, EP, PP, "training.global_batch_size=null") == 16
    assert (
        batch_size(2, PP, "model.num_layers=3", "model.num_layers_in_last_pipeline_stage=1") == 32
    )
    assert batch_size(2, *SPLIT, "model.ffn_hidden_size=9") == 32  # no layer is dense
