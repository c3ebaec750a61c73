"""A run goes on only from the weights, and with the tokenizer, that its config names."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from moe_plugin.errors import SettingError
from moe_plugin.training.checkpoint import folders, kept
from moe_plugin.training.config import load_config
from moe_plugin.training.weights.origin import completed
from tests.support.mishaps import ending_here
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve, checkpoint, files_in, read_metrics
from tests.training.checkpoint.test_old_runs import unpack

CONFIG = Path("finetune.yaml")
OTHER = "holds one that began from other weights, those of"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """A tiny Mixtral in `model`, its data and config, and a release's `run` of it at step 2."""
    unpack("format1-megatron0.16-finetune", tmp_path)
    monkeypatch.chdir(tmp_path)


def start(run, *overrides, steps=0, **options):
    """The error, if there is one. By default it takes no step."""
    settings = f"training.steps={steps}", "training.lr_decay_steps=4", *overrides
    return ending_here(run, *settings, config=CONFIG, **options)


def here(function, ranks=1):
    """Many starts share one launch of the ranks, which is why these tests assert there."""
    on_ranks(ranks, in_folder, Path.cwd(), function)


def in_folder(folder, function):
    os.chdir(folder)
    function()


def sibling(name, of="model"):
    """The same model but for its last number."""
    shutil.copytree(of, name)
    tensors = load_file(path := Path(name, "model.safetensors"))
    tensors["model.norm.weight"][-1] += 1
    save_file(tensors, path, {"format": "pt"})


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def switch_models():
    sibling("other")
    assert start("new") is None
    before = files_in("new")
    for name in ("other", "mistyped"):
        assert f"{OTHER} model;" in start("new", f"training.init_from={name}")
    os.rename("model", "moved")
    os.rename("other", "model")
    assert OTHER in start("new")
    assert files_in("new") == before

    shutil.rmtree("model")
    assert start("new") is None
    assert start("new", "training.init_from=null", steps=1) is None
    assert start("new", "training.init_from=moved", steps=2) is None
    shutil.rmtree("moved")
    assert start("new", "training.init_from=moved") is None


def test_another_model_is_refused_and_a_moved_or_deleted_one_is_not():
    here(switch_models)
    assert [line["step"] for line in read_metrics("new")] == [1, 2]


@pytest.mark.parametrize("name", ["model", "owner/model"])
def test_a_dry_run_too_refuses_another_architecture(monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: "model")
    Path("run", kept.FOLDER, kept.SOURCES).write_text('{"init_from": {"names": ["model"]}}')
    config = load_config(CONFIG, [f"training.init_from={name}"])
    edit_config("model", use_cache=False)
    assert completed(config)[0].model["moe_router_topk"] == 2
    edit_config("model", num_experts_per_tok=3)
    with pytest.raises(SettingError, match=OTHER):
        completed(config)


def switch_checkpoints():
    def load(run, step, source="run"):
        return start(run, f"training.load={checkpoint(source, step)}")

    assert start("run", steps=3) is None
    assert load("next", 2) is None
    assert f"{OTHER} {checkpoint('run', 2)};" in load("next", 3)
    os.rename("run", "moved")
    assert load("next", 2) is None
    assert load("next", 2, "moved") is None
    assert "began otherwise" in load("moved", 2, "next")
    assert "to go back, unset it" in load("moved", 2, "moved")
    assert load("moved", 3, "moved") is None


@pytest.mark.slow
def test_training_load_is_held_to_its_checkpoint_and_keeps_that_runs_balancing_loss():
    here(switch_checkpoints)
    assert load_config("next/config.yaml").model["moe_aux_loss_coeff"] == 0.5


def switch_the_load_of_a_released_run():
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("load: null", "load: gone/iter_0000001"))
    assert start("run", "training.load=gone/iter_0000001") is None
    shutil.copytree(checkpoint("run", 2), "gone/iter_0000002")
    assert OTHER in start("run", "training.load=gone/iter_0000002")


@pytest.mark.slow
def test_a_released_run_is_held_to_the_load_in_its_config():
    here(switch_the_load_of_a_released_run)


def follow_a_live_run():
    source = "training.init_from=run"
    assert start("new", source) is None
    assert start("run", steps=3) is None
    assert start("new", source) is None
    assert OTHER in start("new", f"training.init_from={checkpoint('run', 3)}")
    assert start("run", "training.keep_checkpoints=1", steps=4) is None
    assert start("new", source) is None
    shutil.rmtree("run")
    assert start("run", "training.seed=1", steps=2) is None
    assert OTHER in start("new", source)


@pytest.mark.slow
def test_a_source_run_may_train_on_but_not_be_replaced():
    here(follow_a_live_run)


def sum_shards_on_two_ranks():
    assert start("new", "training.init_from=sharded") is None
    assert start("new", "training.init_from=copy") is None
    assert OTHER in start("new", "training.init_from=other")


@pytest.mark.slow
def test_a_difference_in_the_shard_that_another_rank_sums():
    from tests.training.weights.support import publish

    publish("sharded")
    for name in ("copy", "other"):
        shutil.copytree("sharded", name)
    tensors = load_file(path := next(Path("other").glob("model-00002*")))
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, path, {"format": "pt"})
    here(sum_shards_on_two_ranks, ranks=2)


def resume_the_released_run():
    sibling("other")
    assert OTHER in start("run", "training.init_from=other")
    os.rename("model", "moved")
    Path("other/generation_config.json").write_text("{}")
    assert OTHER in start("run", "training.init_from=other")
    longer = "training.steps=5", "training.global_batch_size=4", "training.init_from=moved"
    assert ending_here("run", *longer, config=CONFIG) is None
    sibling("third", of="moved")
    assert OTHER in start("run", "training.init_from=third")


def test_a_released_run_keeps_its_source_its_balancing_loss_and_its_decay():
    here(resume_the_released_run)
    lines, unbroken = read_metrics("run"), read_metrics("unbroken")
    assert_same_curve(lines[:4], unbroken)
    assert [line["lr"] for line in lines] == pytest.approx([*(x["lr"] for x in unbroken), 1e-3])


def test_a_balancing_loss_that_is_turned_on_later_gets_the_sources_coefficient():
    balancing = "model.moe_router_load_balancing_type=aux_loss"
    wanted, _ = completed(load_config(CONFIG, [balancing, "training.output_dir=new"]))
    _, origin = completed(load_config(CONFIG, ["training.output_dir=new"]))
    assert origin.defaults["moe_aux_loss_coeff"] == 0
    Path("run", kept.FOLDER, kept.DEFAULTS).write_text(json.dumps(origin.defaults))
    actual, _ = completed(load_config(CONFIG, [balancing]))
    assert actual.model["moe_aux_loss_coeff"] == wanted.model["moe_aux_loss_coeff"] > 0


def continue_twice_and_damage_a_kept_file():
    config = Path("run/config.yaml")
    for source, run in (("run", "second"), ("second", "third")):
        load = f"training.load={checkpoint(source, 2)}", "training.init_from=null"
        assert ending_here(run, *load, "training.steps=0", config=config) is None
    shutil.copytree(checkpoint("third", 2), "copy")
    (checkpoint("third", 2) / kept.FOLDER / kept.DEFAULTS).write_text("{")
    message = ending_here("third", *load, config=config)
    assert "is damaged: origin.kept/defaults.json differs" in message


def test_a_checkpoint_carries_the_sources_files_through_loads_and_copies():
    here(continue_twice_and_damage_a_kept_file)
    for name in ("config.json", "generation_config.json"):
        assert (kept.find(Path("copy")) / name).read_bytes() == Path("model", name).read_bytes()


def prune_while_a_new_run_reads():
    from moe_plugin.training import loop

    def prune_and_build(*arguments):
        partial = folders.begin(Path("run/checkpoints"), 9)
        (partial / "metadata.json").touch()
        folders.commit(partial, 9, keep=1)
        return build(*arguments)

    build, loop.build_model = loop.build_model, prune_and_build
    for key in ("init_from", "load"):
        assert start(key, f"training.{key}={checkpoint('run', 2)}") is None


@pytest.mark.slow
def test_a_run_cannot_prune_the_checkpoint_that_another_is_starting_from():
    here(prune_while_a_new_run_reads)
    assert folders.whole_steps(Path("run/checkpoints")) == [2, 9]


def prepare_with(folder, letters):
    """Data of the same tokens, whatever the letters that the tokenizer spells them with."""
    from moe_plugin.training.data.documents import Document
    from moe_plugin.training.data.token_files import write_tokens
    from moe_plugin.training.data.tokenizer import DocumentTokenizer

    vocabulary = {token: index for index, token in enumerate([*letters, "<eos>"])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps({"added_tokens": [], "model": model}))
    documents = [Document(letters * 20, "a test")] * 10
    write_tokens(documents, DocumentTokenizer(folder), Path(f"{folder}_data"))


def mix_tokenizers():
    from moe_plugin.training import ranks
    from moe_plugin.training.checkpoint import read_header
    from moe_plugin.training.config.megatron_config import build_megatron_config
    from moe_plugin.training.validation import validate

    prepare_with("model", "abc")
    prepare_with("foreign", "cba")
    own, foreign = "data.blend=model_data", "data.blend=foreign_data"
    mismatch = "data.blend was prepared with the tokenizer foreign, but"
    assert f"{mismatch} model has the tokenizer model" in start("new", foreign)

    config, origin = completed(load_config(CONFIG, [foreign, "data.validation=0.5"]), "model")
    megatron = build_megatron_config(config)
    with ranks.model_parallel(megatron.transformer), pytest.raises(SettingError, match=mismatch):
        validate(config, megatron, origin)

    # With no tokenizer among its files, a run knows the one that its data was prepared with.
    os.remove("model/tokenizer.json")
    assert start("new", own) is None
    assert mismatch in start("new", foreign)
    assert mismatch in start("next", foreign, "training.init_from=new")
    load = f"training.load={checkpoint('new', 0)}"
    assert mismatch in start("next", foreign, load)
    assert start("next", load) is None  # The tokenizer of this data is unknown.
    record = read_header(checkpoint("next", 0)).settings["tokenizer"]
    assert (record["source"], record["end_token"], record["end_id"]) == ("model", "<eos>", 3)


def test_data_that_was_prepared_with_another_tokenizer_is_refused():
    here(mix_tokenizers)
