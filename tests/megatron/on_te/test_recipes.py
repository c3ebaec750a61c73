"""The kinds of recipe that Megatron-Bridge has for Qwen3, DeepSeek-V3 and gpt-oss."""

import pytest
import torch

from moe_plugin.errors import SettingError
from tests.megatron.test_settings import build

AROUND = {"cuda_graph_impl": "transformer_engine"}
AROUND |= {"cuda_graph_modules": ["attn", "moe_router", "moe_preprocess"]}
WHOLE = {"cuda_graph_impl": "local", "cuda_graph_modules": ["full_iteration"]}
WHOLE |= {"moe_expert_rank_capacity_factor": 1.2}
FUSER = {"use_transformer_engine_op_fuser": True, "moe_mlp_glu_interleave_size": 32}
NVFP4 = {"fp4": "e2m1", "fp4_recipe": "nvfp4", "fp4_param": True}


def fp8(recipe, kind="e4m3"):
    return {"fp8": kind, "fp8_recipe": recipe, "fp8_param": True}


def flex(backend):
    return {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}


def experts(fields):
    sizes = {"hidden_size": 128, "moe_ffn_hidden_size": 128, "params_dtype": torch.bfloat16}
    return build(**sizes, **fields)


@pytest.mark.parametrize(
    ("fields", "fused"),
    [
        (AROUND | flex("ncclep"), False),
        (AROUND | flex("hybridep") | fp8("tensorwise", "hybrid"), False),
        (AROUND | flex("hybridep") | fp8("blockwise", "hybrid"), False),
        (AROUND | flex("hybridep") | NVFP4, False),
        (AROUND | flex("ncclep") | fp8("mxfp8") | {"moe_mlp_glu_interleave_size": 32}, True),
        (flex("deepep") | fp8("mxfp8"), False),
        (WHOLE | FUSER | flex("hybridep") | fp8("mxfp8"), True),
        (WHOLE | FUSER | flex("ncclep") | NVFP4, True),
    ],
    ids=str,
)
def test_a_recipe_gets_tes_fused_mlp_where_it_interleaves(fields, fused):
    layer = experts(fields)
    engine = layer._choice().engine_for(layer.linear_fc1.first_weight())
    assert (engine.name, engine.fused) == ("te", fused)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        (
            WHOLE | FUSER | fp8("mxfp8") | {"moe_paged_stash": True},
            "add fused_group_mlp to offload",
        ),
        (fp8("delayed", "hybrid"), "use tensorwise or blockwise"),
    ],
    ids=str,
)
def test_a_refusal_names_the_way_forward(fields, remedy):
    with pytest.raises(SettingError, match=remedy):
        experts(fields)
