"""From one checkpoint, every way of running the experts gives the stock experts' curve."""

import pytest

from tests.support import exhaustive
from tests.support.training import DELAY, EP, OVERLAP, PER_EXPERT, assert_same_curve, curve


@pytest.mark.smoke
@pytest.mark.parametrize("options", [(), exhaustive((PER_EXPERT, DELAY))], ids=" ".join)
def test_ten_steps(stock, tmp_path, options):
    shared, wanted = stock(steps=10)
    assert wanted[-1]["loss"] < wanted[0]["loss"] - 1
    assert_same_curve(curve(1, tmp_path, *shared, *options), wanted)


@pytest.mark.parametrize(
    "model",
    [
        (
            "model.activation_func=quick_gelu",
            "model.activation_func_clamp_value=0.1",
            "model.glu_linear_offset=1.0",
        ),
        exhaustive(
            (
                "model.activation_func=gelu",
                "model.moe_shared_expert_intermediate_size=32",
                "model.add_bias_linear=false",
            )
        ),
        ("model.activation_func=gelu", "model.gated_linear_unit=false", "model.moe_layer_freq=2"),
        exhaustive(("model.activation_func=fast_gelu",)),
        exhaustive(("model.activation_func=fast_gelu", "model.gated_linear_unit=false")),
        exhaustive(("model.activation_func=squared_relu", "model.gated_linear_unit=false")),
        (
            "model.moe_apply_probs_on_input=true",
            "model.moe_router_topk=1",
            "model.moe_router_pre_softmax=true",
        ),
    ],
    ids=" ".join,
)
def test_model_settings(stock, tmp_path, model):
    shared, wanted = stock(*model)
    assert_same_curve(curve(1, tmp_path, *shared), wanted)


@pytest.mark.parametrize(
    "architecture", ["sm90", exhaustive("sm80")], ids=["descriptors", "pointers"]
)
@pytest.mark.slow
def test_interpreted_triton_kernels(stock, tmp_path, architecture):
    shared, wanted = stock("model.num_layers=1", "training.micro_batch_size=8", steps=2)
    environment = {"TRITON_OVERRIDE_ARCH": architecture}
    actual = curve(1, tmp_path, *shared, "experts.backend=triton", on="triton", **environment)
    assert_same_curve(actual, wanted)


@pytest.mark.parametrize(
    "experts", [exhaustive(8), 2], ids=["four local experts", "one local expert"]
)
@pytest.mark.slow
def test_combined_1f1b_follows_the_plain_schedule(tmp_path, experts):
    """Megatron allows it only in 16 bits, where stock experts round differently from ours."""
    shared = (EP, "model.bf16=true", f"model.num_moe_experts={experts}", "training.steps=3")
    wanted = curve(2, tmp_path / "plain", *shared)
    combined = (*shared, "model.overlap_moe_expert_parallel_comm=true", *OVERLAP)
    for delay in ("experts.delay_wgrad=false", DELAY, "model.delay_wgrad_compute=true"):
        assert_same_curve(curve(2, tmp_path / delay.replace("=", "_"), *combined, delay), wanted)


def test_recompute_repeats_the_dropout(tmp_path):
    shared = ("model.hidden_dropout=0.2", "model.attention_dropout=0.2", "training.steps=3")
    recompute = ("granularity=full", "method=uniform", "num_layers=1")
    actual = curve(
        1, tmp_path / "recomputed", *shared, *(f"model.recompute_{x}" for x in recompute)
    )
    assert_same_curve(actual, curve(1, tmp_path / "kept", *shared))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(stock, tmp_path, precision):
    shared, wanted = stock()
    scale = ["optimizer.initial_loss_scale=1024"] * (precision == "fp16")
    actual = curve(1, tmp_path, *shared, f"model.{precision}=true", *scale)
    assert_same_curve(actual, wanted, tolerance=0.05)
