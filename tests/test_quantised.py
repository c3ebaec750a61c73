"""Published FP8 and MXFP4 checkpoints in transformers, against the models that it dequantises."""

import copy
import functools
import io
import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_plugin.transformers
from moe_plugin.backends.torch.kernels import TorchKernels
from moe_plugin.bench import footprint
from moe_plugin.errors import SettingError
from tests.support import exhaustive
from tests.support.families import tiny_config
from tests.support.packed_models import BLOCK, load, write_checkpoint
from tests.support.ranks import on_ranks
from tests.test_peft import path_taken

TEXT = torch.randint(64, (2, 9), generator=torch.Generator().manual_seed(0))
FAMILIES = ["qwen3_moe", "gpt_oss", "deepseek_v4", exhaustive("deepseek_v3")]
REMEDY = r"model\.dequantize\(\) or with dequantize=True"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def folder(family, **changes):
        return write_checkpoint(tmp_path_factory.mktemp(family), family, **changes)

    with mock.patch("kernels.get_kernel", side_effect=AssertionError("it fetches a kernel")):
        yield folder


def experts_of(model):
    return next(each for each in model.modules() if hasattr(each, "is_transposed"))


def wrapped_experts(model):
    return next(each for each in model.modules() if hasattr(each, "parameter_name"))


def is_packed(model):
    return experts_of(model).down_proj.itemsize == 1


def outcome(model):
    """The logits, and the gradients of all but the experts' own weights."""
    model.zero_grad()
    with mock.patch.object(
        TorchKernels, "fc2_dgrad", autospec=True, side_effect=TorchKernels.fc2_dgrad
    ) as ran:
        output = model(TEXT, labels=TEXT)
        output.loss.backward()
    assert ran.called
    named = model.named_parameters()
    grads = {name: p.grad for name, p in named if p.requires_grad and not name.endswith("_proj")}
    return {"logits": output.logits, **grads}


def assert_equal(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


def as_bytes(tensors):
    return {name: (t.dtype, t.shape, t.view(torch.uint8).tolist()) for name, t in tensors.items()}


def stored_in(folder):
    return as_bytes(load_file(folder / "model.safetensors"))


def adapted(model, rank=2, **options):
    torch.manual_seed(1)
    options = {"target_modules": [], "init_lora_weights": False, "r": rank} | options
    config = peft.LoraConfig(target_parameters=["gate_up_proj", "down_proj"], **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_load_stays_packed_and_gives_the_dequantised_models_bits(checkpoint, family):
    ours, theirs = load(checkpoint(family)), load(checkpoint(family), dequantise=True)
    assert is_packed(ours)
    assert not is_packed(theirs)
    assert_equal(outcome(ours), outcome(theirs))
    options = {"max_new_tokens": 2, "do_sample": False}
    assert_equal(ours.generate(TEXT, **options), theirs.generate(TEXT, **options))

    assert_equal(ours.dequantize().state_dict(), theirs.state_dict())
    assert all(each.requires_grad for each in ours.parameters())
    assert not hasattr(ours, "_ddp_params_and_buffers_to_ignore")


@pytest.mark.smoke
@pytest.mark.parametrize("family", FAMILIES)
def test_saving_writes_the_checkpoint_unchanged(checkpoint, family, tmp_path):
    model = load(checkpoint(family))
    model.save_pretrained(tmp_path)
    assert stored_in(tmp_path) == stored_in(checkpoint(family))
    assert_equal(load(tmp_path)(TEXT).logits, model(TEXT).logits)


def test_a_dense_weight_that_was_trained_is_saved_as_it_is(checkpoint, tmp_path):
    model, name = load(checkpoint("qwen3_moe")), "model.layers.0.self_attn.q_proj"
    original = copy.deepcopy(model.state_dict())
    model.get_submodule(name).weight.data[3, 5] += 2**-7
    model.save_pretrained(tmp_path)
    before, after = stored_in(checkpoint("qwen3_moe")), stored_in(tmp_path)
    changed = {key for key in before if before[key] != after.get(key)}
    assert changed == {f"{name}.weight", f"{name}.weight_scale_inv"}
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert {name, "lm_head"} <= {*config["modules_to_not_convert"]}
    assert_equal(load(tmp_path)(TEXT).logits, model(TEXT).logits)

    # If it were still listed, transformers would load its codes without their scales.
    model.load_state_dict(original)
    model.save_pretrained(again := tmp_path / "again")
    assert stored_in(again) == before
    assert name not in (again / "config.json").read_text()


def test_expanded_weights_are_not_loaded_as_codes(checkpoint):
    model = load(checkpoint("qwen3_moe"))
    state, before = copy.deepcopy(model).dequantize().state_dict(), as_bytes(model.state_dict())
    with pytest.raises(SettingError, match=f"gate_up_proj, which is torch.bfloat16.*{REMEDY}"):
        model.load_state_dict(state, strict=False)
    assert as_bytes(model.state_dict()) == before
    model.dequantize().float().load_state_dict(state)


def test_experts_in_another_format_of_fp8_are_refused(checkpoint, tmp_path):
    shutil.copytree(checkpoint("qwen3_moe"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(checkpoint("qwen3_moe") / "model.safetensors")
    names = [name for name in tensors if name.endswith("down_proj.weight")]
    tensors |= {name: tensors[name].to(torch.float8_e5m2) for name in names}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(SettingError, match=r"down_proj is torch\.float8_e5m2"):
        load(tmp_path)


@pytest.mark.exhaustive
def test_qwen3_vl_stores_its_experts_and_their_scales_transposed(tmp_path):
    torch.manual_seed(0)
    text = tiny_config("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=48).to_dict()
    text["rope_parameters"]["mrope_section"] = [4, 2, 2]
    del text["model_type"]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    kind = transformers.Qwen3VLMoeForConditionalGeneration
    tensors, wanted = dict(kind(config).state_dict()), {}
    for name in [name for name in tensors if ".experts." in name]:
        codes = (100 * torch.randn(tensors[name].mT.shape)).clamp(-448, 448)
        tensors[name] = codes = codes.to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales = torch.rand(codes[:, ::BLOCK, ::BLOCK].shape)
        wanted[name] = (codes.float() * torch.kron(scales, torch.ones(BLOCK, BLOCK))).mT
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [BLOCK] * 2}
    config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    moe_plugin.transformers.register()
    for folder in (tmp_path, tmp_path / "saved"):
        model = kind.from_pretrained(folder, experts_implementation="moe_plugin")
        model.save_pretrained(folder / "saved")
        model.dequantize()
        assert_equal({name: model.get_parameter(name) for name in wanted}, wanted)

    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    with pytest.raises(SettingError, match="ignores the scales"):
        kind.from_pretrained(tmp_path, experts_implementation="moe_plugin", **options)
    _, found = kind.from_pretrained(tmp_path, output_loading_info=True, **options)
    assert found["unexpected_keys"], "transformers now reads them, so the refusal can go"


@pytest.mark.exhaustive
def test_deepseek_v4_under_its_published_names_and_with_every_kind_of_layer(tmp_path):
    attention = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    layers = {"layer_types": attention, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    indexer = {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 2}
    write_checkpoint(tmp_path, "deepseek_v4", num_hidden_layers=3, **layers, **indexer)
    stored = load_file(tmp_path / "model.safetensors")
    published = {name.removeprefix("model."): each for name, each in stored.items()}
    published = {
        name.replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_"): each.clone()
        for name, each in published.items()
    }
    save_file(published, tmp_path / "model.safetensors", {"format": "pt"})
    model, wanted = load(tmp_path), load(tmp_path, dequantise=True)(TEXT).logits
    assert_equal(model(TEXT).logits, wanted)
    model.save_pretrained(tmp_path / "saved")
    assert_equal(load(tmp_path / "saved")(TEXT).logits, wanted)
    saved = {name.removeprefix("model."): v for name, v in stored_in(tmp_path / "saved").items()}
    packed = as_bytes({name: each for name, each in published.items() if each.itemsize == 1})
    assert {name: saved[name] for name in packed} == packed


def test_a_dense_weight_may_end_in_a_partial_block(checkpoint):
    """As one of DeepSeek-V3's does. Its 24 rows are not two blocks of 12."""
    folder = checkpoint("deepseek_v3", qk_rope_head_dim=8)
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    stored = load_file(folder / "model.safetensors")
    scales = torch.kron(stored[f"{name}_scale_inv"], torch.ones(BLOCK, BLOCK))[:24]
    assert_equal(load(folder).get_parameter(name), (stored[name].float() * scales).bfloat16())


@pytest.mark.parametrize("family", ["qwen3_moe", exhaustive("gpt_oss")])
@pytest.mark.parametrize("layers", [2, exhaustive(20)])
def test_loading_holds_less_than_one_expanded_layer_more(checkpoint, family, layers, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The profiler sees only one thread.
    sizes = {"moe_intermediate_size": 2048, "intermediate_size": 2048}
    folder, models = checkpoint(family, num_hidden_layers=layers, **sizes), []
    _, peak = footprint.allocated(lambda: models.append(load(folder)), torch.device("cpu"))
    one_layer = 4 * 3 * 32 * 2048 * 2
    size = sum(each.nbytes for each in experts_of(*models).parameters() if each.dim() > 2)
    assert size / one_layer < {"qwen3_moe": 0.51, "gpt_oss": 0.27}[family]
    # The file is mapped into memory, which the profiler counts too.
    assert peak - (folder / "model.safetensors").stat().st_size < layers * size + one_layer


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", exhaustive("deepseek_v4")])
def test_adapters_train_as_on_the_dequantised_model_and_load_onto_it(checkpoint, family, tmp_path):
    models = [load(checkpoint(family), dequantise) for dequantise in (False, True)]
    for model in models:
        model.gradient_checkpointing_enable()
    ours, theirs = (
        adapted(model, target_modules=["q_proj", "q_a_proj"]).train() for model in models
    )
    assert_equal(results := outcome(ours), outcome(theirs))
    assert sum("experts" in name and grad.any() for name, grad in results.items()) == 4

    ours.save_pretrained(tmp_path)
    for dequantise in (False, True):
        again = peft.PeftModel.from_pretrained(load(checkpoint(family), dequantise), tmp_path)
        assert_equal(again(TEXT).logits, results["logits"])
    options = {"max_new_tokens": 2, "do_sample": False}
    assert_equal(ours.eval().generate(TEXT, **options), theirs.eval().generate(TEXT, **options))
    with ours.disable_adapter():
        assert_equal(ours(TEXT).logits, load(checkpoint(family))(TEXT).logits)


@pytest.mark.parametrize("family", ["gpt_oss", exhaustive("qwen3_moe")])
def test_the_trainer_trains_adapters_and_refuses_a_model_without_them(checkpoint, family, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=0.01, gradient_checkpointing=True, use_cpu=True
    )
    model, data = load(checkpoint(family)), [{"input_ids": row, "labels": row} for row in TEXT]
    with pytest.raises(ValueError, match="attach trainable adapters"):
        transformers.Trainer(model, arguments, train_dataset=data)
    model = adapted(model, init_lora_weights=True)
    before = model(TEXT, labels=TEXT).loss
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert model(TEXT, labels=TEXT).loss < before
    assert is_packed(model)


@pytest.mark.parametrize("family", ["qwen3_moe", exhaustive("gpt_oss")])
def test_merging_is_refused_until_the_model_is_dequantised(checkpoint, family):
    models = [load(checkpoint(family), dequantise) for dequantise in (False, True)]
    ours, theirs = (adapted(model, target_modules=["q_proj"]) for model in models)
    before = copy.deepcopy(ours.state_dict())
    for merge in (ours.merge_adapter, ours.merge_and_unload, wrapped_experts(ours).merge):
        with pytest.raises(SettingError, match=f"cannot have adapters merged into them.*{REMEDY}"):
            merge()
    assert as_bytes(ours.state_dict()) == as_bytes(before)
    torch.save(packed := experts_of(ours).down_proj, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert (copy.deepcopy(packed).was_frozen, loaded.was_frozen) == (True, True)
    ours.dequantize()
    assert not experts_of(ours).down_proj.requires_grad
    assert_equal(ours.merge_and_unload().state_dict(), theirs.merge_and_unload().state_dict())


def test_adapters_that_peft_would_merge_for_each_call_are_refused(checkpoint):
    with pytest.raises(SettingError, match=f"add up to more than 256.*{REMEDY}"):
        adapted(load(checkpoint("qwen3_moe")), rank=257)(TEXT)


def test_packed_weights_cannot_be_unfrozen_or_given_to_another_implementation(checkpoint):
    with mock.patch("moe_plugin.transformers.coverage._say") as say:
        model = load(checkpoint("qwen3_moe"))
    assert "packed and frozen" in say.call_args.args[0]
    with pytest.raises(SettingError, match=f"cannot be trained.*target_parameters.*{REMEDY}"):
        model.requires_grad_(True)
    with pytest.raises(SettingError, match="cannot be trained"):
        experts_of(model).down_proj_scale_inv.requires_grad = True
    with pytest.raises(SettingError, match=f"another experts_implementation.*{REMEDY}"):
        model.set_experts_implementation("eager")
    outcome(model)


def test_casts_and_copies_leave_codes_and_scales_alone(checkpoint):
    folder = checkpoint("deepseek_v3", qk_rope_head_dim=8)
    before = as_bytes((experts := experts_of(load(folder, dtype=torch.float32))).state_dict())
    torch.save(experts, saved := io.BytesIO())
    for each in (
        copy.deepcopy(experts),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        assert as_bytes(each.to(torch.bfloat16).half().state_dict()) == before
    with pytest.raises(TypeError, match=r"packed weight has been cast to torch\.float32"):
        experts.type(torch.float32)(torch.ones(1, 32), torch.tensor([[0]]), torch.ones(1, 1))


@pytest.mark.parametrize(
    ("family", "compiler"),
    [
        pytest.param("gpt_oss", "aot_eager", marks=pytest.mark.slow),
        *(exhaustive(family, "inductor") for family in ("qwen3_moe", "deepseek_v4")),
    ],
)
def test_under_the_compiler(checkpoint, family, compiler):
    experts, results = wrapped_experts(adapted(load(checkpoint(family)))), []
    torch.manual_seed(0)
    tokens = torch.randn(3, 32, dtype=torch.bfloat16, requires_grad=True)
    routes = torch.tensor([[0, 2], [1, 2], [2, 1]]), torch.rand(3, 2)
    torch.compiler.reset()
    for run in (experts, torch.compile(experts, backend=compiler, fullgraph=True)):
        y = run(tokens, *routes)
        results.append((y, *torch.autograd.grad(y.sum(), tokens)))
    assert_equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_gpus_kernels(checkpoint, family):
    results = []
    for dequantise in (False, True):
        experts = wrapped_experts(adapted(load(checkpoint(family), dequantise)).cuda())
        torch.manual_seed(0)
        tokens = torch.randn(300, 32, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        probs, indices = torch.rand(300, 3, device="cuda").topk(2)
        with path_taken() as path:
            y = experts(tokens, indices, probs)
        assert path.backends in ({"cuda"}, {"triton"})
        leaves = [each for each in experts.parameters() if each.requires_grad]
        results.append((y, *torch.autograd.grad(y, [tokens, *leaves], y)))
    assert_equal(*results)


def on_two_ranks(folder, way):
    from torch.distributed.fsdp import fully_shard
    from transformers.distributed import DistributedConfig

    wanted = adapted(load(folder, dequantise=True))(TEXT).logits
    if way == "experts":
        wanted = load(folder, dequantise=True, dtype=torch.float32)(TEXT).logits
        parallel = DistributedConfig(tp_size=2, enable_expert_parallel=True)
        model = load(folder, distributed_config=parallel, dtype=torch.float32)
        assert len(experts_of(model).down_proj.to_local()) == 2
    elif way == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(adapted(load(folder)))
    else:
        model = adapted(load(folder))
        for module in (*model.base_model.model.model.layers, model):
            fully_shard(module)
    output = model(TEXT, labels=TEXT)
    output.loss.backward()
    torch.testing.assert_close(output.logits, wanted)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "deepseek_v4"])
@pytest.mark.parametrize("way", ["ddp", "experts", "fsdp2"])
def test_on_two_ranks(checkpoint, family, way):
    if way == "fsdp2" and family != "qwen3_moe" and torch.__version__ < "2.13":
        pytest.skip("FSDP2 in torch 2.11 cannot shard integer parameters, which MXFP4's are")
    on_ranks(2, on_two_ranks, checkpoint(family), way, cpu_mode=False)


@pytest.mark.exhaustive
def test_experts_that_are_left_on_disk_are_refused(checkpoint, tmp_path):
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    with pytest.raises(SettingError, match="device_map leaves it on disk"):
        load(
            checkpoint("gpt_oss"),
            device_map=places | {"model.layers": "disk"},
            offload_folder=tmp_path,
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_transformers_own_adapter_methods(checkpoint, family, tmp_path):
    model = load(checkpoint(family))
    options = {"target_modules": ["q_proj"], "init_lora_weights": False, "r": 2}
    model.add_adapter(peft.LoraConfig(target_parameters=["gate_up_proj", "down_proj"], **options))
    model.save_pretrained(tmp_path)
    (again := load(checkpoint(family))).load_adapter(tmp_path)
    assert_equal(again(TEXT).logits, model(TEXT).logits)
    assert_equal(load(tmp_path)(TEXT).logits, model(TEXT).logits)  # which finds its base model


def test_other_implementations_load_as_before(checkpoint):
    if torch.cuda.is_available():
        pytest.skip("on a GPU, transformers' own quantiser fetches kernels")
    assert not is_packed(load(checkpoint("qwen3_moe"), experts_implementation="eager"))


def test_a_checkpoint_without_the_experts_scales_is_refused(checkpoint, tmp_path):
    shutil.copytree(checkpoint("gpt_oss"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(checkpoint("gpt_oss") / "model.safetensors")
    del tensors[name := "model.layers.0.mlp.experts.down_proj_scales"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(SettingError, match=f"{name} was not loaded"):
        load(tmp_path)


def test_a_block_that_would_hold_both_gate_and_up_is_refused(checkpoint):
    with pytest.raises(SettingError, match="width 24 cannot stay packed in blocks of 16 rows"):
        load(checkpoint("qwen3_moe", moe_intermediate_size=24))


@pytest.mark.exhaustive
def test_experts_narrower_than_a_block(checkpoint):
    folder = checkpoint("qwen3_moe", moe_intermediate_size=8)
    assert_equal(outcome(load(folder)), outcome(load(folder, dequantise=True)))
