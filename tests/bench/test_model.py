"""Every way to name a MODEL. The Hub is a server on loopback."""

import dataclasses
import hashlib
import http.server
import json
import shutil
import threading
from unittest import mock

import pytest
import torch

from moe_plugin.bench.model import ModelChoice, read_model
from moe_plugin.bench.shapes import Shape
from moe_plugin.errors import SettingError
from tests.support.families import tiny_config
from tests.support.ranks import on_ranks

QWEN = Shape(32, 16, num_experts=4, rows=4096 * 2)


@pytest.fixture
def folder(tmp_path):
    tiny_config("qwen3_moe").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def hub(folder, tmp_path):
    """Has `some/model`. Yields the paths that were asked for."""
    content, asked = (folder / "config.json").read_bytes(), []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(200 if self.path.startswith("/some/model/") else 404)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        with mock.patch.multiple(
            "huggingface_hub.constants",
            ENDPOINT=address,
            HUGGINGFACE_CO_URL_TEMPLATE=address + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_TELEMETRY=True,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        ):
            yield asked
        server.shutdown()


def test_a_folder_its_config_and_its_name_on_the_hub_are_one_model(folder, hub):
    renamed = shutil.copy(folder / "config.json", folder / "MODEL.JSON")
    for name in (folder, folder / "config.json", renamed, "some/model"):
        model = read_model(ModelChoice(str(name)))
        assert (model.layer, model.top_k, model.layers) == (QWEN, 2, 2)
        assert (model.dtype, type(model.experts).__name__) == (torch.bfloat16, "Qwen3MoeExperts")
    assert {path.rpartition("/")[2] for path in hub} == {"config.json"}
    with pytest.raises(SettingError, match="other/model is no file or folder here, and the Hug"):
        read_model(ModelChoice("other/model"))


def test_dense_layers_are_not_counted_and_quantised_weights_do_not_matter(tmp_path):
    config = tiny_config("deepseek_v3", num_hidden_layers=3, dtype="float16")
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.auto_map = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    config.save_pretrained(tmp_path)
    model = read_model(ModelChoice(str(tmp_path)))
    assert (model.layers, model.layer.num_experts, model.dtype) == (2, 8, torch.float16)


def shares(*choices):
    models = [read_model(choice) for choice in choices]
    return [(*model.share(), model.layers, model.dtype) for model in models]


def test_training_configs(folder, tmp_path):
    (as_json := tmp_path / "run.json").write_text(json.dumps({"base": "tiny"}))
    split, fine_tuned, plain = on_ranks(
        1,
        shares,
        ModelChoice("tiny", ("model.expert_model_parallel_size=4", "model.bf16=true")),
        ModelChoice("finetune", (f"training.init_from={folder}",)),
        ModelChoice(str(as_json), ("model.moe_layer_freq=2",), tokens=10),
    )[0]
    assert split == (Shape(64, 64, 2, rows=8 * 64 * 2, bias=True), 1, 2, torch.bfloat16)
    assert fine_tuned == (QWEN, 2, 2, torch.float32)
    assert plain == (Shape(64, 64, 8, rows=20, bias=True), 2, 1, torch.float32)


@pytest.mark.parametrize(
    ("ep", "ranks", "experts", "top_k"), [(None, 2, 2, 2), (2, 1, 2, 1), (4, 2, 1, 1)]
)
def test_a_rank_gets_as_many_rows_as_it_sends(folder, ep, ranks, experts, top_k):
    share = read_model(ModelChoice(str(folder), ep=ep), ranks).share(ranks)
    assert share == (dataclasses.replace(QWEN, num_experts=experts), top_k)


@pytest.mark.parametrize(
    ("options", "ranks", "message"),
    [
        ({"ep": 3}, 1, "--ep 3 must divide the 4 experts .* one of 1, 2, 4"),
        ({"ep": 1}, 2, "one of 2, 4"),
        ({}, 3, "3 ranks cannot share the 4 experts"),
        ({"overrides": ("model.bf16=true",)}, 1, "model.bf16=true is for a training config"),
    ],
)
def test_options_that_do_not_suit_the_model(folder, options, ranks, message):
    with pytest.raises(SettingError, match=message):
        read_model(ModelChoice(str(folder), **options), ranks)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds no config.json"),
        ("{", "not a valid JSON"),
        ('{"model_type": "gpt2", "n_layer": 1}', "a gpt2 model with no MoE layer"),
        ('{"model_type": "llama4_text", "num_hidden_layers": 1}', "bypass transformers' registry"),
        ('{"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}', "with its own code"),
        (
            '{"model_type": "mixtral", "num_hidden_layers": 1, "hidden_act": "mish"}',
            "MixtralExperts cannot run .* its activation",
        ),
    ],
)
def test_models_that_cannot_be_used(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(SettingError, match=message):
        read_model(ModelChoice(str(tmp_path)))
