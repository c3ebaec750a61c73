"""`moe-plugin export`."""

import os
import re
from unittest import mock

import pytest
import torch
import transformers

from moe_plugin.errors import SettingError
from moe_plugin.training.config import load_config
from moe_plugin.training.weights import export as exporting
from moe_plugin.training.weights import families, origin
from tests.support.families import loss_of
from tests.support.ranks import on_ranks
from tests.support.training import TINY, checkpoint, files_in, made_once, read_metrics, train
from tests.training.checkpoint.test_old_runs import unpack
from tests.training.weights.support import (
    command,
    command_here,
    export,
    load,
    publish,
    save_tokenizer,
    start,
    tensors_in,
)


@pytest.fixture
def run(tmp_path_factory):
    def make(folder):
        train(1, folder, "training.steps=0", "model.add_bias_linear=false")

    return made_once(tmp_path_factory, "a run to export", make)


def test_a_run_of_the_first_release(tmp_path):
    unpack("format1-megatron0.16-mixtral", tmp_path)
    save_tokenizer(tmp_path / "words")
    model = load(export(tmp_path / "run", tmp_path / "out", "--tokenizer", tmp_path / "words"))
    batch = torch.load(tmp_path / "third-batch.pt")
    wanted = read_metrics(tmp_path / "unbroken")[2]["loss"]
    assert loss_of(model, batch["tokens"], batch["labels"]) == pytest.approx(wanted, abs=1e-5)
    assert type(model).__name__ == "MixtralForCausalLM"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token_id == 1
    assert model.config.eos_token_id == 1


@pytest.mark.parametrize("name", ["format1-megatron0.16", "format1-megatron0.16-without-sums"])
def test_a_model_that_no_family_has_is_refused_by_its_setting(tmp_path, name):
    unpack(name, tmp_path)
    status, said = command("export", tmp_path / "run", "--output", tmp_path / "out")
    assert status == 2
    assert "model.add_bias_linear is True, and mixtral needs False" in said
    assert not [*tmp_path.glob("out*")]


@pytest.mark.parametrize(
    ("recipe", "changes", "outcome"),
    [
        ("small", (), "qwen3_moe|mixtral"),
        ("olmoe-1b-7b", (), "qwen3_moe"),
        ("gpt-oss-20b", (), "gpt_oss"),
        ("deepseek-v3", (), "deepseek_v3"),
        ("deepseek-v3", ("moe_router_group_topk=2",), "moe_router_group_topk is 2"),
        ("deepseek-v3", ("layernorm_epsilon=1e-5",), "attention_latent_norm_epsilon is 1e-05"),
        ("mixtral-8x7b", ("normalization=LayerNorm",), "normalization is LayerNorm"),
        ("mixtral-8x7b", ("rotary_percent=0.5",), "rotary_percent is 0.5"),
        ("mixtral-8x7b", ("window_size=[7,0]", "window_attn_skip_freq=2"), "window_attn_skip_freq"),
        ("gpt-oss-20b", ("yarn_mscale=0.5",), "yarn_mscale is 0.5"),
    ],
    ids=str,
)
def test_which_family_expresses_a_model(recipe, changes, outcome):
    model = origin._typed(load_config(recipe, [f"model.{each}" for each in changes]).model)
    try:
        found = families.family_of(model).name
    except SettingError as error:
        found = str(error)
    assert re.fullmatch(outcome, found) or (found.startswith("None of") and outcome in found)


@pytest.mark.parametrize(
    ("key", "value"),
    [("moe_router_load_balancing_type", "sinkhorn"), ("moe_router_force_biased", 0.5)],
)
def test_routing_that_transformers_lacks_is_refused(run, tmp_path, key, value):
    model_of_run, written = exporting.model_of_run, {key: value}
    with (
        mock.patch.object(exporting, "model_of_run", lambda *of: (model_of_run(*of)[0], written)),
        pytest.raises(SettingError, match=f"routes as model.{key}={value}"),
    ):
        exporting.export(run, tmp_path / "out", None, 10**9)


def test_a_folder_is_never_replaced(run, tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(SettingError, match="out exists; remove it"):
        exporting.export(run, tmp_path / "out", None, 10**9)


@pytest.mark.parametrize("mishap", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_nothing_is_left_half_written(run, tmp_path, mishap):
    save, before = exporting.safetensors.torch.save_file, files_in(run)

    def fail_at_the_second(tensors, path, metadata):
        if path.name != "0":
            raise mishap
        save(tensors, path, metadata)

    with (
        mock.patch("safetensors.torch.save_file", fail_at_the_second),
        pytest.raises((KeyboardInterrupt, exporting.RunError), match=r"^$|No space left"),
    ):
        exporting.export(run, tmp_path / "out", None, 10**5)
    assert not os.listdir(tmp_path)
    assert files_in(run) == before


def test_it_reads_no_further_than_one_shard_ahead(run, tmp_path, capsys):
    read, save, held = exporting.Saved.read, exporting.safetensors.torch.save_file, [0]

    def reading(source, address):
        held.append(held[-1] + (tensor := read(source, address)).nbytes)
        return tensor

    def saving(tensors, *arguments):
        held.append(held[-1] - sum(tensor.nbytes for tensor in tensors.values()))
        save(tensors, *arguments)

    with (
        mock.patch.object(exporting.Saved, "read", reading),
        mock.patch("safetensors.torch.save_file", saving),
    ):
        exporting.export(run, tmp_path / "out", None, 10**5)
    sizes = [tensor.nbytes for tensor in tensors_in(tmp_path / "out").values()]
    assert max(held) <= 10**5 + max(sizes) < sum(sizes) / 5
    assert "exporting: 100%" in capsys.readouterr().err


def test_a_live_run_does_not_prune_the_checkpoint_that_is_being_exported(tmp_path):
    settings = ("model.add_bias_linear=false", "training.keep_checkpoints=1")
    settings += ("training.lr_decay_steps=9", "training.lr_warmup_steps=0")
    train(1, run := tmp_path / "run", *settings, "training.steps=1")
    write = exporting._write_shards

    def train_on_and_write(*arguments):
        train(1, run, *settings, "training.steps=2")
        write(*arguments)

    with mock.patch.object(exporting, "_write_shards", train_on_and_write):
        assert exporting.export(run, tmp_path / "out", None, 10**9)[0] == checkpoint(run, 1)
    assert checkpoint(run, 2).exists()
    load(tmp_path / "out")


def test_a_damaged_checkpoint_is_refused(tmp_path):
    unpack("format1-megatron0.16-mixtral", tmp_path)
    with next(checkpoint(tmp_path / "run", 2).glob("*.distcp")).open("r+b") as shard:
        shard.seek(3000)
        shard.write(b"damage")
    with pytest.raises(exporting.RunError, match="differs from what was saved"):
        exporting.export(tmp_path / "run", tmp_path / "out", None, 10**9)


def test_validating_a_checkpoint_gives_the_runs_own_figure_and_changes_nothing(tmp_path):
    publish(tmp_path / "in", "gpt_oss")
    settings = ("data.validation=0.1", "training.eval_batches=2", "training.eval_interval=1")
    steps = start(
        1,
        run := tmp_path / "run",
        tmp_path / "in",
        *settings,
        "training.steps=2",
        "training.save_interval=1",
    )
    before = files_in(run)
    [(status, said)] = on_ranks(
        1, command_here, "train", run / "config.yaml", "--validate", checkpoint(run, 1)
    )
    assert status == 0, said
    assert f"iter_0000001 is {steps[0][0]['validation_loss']:.6f}." in said
    assert files_in(run) == before
    [(status, said)] = on_ranks(1, command_here, "train", TINY, "--validate", tmp_path / "in")
    assert (status, "contradicts the weights" in said) == (2, True)
