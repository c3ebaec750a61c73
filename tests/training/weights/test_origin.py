"""`training.init_from`: where weights may come from, and what is refused."""

import argparse
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from moe_plugin.errors import SettingError
from moe_plugin.training.config import load_config
from moe_plugin.training.weights import origin
from moe_plugin.training.weights.tensors import Address
from tests.support.families import loss_of
from tests.support.planning import plan_here
from tests.support.ranks import on_ranks
from tests.support.training import EP, PP, TINY, TP, checkpoint, read_metrics, train
from tests.training.weights.support import (
    CONFIG,
    export,
    load,
    publish,
    refusal,
    start,
)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def completed(*overrides, source="in", config=CONFIG):
    return origin.completed(load_config(config, [f"training.init_from={source}", *overrides]))


@pytest.mark.slow
def test_a_resumed_run_needs_no_source_and_goes_on_as_an_unbroken_one(tmp_path):
    publish("in")
    source, schedule = tmp_path / "in", "training.lr_decay_steps=3"
    unbroken = start(1, tmp_path / "unbroken", source, schedule, "training.steps=3")
    start(1, tmp_path / "run", source, schedule)
    shutil.rmtree(source)
    resumed = start(1, tmp_path / "run", source, schedule, "training.steps=3")
    assert [line["loss"] for line, *_ in resumed] == [line["loss"] for line, *_ in unbroken[1:]]


def test_a_run_of_ours_gives_its_weights_to_a_new_one_at_step_0(tmp_path):
    old = tmp_path / "old"
    train(1, old, "training.steps=2", "model.add_bias_linear=false")
    [(line, *batch)] = start(2, tmp_path / "run", old, *TP, "training.seed=5")
    assert line["step"] == 1
    assert line["loss"] == pytest.approx(
        loss_of(load(export(old, tmp_path / "out")), *batch), abs=1e-5
    )
    assert "began otherwise" in refusal(
        old, tmp_path / "run", "model.add_bias_linear=false", config=TINY
    )


def save_as_megatron_lm(folder, source, arguments):
    """With Megatron's own experts, the keys of TE's spec, and no word of this trainer."""
    from megatron.core import dist_checkpointing

    from moe_plugin.training import ranks
    from moe_plugin.training.config.megatron_config import build_megatron_config
    from moe_plugin.training.model import build_chunks

    config, found = completed("experts.backend=megatron", EP, source=source)
    megatron = build_megatron_config(config)
    with ranks.model_parallel(megatron.transformer):
        ranks.seed_step(0, 0)
        [model] = build_chunks(config, megatron)
        found.open().fill([model])
        for layer in model.decoder.layers:
            layer.submodules_config.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        state = {"model": model.sharded_state_dict(), "args": argparse.Namespace(**arguments)}
        (folder / "release").mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state, str(folder / "release"))
    (folder / "latest_checkpointed_iteration.txt").write_text("release\n")
    return [f"model.{key}={json.dumps(value)}" for key, value in found.defaults.items()]


@pytest.mark.smoke
@pytest.mark.slow
def test_megatron_lms_checkpoint(tmp_path):
    model, theirs, run = publish("in"), tmp_path / "theirs", tmp_path / "run"
    arguments = {"swiglu": True, "moe_router_topk": 2, "rotary_base": 10000, "vocab_size": None}
    section, _ = on_ranks(2, save_as_megatron_lm, theirs, tmp_path / "in", arguments)
    for change, message in (
        ("model.moe_router_topk=3", "model.moe_router_topk is 3 in the config, and 2 there"),
        ("model.moe_ffn_hidden_size=8", "as (32, 32), but in this model it is (16, 32)"),
        ("model.num_layers=1", "of layer 1, which this model has no place for"),
        ("model.num_moe_experts=8", "router.weight of layer 0 as (4, 32)"),
        ("model.add_qkv_bias=true", "lacks self_attention.linear_qkv.bias of layer 0"),
    ):
        assert message in refusal(run, theirs, *section, change)
    assert "describe the whole model" in refusal(run, theirs)
    [(line, *batch)] = start(2, run, theirs, *section, PP)
    assert line["loss"] == pytest.approx(loss_of(model, *batch), abs=1e-5)
    assert checkpoint(run, 1).is_dir()
    assert len(read_metrics(run)) == 1


def test_a_name_on_the_hub_is_fetched_in_two_parts(tmp_path, monkeypatch):
    publish("in")
    asked = []

    def download(name, allow_patterns):
        asked.append((name, any("safetensors" in each for each in allow_patterns)))
        return str(tmp_path / "in")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    config, found = completed(source="owner/model-1.5")
    assert config.model["num_moe_experts"] == 4
    assert Address("output_layer.weight") in found.open().addresses
    assert asked == [("owner/model-1.5", False), ("owner/model-1.5", True)]


def test_a_dry_run_needs_only_the_config(tmp_path):
    model = publish("in", "deepseek_v3")
    for shard in Path("in").glob("model*"):
        shard.unlink()
    [plan] = on_ranks(1, plan_here, CONFIG, f"training.init_from={tmp_path / 'in'}")
    assert plan.parameters.total == model.num_parameters()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hidden_size=48", "model.hidden_size is 48 in the config, and 32 there"),
        ("model.rotary_base=5", "model.rotary_base is 5 in the config, and 10000 there"),
        ("model.activation_func=gelu", "is 'gelu' in the config, and 'silu' there"),
        ("model.moe_shared_expert_intermediate_size=8", "is 8 in the config, and None there"),
    ],
)
def test_a_key_that_contradicts_the_weights(override, message):
    publish("in")
    with pytest.raises(SettingError, match=message):
        completed(override)


def test_megatrons_own_experts_cannot_take_the_rows_interleaved():
    with pytest.raises(SettingError, match="interleave_size=8 cannot take weights from elsewhere"):
        completed("experts.backend=megatron", "model.moe_mlp_glu_interleave_size=8")


def test_keys_that_agree_and_habits_may_be_set():
    publish("in", dtype=torch.bfloat16)
    assert completed()[0].model["params_dtype"] == "bfloat16"
    agreeing = ("model.moe_layer_freq=[1,1]", "model.activation_func=SiLU", "model.hidden_size=32")
    habits = ("optimizer.fp16=true", "model.moe_router_load_balancing_type=none")
    assert not {"params_dtype", "moe_aux_loss_coeff"} & {*completed(*agreeing, *habits)[0].model}


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: os.remove("in/config.json"), "in holds no config.json and no checkpoint"),
        (lambda: shutil.rmtree("in"), "in is not a folder"),
    ],
)
def test_a_folder_that_is_not_whole(harm, message):
    publish("in")
    harm()
    with pytest.raises(SettingError, match=message):
        completed()


# What differs from transformers' defaults in each model's config.json on the Hub.
PUBLISHED = {
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "mixtral-8x7b": {"model_type": "mixtral"},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_experts": 128}
    | {"head_dim": 128, "norm_topk_prob": True, "rope_theta": 1e6, "rope_scaling": None},
    "deepseek-v3": {"model_type": "deepseek_v3", "max_position_embeddings": 163840}
    | {
        "rope_theta": 10000,
        "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_recipe_is_the_published_architecture(recipe):
    Path("in").mkdir()
    Path("in/config.json").write_text(json.dumps(PUBLISHED[recipe]))
    _, found = completed(config=recipe)
    written = origin._typed(load_config(recipe).model)
    assert origin.differences(written, origin._typed(found.defaults)) == {}
