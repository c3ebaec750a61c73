"""The recipes have their published sizes, fit the GPUs that they name, and train."""

import math

import pytest

from moe_plugin import GroupedMLP
from moe_plugin.training.config import load_config
from moe_plugin.training.config.recipes import recipes
from tests.support import exhaustive
from tests.support.planning import bytes_without_te, plan_here
from tests.support.ranks import on_ranks
from tests.support.training import checkpoint, read_metrics

# The ranks that each file names, and the GiB of each.
HARDWARE = {
    "small": (1, 24),
    "olmoe-1b-7b": (8, 80),
    "qwen3-30b-a3b": (16, 80),
    "mixtral-8x7b": (32, 80),
    "gpt-oss-20b": (16, 80),
    "deepseek-v3": (512, 80),
}


def sizes_here():
    plans = {name: plan_here(name) for name in HARDWARE}
    return {name: (plan.parameters, plan.ranks, plan.stages) for name, plan in plans.items()}


@pytest.fixture(scope="module")
def sizes():
    return on_ranks(1, sizes_here)[0]


def test_no_recipe_is_left_out():
    assert {*recipes()} == {*HARDWARE, "base", "finetune", "tiny"}


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("olmoe-1b-7b", "6.9", "1.3"),  # the README of allenai/OLMoE
        ("qwen3-30b-a3b", "30.5", "3.3"),  # its model card
        ("mixtral-8x7b", "46.7", "12.9"),  # Mistral's announcement
        ("gpt-oss-20b", "21", "3.6"),  # the README of openai/gpt-oss
        ("deepseek-v3", "671", "37"),  # its paper
    ],
)
def test_published_billions(sizes, name, total, active):
    counts = sizes[name][0]
    used = counts.active - (counts.embedding if name == "gpt-oss-20b" else 0)  # as OpenAI counts
    for count, published in ((counts.total, total), (used, active)):
        scale = 10 ** len(published.partition(".")[2])
        digits = count / 1e9 * scale
        assert round(float(published) * scale) in (round(digits), math.floor(digits))  # Qwen cuts


@pytest.mark.parametrize("name", HARDWARE)
def test_a_recipe_leaves_a_quarter_of_its_gpus_free(sizes, name):
    _, ranks, stages = sizes[name]
    assert ranks == HARDWARE[name][0]
    assert f"for {ranks if ranks > 1 else 'one'} GPU" in recipes()[name].read_text()
    assert bytes_without_te(stages) < 0.75 * HARDWARE[name][1] * 2**30


def scaled_down(name):
    """Smaller in every size. Whatever a recipe splits, it still splits in two."""
    model = load_config(name).model
    sizes = {
        "vocab_size": 256,
        "num_layers": 3 if "moe_layer_freq" in model else 2,
        "hidden_size": 128,
        "num_attention_heads": 4,
        "num_query_groups": 4 if "v_head_dim" in model else 2,
        "v_head_dim": 16,
        "kv_channels": 16,
        "ffn_hidden_size": 128,
        "num_moe_experts": 16,
        "moe_ffn_hidden_size": 128,
        "moe_shared_expert_intermediate_size": 128,
        "moe_layer_freq": [0, 1, 1],
        "window_size": [7, 0],
        "expert_model_parallel_size": 2,
        "pipeline_model_parallel_size": 2,
        "num_layers_in_last_pipeline_stage": 1,
    }
    return [
        *(f"model.{key}={size}" for key, size in sizes.items() if key in model),
        "optimizer.lr=3e-3",  # so that one step shows in the loss
        "data.blend=sample-text",
        "data.sequence_length=16",
        "training.micro_batch_size=1",
        "training.global_batch_size=4",
        "training.steps=2",
        "training.lr_warmup_steps=0",
        "training.eval_interval=2",
        "training.eval_batches=1",
    ]


def train_recipe_here(name, *overrides):
    from moe_plugin.training import ranks
    from moe_plugin.training.config.megatron_config import build_megatron_config
    from moe_plugin.training.loop import Run

    config = load_config(name, overrides)
    megatron = build_megatron_config(config)
    with ranks.model_parallel(megatron.transformer):
        (run := Run(config, megatron)).finish()
    return {module._fp8 for module in run.model[0].modules() if isinstance(module, GroupedMLP)}


# CI trains those that do what no other test does.
UNUSUAL = ("deepseek-v3",)


@pytest.mark.parametrize("name", [n if n in UNUSUAL else exhaustive(n) for n in HARDWARE])
@pytest.mark.slow
def test_two_steps_scaled_down(tmp_path, name):
    overrides = scaled_down(name)
    ranks = 2 ** sum("_parallel_size" in override for override in overrides)
    fp8 = on_ranks(ranks, train_recipe_here, name, *overrides, f"training.output_dir={tmp_path}")
    assert fp8 == [{"blockwise" if name.startswith("deepseek") else None}] * ranks
    first, second = read_metrics(tmp_path)
    assert first["loss"] == pytest.approx(math.log(256), abs=0.2)
    assert second["loss"] < first["loss"]
    assert checkpoint(tmp_path, 2).is_dir()
