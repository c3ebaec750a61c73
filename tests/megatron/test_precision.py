"""FP8 by Megatron's settings and by the trainer's, on real ranks."""

import re

import pytest
import torch

from moe_plugin.errors import SettingError
from moe_plugin.megatron.precision import stays_unquantised
from tests.megatron.test_settings import build
from tests.support.cases import grads, main_grads, make_batch, stacked
from tests.support.fp8_cases import FROM_THE_RECIPE, assert_within, by_the_recipe
from tests.support.moe_layer import SETTINGS, moe_layer, with_ddp
from tests.support.ranks import on_ranks
from tests.support.training import (
    DELAY,
    EP,
    SHARDED,
    TINY,
    checkpoint,
    curve,
    train,
)

FP8 = "experts.fp8=blockwise"


@pytest.mark.parametrize(
    ("fields", "recipe"),
    [
        ({"fp8_recipe": "blockwise"}, None),
        ({"fp8": "e4m3", "fp8_recipe": "blockwise"}, "blockwise"),
        ({"fp8": "hybrid", "fp8_recipe": "blockwise"}, "blockwise_hybrid"),
        ({"fp8": "hybrid", "fp8_recipe": "delayed", "recipe": "blockwise"}, "blockwise"),
    ],
    ids=str,
)
def test_the_recipe_follows_the_settings(fields, recipe):
    experts = build(**fields)
    assert f"fp8={recipe!r}" in repr(experts)
    assert experts.backend_name == "torch"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fp8": "hybrid"}, "fp8_recipe='delayed' is not supported"),
        ({"fp8": "e4m3", "fp8_recipe": "custom"}, "fp8_recipe='custom' is not supported"),
        ({"fp4": "e2m1", "fp4_recipe": "custom"}, "fp4_recipe='custom' is not supported"),
        ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, "fp8='mxfp8' (te: Transformer Engine is not"),
        ({"fp4": "e2m1"}, "fp8='nvfp4' (te: Transformer Engine is not"),
        ({"recipe": "blockwise", "fp8_wgrad": False}, "fp8_wgrad=False is not supported"),
    ],
    ids=str,
)
def test_other_recipes_are_refused_by_name(fields, message):
    with pytest.raises(SettingError, match=re.escape(message)):
        build(**fields)


def test_scales_that_are_not_powers_of_two_are_refused_unless_the_plugin_has_the_recipe(
    monkeypatch,
):
    monkeypatch.setenv("NVTE_FP8_BLOCK_SCALING_FP32_SCALES", "1")
    megatrons = {"fp8": "e4m3", "fp8_recipe": "blockwise"}
    with pytest.raises(SettingError, match="cannot be honoured by the 'torch' backend"):
        build(**megatrons)
    assert "fp8='blockwise'" in repr(build(**megatrons, recipe="blockwise"))


def layers_in_fp8(**settings):
    """FP8 is set after Megatron's own checks, which demand Transformer Engine for it."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock

    from moe_plugin.megatron import with_fused_experts
    from moe_plugin.megatron.compat import Scope, apply_patches
    from moe_plugin.training import ranks

    config = TransformerConfig(**SETTINGS | settings)
    vars(config).update(fp8="e4m3", fp8_recipe="blockwise", first_last_layers_bf16=True)
    apply_patches(Scope.CRASHES)
    with ranks.model_parallel(config):
        ranks.seed_step(0, 0)
        spec = with_fused_experts(get_gpt_layer_local_spec(num_experts=4), delay_wgrad=True)
        layers = TransformerBlock(config, spec, post_layer_norm=False).layers
        assert [layer.mlp.router.layer_number for layer in layers] == [
            layer.layer_number for layer in layers
        ]
        return [layer.layer_number for layer in layers if "blockwise" in repr(layer.mlp.experts)]


def test_first_and_last_layers_stay_unquantised_across_pipeline_stages():
    settings = {"num_layers": 6, "pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32}
    assert on_ranks(2, layers_in_fp8, num_layers_at_end_in_bf16=2, **settings) == [[2, 3], [4]]


@pytest.mark.parametrize(
    ("marks", "recipe"),
    [
        ({"layer_number": 1, "is_mtp_layer": True, "keep_mtp_in_bf16": True}, None),
        ({"layer_number": 1}, None),
        ({"layer_number": 2}, "blockwise"),  # beyond the last, as in 0.16
        ({"layer_number": 1, "is_mtp_layer": True}, "blockwise"),
    ],
    ids=str,
)
def test_multi_token_prediction_layers_are_spared_only_by_their_own_setting(marks, recipe):
    config = build(first_last_layers_bf16=True, **marks).config
    place = marks["layer_number"], marks.get("is_mtp_layer", False)
    assert stays_unquantised(config, *place) == (recipe is None)


def run_in_a_node_of_the_1f1b_schedule(backend, recipe, **fields):
    """As under HybridEP, which hands the experts the node's own input."""
    from megatron.core.pipeline_parallel.utils import ScheduleNode

    fields |= {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"}
    fields |= {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True}
    experts = build(
        fp8="e4m3", fp8_recipe=recipe or "blockwise", hidden_size=128, backend=backend, **fields
    )
    experts._fp8 = recipe  # None in a layer that is spared
    batch = make_batch(experts, [5, 9])
    wanted = results_with_delay(experts, lambda: batch.forward(experts)[0].backward(batch.dy))
    node = ScheduleNode(
        lambda x: experts(x, batch.counts, batch.probs)[0],
        *(torch.cuda.Stream(), torch.cuda.Event()),
        free_input=True,
    )

    def through_the_node():
        node.forward(batch.x.detach().clone().requires_grad_())
        node.backward(batch.dy.clone())

    torch.testing.assert_close(
        results_with_delay(experts, through_the_node), wanted, rtol=0, atol=0
    )


def results_with_delay(experts, run):
    experts.zero_grad()
    run()
    experts.backward_dw()
    return grads(experts)


@pytest.mark.smoke
@pytest.mark.parametrize("recipe", [None, "blockwise"])
def test_the_1f1b_schedule_may_free_the_input_in_an_fp8_job(recipe):
    on_ranks(1, run_in_a_node_of_the_1f1b_schedule, "torch", recipe)


def test_fp4_param_is_accepted_and_its_cost_is_told_once():
    layers = [build(fp4_param=True, params_dtype=torch.bfloat16) for _ in range(3)]
    gib = 3 * 2 * 3 * 16 * 8 / 2**30
    with pytest.warns(UserWarning, match=f"fp4_param=True .* up to {1.5 * gib:.3g} GiB") as caught:
        [make_batch(layer, [1, 1]).forward(layer) for layer in layers * 2]
    assert len(caught) == 1


def step_twice_under_megatrons_optimizer():
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    plugin = {"fp8": "blockwise", "delay_wgrad": True}
    with moe_layer(plugin, params_dtype=torch.bfloat16, bf16=True) as layer:
        experts = layer.experts
        experts.recipe = "blockwise"
        experts.oracle_options = {"activation": "swiglu", "clamp": None, "offset": 0}
        ddp = with_ddp(experts, layer.config, overlap_grad_reduce=True, grad_reduce_in_fp32=True)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.3, bf16=True), [ddp])
        batches = [make_batch(experts, [3, 0, 25, 11], seed=rank) for rank in (0, 1)]
        for _ in range(2):
            ddp.zero_grad_buffer()
            steps = [by_the_recipe(experts, batch) for batch in batches]
            batch = batches[torch.distributed.get_rank()]
            batch.forward(ddp)[0].backward(batch.dy)
            experts.backward_dw()
            ddp.finish_grad_sync()
            wanted = {name: (steps[0][name] + steps[1][name]) / 2 for name in stacked(experts)}
            assert_within(FROM_THE_RECIPE, main_grads(experts), wanted)
            before = stacked(experts)["w1"].clone()
            optimizer.step()
            assert (stacked(experts)["w1"] - before).norm() > before.norm() / 10


def test_gradients_follow_the_weights_that_megatrons_optimizer_wrote():
    on_ranks(2, step_twice_under_megatrons_optimizer)


def losses(metrics):
    return [line["loss"] for line in metrics]


def test_recomputing_changes_no_bit(tmp_path):
    recompute = ("granularity=full", "method=uniform", "num_layers=1")
    common = (FP8, DELAY, "training.steps=2", "training.micro_batch_size=4")
    plain = curve(1, tmp_path / "plain", *common)
    again = curve(1, tmp_path / "again", *common, *(f"model.recompute_{r}" for r in recompute))
    assert losses(again) == losses(plain)


def test_megatrons_settings_in_a_yaml_reach_the_experts(tmp_path):
    def first_loss(name, *overrides):
        return losses(curve(1, tmp_path / name, "training.steps=1", *overrides))

    plain = first_loss("plain")
    assert first_loss("ours", FP8) != plain
    assert first_loss("spared", FP8, "model.first_last_layers_bf16=true") == plain  # both layers


@pytest.mark.slow
def test_checkpoints_pass_between_fp8_and_bf16(tmp_path):
    common = ("model.bf16=true", EP, DELAY, *SHARDED)
    wanted = losses(train(2, tmp_path / "bf16", *common, "training.steps=6"))
    for steps, precision in ((2, (FP8,)), (4, ()), (6, (FP8,))):
        metrics = train(2, tmp_path / "mixed", *common, *precision, f"training.steps={steps}")
        assert checkpoint(tmp_path / "mixed", steps).is_dir()
    assert losses(metrics) == pytest.approx(wanted, rel=2e-3)
    assert losses(metrics)[0] != wanted[0]


@pytest.mark.exhaustive
def test_the_tiny_model_ends_within_two_percent_of_bf16(tmp_path):
    """Both go on from one checkpoint. Until the routing settles, any rounding sends a run another
    way, and its final loss by some percent; docs/fp8.md compares whole runs over several seeds."""
    from moe_plugin.training.config import load_config

    tiny = load_config(TINY, [])
    whole = (
        f"data.sequence_length={tiny.data.sequence_length}",
        f"training.micro_batch_size={tiny.training.micro_batch_size}",
        f"training.global_batch_size={tiny.training.global_batch_size}",
        "model.bf16=true",
    )
    bf16 = losses(train(1, tmp_path / "bf16", *whole, "training.save_interval=150"))
    halfway = f"training.load={checkpoint(tmp_path / 'bf16', 150)}"
    fp8 = losses(train(1, tmp_path / "fp8", *whole, FP8, halfway))
    assert fp8[-1] != bf16[-1] < 0.9 * bf16[149]
    assert fp8[-20:] == pytest.approx(bf16[-20:], rel=0.02)
