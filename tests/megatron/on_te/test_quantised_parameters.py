"""`fp8_param` and `fp4_param`: TE's layers get quantised parameters, and the experts do not."""

import contextlib
import sys
import warnings

import pytest
import torch

from tests.megatron.test_precision import run_in_a_node_of_the_1f1b_schedule
from tests.support.gpt_job import Job, experts_of, gpt
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks

WIDE = {"hidden_size": 128, "moe_ffn_hidden_size": 128, "add_bias_linear": False}
WIDE |= {"bf16": True, "params_dtype": torch.bfloat16, "moe_grouped_gemm": True}
WIDE |= {"expert_model_parallel_size": 2, "moe_mlp_glu_interleave_size": 32}


def train(recipe, quantised):
    from megatron.core.fp8_utils import is_float8tensor

    settings = WIDE | {"fp8": "e4m3", "fp8_recipe": recipe, "fp8_param": quantised}
    reuse = {"reuse_grad_buf_for_mxfp8_param_ag": quantised and recipe == "mxfp8"}
    with warnings.catch_warnings(record=True) as caught, gpt(on_te=True, **settings) as model:
        warnings.simplefilter("always")
        options = {"use_distributed_optimizer": True, "fp8_param_gather": quantised, **reuse}
        job = Job(with_ddp(model, model.config, **options), fp8_recipe=recipe, **reuse)
        curve = job.curve()
    for name, parameter in model.named_parameters():
        assert is_float8tensor(parameter) == (
            quantised and name.endswith(("qkv.weight", "proj.weight"))
        )
    assert {experts.backend_name for experts in experts_of(model)} == {"te"}
    return curve, [str(each.message) for each in caught if "GiB" in str(each.message)]


def compare(recipe):
    from megatron.core.distributed import param_and_grad_buffer

    # gloo would cast the gathers of one group to one dtype.
    param_and_grad_buffer._coalescing_manager = lambda *_, **__: contextlib.nullcontext()
    if recipe == "tensorwise":  # TE then splits rows on the host, where there is a stand-in
        sys.modules["transformer_engine_torch"].get_cublasLt_version = lambda: 130100
    (wanted, silence), (actual, told) = train(recipe, False), train(recipe, True)
    assert actual == [pytest.approx(step, rel=1e-2) for step in wanted], (actual, wanted)
    assert not silence
    return told


@pytest.mark.parametrize("recipe", ["mxfp8", "tensorwise"])
def test_the_job_trains_as_without_and_is_told_the_cost_once(recipe):
    [told], [] = on_ranks(2, compare, recipe)
    gib = 2 * 2 * 3 * 128 * 128 / 2**30  # layers, local experts and weights
    assert f"{2 * gib:.3g} GiB on each rank of this stage, up to {gib:.3g} GiB more" in told


def test_the_1f1b_schedule_may_free_the_input_of_te_in_fp8():
    on_ranks(1, run_in_a_node_of_the_1f1b_schedule, "te", "tensorwise", moe_ffn_hidden_size=128)
