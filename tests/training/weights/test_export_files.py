"""An export's config, tokenizer and generation config are the source's, but for what changed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from moe_plugin.errors import SettingError
from moe_plugin.training.data.tokenizer import tokenizer_fingerprint
from moe_plugin.training.weights import families
from moe_plugin.training.weights.architecture import differences
from moe_plugin.training.weights.export_config import exported_config
from moe_plugin.training.weights.export_tokenizer import export_tokenizer
from moe_plugin.training.weights.published import read_config
from tests.support.families import FAMILIES, tiny_config
from tests.support.training import checkpoint, train
from tests.training.weights.support import (
    command,
    export,
    load,
    publish,
    save_tokenizer,
    start,
)

TRANSFORMERS_4 = os.environ.get("MOE_PLUGIN_TEST_TRANSFORMERS_4")
GENERATION = {"eos_token_id": [1, 2], "do_sample": True, "temperature": 0.6}
YARN = {"position_embedding_type": "yarn", "yarn_rotary_scaling_factor": 4.0}
YARN |= {"yarn_original_max_position_embeddings": 32768}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_text())


def write_as_transformers_4(family, folder="in", **changes):
    """Returns the config, in the keys that the models on the Hub have."""
    config = tiny_config(family).to_diff_dict()
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": "float32"}
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["architectures"] = [families.FAMILIES[family].model_class]
    if family == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config | changes))
    return config | changes


def exported(dtype=torch.float32, length=16, source="in", **changes):
    """The config for the model in `in`, once training has made these changes to it."""
    model = read_config(Path("in"))[1] | changes
    config = exported_config(
        families.family_of(model), model, dtype, length, Path(source, "config.json")
    )
    Path("out").mkdir(exist_ok=True)
    Path("out/config.json").write_text(json.dumps(config))
    assert differences(read_config(Path("out"))[1], model) == {}
    return config


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mixtral", {"router_aux_loss_coef": 0.02, "attention_dropout": 0.1, "use_cache": False}),
        ("qwen3_moe", {"rope_theta": 1e6, "decoder_sparse_step": 2, "max_window_layers": 48}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 64}),
        ("deepseek_v3", {"topk_group": 2, "seq_aux": True, "num_nextn_predict_layers": 0}),
    ],
    ids=str,
)
def test_a_config_that_training_did_not_change_is_the_sources(family, keys):
    written = write_as_transformers_4(family, **keys)
    assert exported() == written


@pytest.mark.parametrize("source", ["in", "trained from scratch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_keys_that_transformers_4_reads_are_added(family, source):
    old = write_as_transformers_4(family, "old")
    tiny_config(family).save_pretrained("in")
    config = exported(source=source)
    for key in old.keys() & {"rope_theta", "num_experts", "num_local_experts", "torch_dtype"}:
        assert config[key] == old[key]
    assert (config["rope_scaling"] or {}).items() >= (old["rope_scaling"] or {}).items()
    assert bool(config["rope_scaling"]) == bool(old["rope_scaling"])


def test_what_training_changed_is_changed_under_every_spelling():
    quantised = {"quantization_config": {"quant_method": "mxfp4"}}
    written = write_as_transformers_4("gpt_oss", experts_per_token=2, **quantised)
    del written["quantization_config"]
    changed = {"experts_per_token": 3, "num_experts_per_tok": 3, "torch_dtype": "bfloat16"}
    assert exported(torch.bfloat16, moe_router_topk=3) == written | changed
    assert exported(position_embedding_type="rope")["rope_scaling"] is None


def test_the_context_grows_with_training_and_never_shrinks():
    written = write_as_transformers_4("qwen3_moe", max_position_embeddings=32768)
    assert exported(length=65536) == written | {"max_position_embeddings": 65536}
    stretched = exported(**YARN)
    assert stretched["max_position_embeddings"] == 131072
    assert stretched["rope_scaling"]["factor"] == 4
    # Here YaRN's original length follows max_position_embeddings, and must stay as it was.
    write_as_transformers_4("qwen3_moe", rope_scaling={"rope_type": "yarn", "factor": 2.0})
    assert exported(length=65536)["rope_scaling"]["original_max_position_embeddings"] == 32768


def test_the_config_promises_nothing_that_the_export_lacks():
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    write_as_transformers_4("deepseek_v3", num_nextn_predict_layers=1, auto_map=code)
    assert exported()["num_nextn_predict_layers"] == 0
    assert "auto_map" not in exported()
    Path("in/modeling_deepseek.py").touch()
    assert exported()["auto_map"] == code


def record_of(folder, end_token=".", end_id=1):
    fingerprint = tokenizer_fingerprint(folder)
    return {"fingerprint": fingerprint, "source": folder, "end_token": end_token, "end_id": end_id}


def tokenizer_exported(name, data):
    """Returns the config's token ids. `out` starts with the files of a source."""
    save_tokenizer("out", chat_template="{{ messages }}")
    Path("out/generation_config.json").write_text(json.dumps(GENERATION))
    export_tokenizer(Path("out"), name, data, config := {"eos_token_id": 1}, vocab_size=7)
    return config


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("other", "same", r"--tokenizer other is not the one .* prepared with \(same\)"),
        (None, "other", r"The source's tokenizer is not the one .* prepared with \(other\)"),
        ("other", None, "gives tokens other ids than the tokenizer of the model"),
        ("larger", None, r"has the token id 7, but model\.vocab_size=7"),
    ],
)
def test_a_tokenizer_that_the_model_was_not_trained_with_is_refused(name, data, message):
    for folder, words in (("same", "_.abcd"), ("other", "_.dcba"), ("larger", "_.abcdef")):
        save_tokenizer(folder, words)
    with pytest.raises(SettingError, match=message):
        tokenizer_exported(name, record_of(data) if data else {})


def test_a_bare_tokenizer_file_loses_nothing_and_the_datas_end_token_stops_generation():
    save_tokenizer("same")
    Path("bare").mkdir()
    shutil.copy("same/tokenizer.json", "bare")
    config = tokenizer_exported("bare/tokenizer.json", record_of("same", "d", 5))
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.eos_token, tokenizer.chat_template) == (".", "{{ messages }}")
    assert read("out/generation_config.json") == GENERATION | {"eos_token_id": [1, 2, 5]}
    assert config == {"eos_token_id": 1}


def test_the_sources_token_ids_go_with_its_tokenizer():
    save_tokenizer("other", "_abc.d")
    config = tokenizer_exported("other", record_of("other", ".", 4))
    assert config["eos_token_id"] == 4
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == 4
    assert read("out/generation_config.json")["temperature"] == 0.6


def test_the_sources_files_reach_the_export_through_a_link_and_a_loaded_run(tmp_path):
    publish("in")
    save_tokenizer("in")
    Path("in/generation_config.json").write_text(json.dumps(GENERATION))
    written = write_as_transformers_4("qwen3_moe", max_position_embeddings=32768)
    start(1, tmp_path / "first", tmp_path / "in")
    loading = f"training.load={checkpoint(tmp_path / 'first', 1)}", "training.init_from=null"
    train(1, tmp_path / "second", *loading, config=tmp_path / "first" / "config.yaml")
    Path("link").symlink_to(checkpoint(tmp_path / "second", 1))

    out = export(tmp_path / "link", tmp_path / "out")
    assert read(out / "config.json") == written
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == Path("in", name).read_bytes()
    named = export(tmp_path / "link", tmp_path / "named", "--tokenizer", tmp_path / "in")
    assert read(named / "generation_config.json") == GENERATION


@pytest.mark.slow
def test_the_export_knows_the_tokenizer_that_prepared_the_data(tmp_path):
    save_tokenizer("words")
    save_tokenizer("other", "_.dcba")
    Path("corpus.txt").write_text("a b c d " * 400)
    flags = "--tokenizer", tmp_path / "words", "--end-token", "d", "--output", tmp_path / "tokens"
    assert command("prepare", tmp_path / "corpus.txt", *flags)[0] == 0
    data = f"data.blend={tmp_path / 'tokens'}"
    train(1, run := tmp_path / "run", data, "training.steps=0", "model.add_bias_linear=false")
    status, said = command(
        "export", run, "--output", tmp_path / "out", "--tokenizer", tmp_path / "other"
    )
    assert (status, "is not the one that the run's data" in said) == (2, True)
    model = load(export(run, tmp_path / "out", "--tokenizer", tmp_path / "words"))
    assert model.generation_config.eos_token_id == [1, 5]


READ_WITH_TRANSFORMERS_4 = """
import sys, torch, transformers
from transformers import AutoModelForCausalLM
assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    ids = transformers.AutoTokenizer.from_pretrained(folder)("a b c d . " * 8)["input_ids"]
    torch.save((ids, model(torch.tensor([ids])).logits), f"{folder}/logits.pt")
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(not TRANSFORMERS_4, reason="needs MOE_PLUGIN_TEST_TRANSFORMERS_4, its folder")
def test_transformers_4_gives_an_export_the_sources_logits(tmp_path):
    save_tokenizer("words", extra_special_tokens=["d"])
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    models = {}
    for family, changes in ((f, c) for f in FAMILIES for c in ({}, plain)):
        place = tmp_path / f"{family}-{len(changes)}"
        model = publish(place / "in", family, **changes)
        start(1, place / "run", place / "in", "training.steps=0")
        models[export(place / "run", place / "out", "--tokenizer", tmp_path / "words")] = model
    reader = [sys.executable, "-c", READ_WITH_TRANSFORMERS_4, *models]
    subprocess.run(reader, env=os.environ | {"PYTHONPATH": TRANSFORMERS_4}, check=True)
    for folder, model in models.items():
        ids, logits = torch.load(folder / "logits.pt")
        assert ids == [2, 3, 4, 5, 1] * 8
        torch.testing.assert_close(logits, model(torch.tensor([ids])).logits, atol=1e-4, rtol=0)
