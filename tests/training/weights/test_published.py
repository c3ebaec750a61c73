"""A transformers folder is read as transformers reads it, or is refused."""

import codecs
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from moe_plugin.errors import SettingError
from moe_plugin.training.config import load_config
from moe_plugin.training.weights.origin import completed
from moe_plugin.training.weights.published import Published, read_config, training_defaults
from moe_plugin.training.weights.tensors import EMBEDDING, OUTPUT_LAYER
from tests.support import exhaustive
from tests.support.families import FAMILIES
from tests.support.ranks import on_ranks
from tests.support.training import made_once, refusal_here
from tests.training.weights.support import CONFIG, assert_same_bits, edit_json, publish, tensors_in

IN = Path("in")
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 8]}
Q = "model.layers.1.self_attn.q_proj.weight"
O = "model.layers.1.self_attn.o_proj.weight"  # noqa: E741
DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(autouse=True)
def source(tmp_path, tmp_path_factory, monkeypatch):
    """Puts a family's model in the folder `in`, and returns its tensors."""
    monkeypatch.chdir(tmp_path)

    def put(family, **changes):
        made = made_once(
            tmp_path_factory, ("source", family), lambda to: publish(to, family, "1GB")
        )
        shutil.copytree(made, IN)
        edit_json(IN / "config.json", **changes)
        return tensors_in(IN)

    return put


def store(tensors, folder=IN):
    present = {name: each.clone() for name, each in tensors.items() if each is not None}
    save_file(present, Path(folder, "model.safetensors"))


def read_all(folder=IN):
    weights = Published(Path(folder))
    return {address: weights.read(address).float() for address in weights.addresses}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"model_type": "olmoe"}, "model_type='olmoe', whose weights"),
        ("mixtral", {"model_type": ["mixtral"]}, "whose weights this trainer cannot map"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("mixtral", {"hidden_size": "wide"}, "hidden_size='wide', which cannot be used"),
        ("mixtral", {"num_attention_heads": 0}, "num_attention_heads=0, which cannot be used"),
        ("mixtral", {"rms_norm_eps": float("nan")}, "rms_norm_eps=nan"),
        ("mixtral", {"tie_word_embeddings": "false"}, "tie_word_embeddings='false'"),
        ("mixtral", {"dtype": "int8"}, "dtype='int8'"),
        ("mixtral", {"logit_softcapping": 30}, "logit_softcapping=30, which is not a known key"),
        ("mixtral", {"rope_theta": 5e5}, "rope_theta=500000.0, but transformers takes 1000000"),
        ("mixtral", {"rope_parameters": YARN | {"alpha": 2}}, "rope_parameters.alpha=2"),
        ("mixtral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'"),
        ("mixtral", {"quantization_config": {"bits": 4}}, "it was quantised from"),
        ("mixtral", {"quantization_config": "fp8"}, "quantization_config='fp8'"),
        ("mixtral", {"quantization_config": FP8 | {"weight_block_size": [0, 8]}}, "block_size"),
        ("mixtral", {"num_hidden_layers": 3}, "lacks model.layers.2."),
        ("mixtral", {"num_hidden_layers": 1}, "holds model.layers.1.* has no place for"),
        ("mixtral", {"num_hidden_layers": 4096, "num_local_experts": 4096}, "lacks .*experts.4."),
        ("qwen3_moe", {"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ("qwen3_moe", {"head_dim": 10**9}, "head_dim=1000000000"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step=0"),
        ("qwen3_moe", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3_moe", {"num_experts": 8, "num_local_experts": 4}, "state one value everywhere"),
        ("qwen3_moe", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "type='linear'"),
        ("gpt_oss", {"rope_scaling": YARN}, "rope_parameters.rope_theta=150.0, but transformers"),
        ("gpt_oss", {"num_hidden_layers": 10**9, "layer_types": None}, "layers=1000000000"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 2}, "layer_types="),
        ("gpt_oss", {"sliding_window": None}, "sliding_window=None"),
        ("gpt_oss", {"swiglu_limit": None}, "swiglu_limit=None"),
        ("gpt_oss", {"experts_per_token": 3}, "experts_per_token=3, but transformers takes 2"),
        ("gpt_oss", {"num_local_experts": 2}, "but its config.json has 2 experts"),
        ("gpt_oss", {"num_local_experts": 8}, "but its config.json has 8 experts"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave=False"),
        ("deepseek_v3", {"q_lora_rank": None}, "q_lora_rank=None"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("deepseek_v3", {"num_experts_per_tok": 3}, "topk_group=1"),
        ("deepseek_v3", {"topk_group": 0}, "topk_group=0"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"head_dim": 4}, "head_dim=4"),
        ("deepseek_v3", {"num_hidden_layers": 1}, "holds model.layers.1.* has no place for"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed(source, family, changes, message):
    source(family, **changes)
    with pytest.raises(SettingError, match=message):
        Published(IN)


@pytest.mark.parametrize("family", [f if f == "mixtral" else exhaustive(f) for f in FAMILIES])
def test_any_malformed_value_gives_a_message_or_a_model(source, family):
    source(family)
    path, refused = IN / "config.json", set()
    for key in (written := json.loads(path.read_text())):
        for value in (0, -1, "x", [], {"x": None}, None):
            path.write_text(json.dumps(written | {key: value}))
            try:
                training_defaults(read_config(IN)[0], {})
            except SettingError:
                refused.add(key)
    without_effect = {"architectures", "transformers_version", "initializer_range", "use_cache"}
    assert written.keys() - refused <= without_effect | {"pretraining_tp", "hidden_act"}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mixtral", {"_name_or_path": "a/b", "torch_dtype": "float32", "temperature": 0.5}),
        ("qwen3_moe", {"max_window_layers": 48, "qkv_bias": False, "unsloth_fixed": True}),
        ("qwen3_moe", {"rope_theta": 10000, "rope_scaling": None, "num_experts": 4}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 4096}),
        ("deepseek_v3", {"aux_loss_alpha": 0.001, "seq_aux": True, "ep_size": 1, "auto_map": {}}),
        (
            "deepseek_v3",
            {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        ),
    ],
    ids=str,
)
def test_keys_of_published_configs_that_change_nothing(source, family, keys):
    source(family)
    _, plain = read_config(IN)
    edit_json(path := IN / "config.json", **keys)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_config(IN)[1] == plain


def test_gpt_oss_is_clamped_though_neither_the_file_nor_transformers_states_the_limit(
    source, monkeypatch
):
    """The config class of transformers 5.17 has no such field."""
    source("gpt_oss")
    to_dict = transformers.GptOssConfig.to_dict

    def without_limit(config):
        return {key: value for key, value in to_dict(config).items() if "swiglu" not in key}

    monkeypatch.setattr(transformers.GptOssConfig, "to_dict", without_limit)
    transformers.GptOssConfig().save_pretrained(IN)
    assert "swiglu" not in (IN / "config.json").read_text()
    assert read_config(IN)[1]["activation_func_clamp_value"] == 7


def write_index(places):
    edit_json(IN / "model.safetensors.index.json", weight_map=places)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (os.remove, "Cannot read in/model-00002.*No such file"),
        (lambda path: path.write_text(LFS), "in/model-00002.* is a Git LFS pointer"),
        (lambda path: os.truncate(path, 5000), "in/model-00002.* is cut short"),
        (lambda path: shutil.copy(path, str(path).replace("2-of", "1-of")), "is in both"),
        (lambda path: os.remove("in/model.safetensors.index.json"), "has neither model.safe"),
        (lambda path: write_index([]), "has no weight_map"),
        (lambda path: write_index({Q: 1}), "has no weight_map"),
        (lambda path: Path("in/config.json").write_text("[" * 10**5), "is not valid JSON"),
        (lambda path: Path("in/adapter_config.json").write_text("{}"), "holds a PEFT adapter"),
    ],
)
def test_a_folder_that_is_not_whole(harm, message):
    publish(IN)
    harm(next(IN.glob("model-00002*")))
    with pytest.raises(SettingError, match=message):
        Published(IN)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.bias": torch.ones(256)}, "holds lm_head.bias .* has no place for"),
        ({f"{Q}_scale_inv": torch.ones(4, 4)}, "q_proj.weight_scale_inv .* has no place for"),
        ({f"{Q}_scales": torch.ones(4, 4)}, "q_proj.weight_scales .* has no place for"),
        ({Q: torch.ones(64, 32, dtype=torch.int32)}, "q_proj.weight in torch.int32 with no scales"),
        ({Q: torch.ones(64, 32).to(torch.float8_e4m3fn)}, "in torch.float8_e4m3fn with no scales"),
        ({Q: torch.tensor(1.0)}, r"v_proj.weight as \(\) and"),
        # The three still join to the right shape.
        ({Q: torch.ones(32, 32), Q.replace("q_", "k_"): torch.ones(64, 32)}, "does not describe"),
    ],
)
def test_a_tensor_that_is_not_understood(source, changes, message):
    store(source("qwen3_moe") | changes)
    with pytest.raises(SettingError, match=message):
        read_all()


def refusals_here(folder, cases):
    return [
        refusal_here(folder / "run", f"training.init_from={folder / name}", *more, config=CONFIG)
        for name, *more in cases
    ]


def test_values_that_cannot_be_trained_are_refused_by_name(source, tmp_path):
    tensors = source("qwen3_moe")
    for name, value in (("nan", torch.nan), ("inf", -torch.inf), ("large", 1e5)):
        tensors[O][3, 5] = value
        store(tensors, shutil.copytree(IN, name))
    store(tensors | {O: torch.ones(32, 48)}, shutil.copytree(IN, "narrow"))
    cases = [("nan",), ("inf",), ("large", "model.fp16=true"), ("narrow",)]
    [(nan, inf, large, narrow)] = on_ranks(1, refusals_here, tmp_path, cases)
    assert f"nan holds {O} with a NaN or an infinity" in nan
    assert f"inf holds {O} with a NaN or an infinity" in inf
    assert f"{O} with the magnitude 100000, which torch.float16 cannot hold" in large
    assert f"{O} as (32, 48), but in this model it is (32, 64)" in narrow


def test_safetensors_win_over_a_pickled_checkpoint_in_the_same_folder(source):
    source("mixtral")
    for name in (".metadata", "metadata.json", "common.pt", "pytorch_model.bin"):
        (IN / name).write_text("Unpickling this would fail.")
    _, origin = completed(load_config(CONFIG, ["training.init_from=in"]))
    assert isinstance(origin.open(), Published)


def test_an_adapter_on_the_hub_is_refused_too(source, monkeypatch):
    source("mixtral")
    (IN / "adapter_config.json").write_text("{}")
    Path("cache").mkdir()

    def download(name, allow_patterns):
        for path in (path for pattern in allow_patterns for path in IN.glob(pattern)):
            shutil.copy(path, "cache")
        return "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    _, origin = completed(load_config(CONFIG, ["training.init_from=owner/model"]))
    with pytest.raises(SettingError, match="holds a PEFT adapter"):
        origin.open()


@pytest.mark.parametrize("stored", ["different", "equal", "embedding alone", "head alone"])
def test_a_tied_config_gives_the_embedding_and_the_head_that_transformers_takes(source, stored):
    tensors = source("mixtral", tie_word_embeddings=True)
    changes = {
        "equal": {"lm_head.weight": tensors["model.embed_tokens.weight"]},
        "embedding alone": {"lm_head.weight": None},
        "head alone": {"model.embed_tokens.weight": None},
    }
    store(tensors | changes.get(stored, {}))
    theirs, ours = transformers.AutoModelForCausalLM.from_pretrained(IN), read_all()
    assert_same_bits(ours[EMBEDDING], theirs.model.embed_tokens.weight)
    assert_same_bits(ours.get(OUTPUT_LAYER, ours[EMBEDDING]), theirs.lm_head.weight)
    is_tied = theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert read_config(IN)[1]["share_embeddings_and_output_weights"] == is_tied
    if not is_tied:  # as for a model that was configured before its weights were fetched
        with pytest.raises(SettingError, match=r"lm_head\.weight differs from its embedding"):
            Published(IN).require_only(ours.keys() - {OUTPUT_LAYER})


def in_mxfp4(source):
    """Leaves the same model unquantised in `plain`."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = source("gpt_oss")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, columns, rows = packed.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    store(plain, shutil.copytree(IN, "plain"))
    edit_json(IN / "config.json", quantization_config={"quant_method": "mxfp4"}, dtype=None)
    return packed


def in_fp8(source):
    """Leaves the same model unquantised in `plain`."""
    plain = source("deepseek_v3")
    packed = dict(plain)
    for name in [name for name in plain if "_proj" in name]:
        rows, columns = plain[name].shape  # some end within a block
        scales = torch.rand(-(-rows // 16), -(-columns // 8))
        packed |= {name: plain[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        plain[name] = packed[name].float() * scales.kron(torch.ones(16, 8))[:rows, :columns]
    store(plain, shutil.copytree(IN, "plain"))
    edit_json(IN / "config.json", quantization_config=FP8)
    return packed


def test_mxfp4_is_read_as_transformers_reads_it(source):
    store(packed := in_mxfp4(source))
    assert_same_bits(read_all(), read_all("plain"))
    assert training_defaults(read_config(IN)[0], {})["params_dtype"] == "bfloat16"
    packed[f"{DOWN}_scales"][0, 0, 0] = 255  # NaN, which loading then refuses
    store(packed)
    assert any(tensor.isnan().any() for tensor in read_all().values())


def test_block_fp8_is_read_and_multi_token_prediction_is_said_to_be_left_out(source, caplog):
    store(in_fp8(source) | {"model.layers.2.eh_proj.weight": torch.ones(1)})
    assert_same_bits(read_all(), read_all("plain"))
    assert "multi-token prediction is left out (1 tensors)" in caplog.text


@pytest.mark.parametrize(
    ("quantised", "name", "harm", "message"),
    [
        (in_fp8, f"{O}_scale_inv", lambda scales: scales.repeat(2, 2), r"of shape \(2, 6\)"),
        (in_fp8, f"{O}_scale_inv", lambda scales: scales[0, 0], r"of shape \(2, 6\)"),
        (in_fp8, f"{O}_scale_inv", lambda scales: scales.byte(), "as torch.uint8 .* needs floats"),
        (in_fp8, f"{O}_scale_inv", lambda scales: -scales, "a negative scale"),
        (in_fp8, f"{O}_scale_inv", lambda scales: None, "with no scales"),
        (in_fp8, O, lambda values: values.view(torch.int8), "torch.int8 .* no FP8 matrix"),
        (in_fp8, O, lambda values: values.bfloat16(), "torch.bfloat16 .* no FP8 matrix"),
        (in_mxfp4, f"{DOWN}_scales", lambda scales: scales[..., :1], "one uint8 scale for each"),
        (in_mxfp4, f"{DOWN}_scales", lambda scales: scales.float(), "scales of torch.float32"),
        (in_mxfp4, f"{DOWN}_scales", lambda scales: scales[:2], "has 4 experts"),
        (in_mxfp4, f"{DOWN}_scales", lambda scales: None, f"lacks {DOWN},"),
        (in_mxfp4, f"{DOWN}_blocks", lambda blocks: blocks.char(), "blocks of torch.int8"),
    ],
)
def test_scales_that_do_not_fit_their_tensor(source, quantised, name, harm, message):
    packed = quantised(source)
    store(packed | {name: harm(packed[name])})
    with pytest.raises(SettingError, match=message):
        read_all()
