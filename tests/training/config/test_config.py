import re
from dataclasses import astuple, fields
from pathlib import Path

import pytest
import torch

from moe_plugin.cli import main
from moe_plugin.errors import SettingError
from moe_plugin.training.config import load_config
from tests.support.ranks import on_ranks
from tests.support.training import ROOT, TINY, refusal_here

pytestmark = pytest.mark.smoke  # the two environments differ in OmegaConf too


def megatron_config(*overrides, path=TINY):
    from moe_plugin.training.config.megatron_config import build_megatron_config

    return build_megatron_config(load_config(path, overrides))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("modle.num_layers=2", "modle is not a known setting; did you mean model?"),
        (
            "experts.bakend=torch",
            "experts.bakend is not a known setting; did you mean experts.backend?",
        ),
        (
            "model.hiden_size=8",
            "model.hiden_size is not a known setting; did you mean model.hidden_size?",
        ),
        ("ddp.zzz=1", "ddp.zzz is not a known setting; remove it"),
        ("data.zzz=1", "data.zzz is not a known setting; use one of sequence_length, blend"),
        ("steps=3", "The override 'steps=3' is not valid; write section.key=value"),
        ("training.steps=[1", "Cannot read the override 'training.steps=[1' as YAML"),
        ("training.steps=${no.where}", "training.steps: Interpolation key 'no.where' not found"),
        (
            "training.steps=-1",
            "training.steps=-1 is not valid; it should be greater than or equal to 0",
        ),
        ("training.steps=2.5", "training.steps=2.5 is not valid; it should be a valid integer"),
        ("training.steps=true", "training.steps=True is not valid; it is not a switch"),
        (
            "experts.layout=flat",
            "experts.layout='flat' is not valid; it should be 'stacked' or 'per_expert'",
        ),
        (
            "model.num_layers=two",
            "model.num_layers='two' is not valid; it should be a valid integer",
        ),
        ("model.hidden_size=0", "model.hidden_size=0 is not valid; it should be greater than 0"),
        ("model.num_moe_experts=null", "model.num_moe_experts is missing; set it to a positive"),
        (
            "model.activation_func=relu",
            "model.activation_func='relu' is not valid; it should be 'silu', 'gelu'",
        ),
        (
            "model.init_method=os.system",
            "model.init_method='os.system' is not valid; it should be callable",
        ),
        ("model.num_layers=1e9", "it should be less than or equal to 65536"),
        ("model.hidden_dropout=1.5", "hidden_dropout=1.5 is not valid; it should be less than 1"),
        ("model.moe_layer_freq=0", "moe_layer_freq=0 is not valid; it should be greater than 0"),
        ("model.moe_layer_freq=[1]", "has 1 entries, but model.num_layers=2"),
        ("model.moe_aux_loss_coeff=-1", "it should be greater than or equal to 0"),
        ("model.moe_router_load_balancing_type=aux", "it should be 'aux_loss', 'seq_aux_loss'"),
        ("model.moe_router_load_balancing_type=[aux_loss,z]", "'z'] is not valid; it should be"),
        ("model.moe_router_num_groups=8 model.moe_router_group_topk=1", "keep it from 1 to 1"),
        ("model.num_attention_heads=5", "hidden_size=64 is not a multiple of model.num_attention"),
        ("model.kv_channels=7", "has 7 channels, but RoPE turns them in pairs"),
        ("optimizer.adam_beta2=95", "optimizer.adam_beta2=95 is not valid; it should be less than"),
        ("optimizer.lr=.nan", "optimizer.lr=nan is not valid; it should be a finite number"),
        ("training.seed=0123", "YAML reads training.seed=0123 as 83; write it as a decimal"),
        ("training.seed=1:30", "YAML reads training.seed=1:30 as 90"),
        ("training.lr_decay_steps=5", "lr_decay_steps=5 includes training.lr_warmup_steps=10"),
        ("training.eval_interval=5", "training.eval_interval=5 needs data.validation"),
        ("training.keep_checkpoints=0", "keep_checkpoints=0 is not valid; it should be greater"),
        ("experts.fp8=delayed", "experts.fp8='delayed' is not valid; it should be 'blockwise'"),
        ("training.steps=???", "training.steps: Missing mandatory value"),
        ("model.apply_residual_connection_post_layernorm=true", "trainer; use False, or remove it"),
        ("model.moe_router_load_balancing_type=sinkhorn", "moe_aux_loss_coeff=0.01; make it 0"),
        ("model.moe_router_load_balancing_type=[sinkhorn]", "may list only auxiliary losses"),
        ("model.moe_aux_loss_coeff=[0.1]", "needs a list in model.moe_router_load_balancing_type"),
        (
            "optimizer.optimizer_cpu_offload=true optimizer.use_precision_aware_optimizer=true",
            "use_precision_aware_optimizer=True cannot run (",
        ),
        ("model.mtp_num_layers=1", "model.mtp_num_layers=1 is not supported by this trainer"),
        (
            "model.num_query_groups=3 model.tensor_model_parallel_size=2",
            "Megatron refuses the model",
        ),
        (
            "optimizer.optimizer=muon",
            "optimizer.optimizer='muon' is not supported by this trainer; use adam",
        ),
        ("model.cuda_graph_scope=all", "cuda_graph_scope='all' is not supported by this trainer"),
        ("model.fp8=hybrid", "model.fp8_recipe='delayed' is not supported by this trainer"),
        ("model.moe_expert_capacity_factor=0", "factor=0 is not valid; it should be greater than"),
        ("optimizer.exp_avg_dtype=bfloat16", "Megatron refuses the optimizer settings: exp_avg_dt"),
        ("optimizer.optimizer_cpu_offload=true", "needs optimizer.use_precision_aware_optimizer"),
        ("ddp.overlap_param_gather=true", "needs ddp.use_distributed_optimizer=true; change one"),
        (
            "ddp.overlap_param_gather=true ddp.use_distributed_optimizer=true",
            "ddp.overlap_param_gather=True needs ddp.overlap_grad_reduce=true; change one",
        ),
        ("optimizer.lr=1e-9", "optimizer.min_lr=0.0005 is above optimizer.lr=1e-09; lower it"),
        (
            "model.bf16=true optimizer.fp16=true",
            "The precision is stated in two ways (model.bf16 asks",
        ),
        (
            "ddp.use_distributed_optimizer=true optimizer.use_distributed_optimizer=false",
            "optimizer.use_distributed_optimizer=False contradicts ddp.use_distributed_optimizer",
        ),
    ],
)
def test_a_wrong_setting_is_named_with_its_remedy(override, message):
    with pytest.raises(SettingError, match=re.escape(message)):
        megatron_config(*override.split())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "model.expert_model_parallel_size=2",
            "needs a multiple of 2 ranks, but there are 1; launch",
        ),
        ("training.global_batch_size=7", "training.global_batch_size=7 must be a multiple of 2"),
        ("optimizer.use_precision_aware_optimizer=true", "aware_optimizer=True cannot run ("),
        ("experts.backend=cuda", "backend='cuda' cannot run this layer"),
        (
            "experts.backend=megatron experts.delay_wgrad=true",
            "needs a backend other than megatron",
        ),
        ("experts.backend=megatron experts.verify=2", "experts.verify=2 needs a backend other"),
        ("model.vocab_size=100", "but model.vocab_size=100; "),
        ("model.moe_router_topk=9", "model.moe_router_topk=9 is above model.num_moe_experts=8"),
        ("data.blend=missing", "data.blend needs missing.bin, which does not exist"),
        ("data.sequence_length=10000000", "data.sequence_length=10000000 is longer than the data"),
    ],
)
def test_a_setting_that_does_not_fit_the_run(tmp_path, override, message):
    assert message in on_ranks(1, refusal_here, tmp_path, *override.split())[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "training.steps is missing; set it"),
        ("- model", "is not a config; write sections"),
        ("model: 3", "model is a section; write"),
        ("model:\n  a: 1\n  a: 2", "duplicate key a"),
        ("model:\n\tnum_layers: 2", r"found character '\t'"),
        ("model:\n  a: [1\n  b: 2", "line 2"),
        ("some words", "is not a config; write sections"),
        ("model: {hidden_size: !!int many}", "config.yaml as YAML"),
        ("model: {}\nmodel: {}", "duplicate key model"),
        ("base: tiny\ndata:\n  blend: ???", "data.blend: Missing mandatory value"),
        ("base: tiny\ntraining: {seed: 010}", "YAML reads training.seed=010 as 8"),
        ("bsae: tiny", "bsae is not a known setting; did you mean base?"),
        ("base: [tiny, small]", "base=['tiny', 'small'] is not valid; name one file or recipe"),
        ("base: tiny.yaml", "No such file. Name a YAML file, or did you mean the recipe tiny?"),
        ("base: .", "It is a folder. Name a YAML file, or a recipe: "),
        ("base: config.yaml", "Bases go in a circle"),
    ],
)
def test_a_wrong_file_gets_one_message_and_no_traceback(tmp_path, capsys, text, message):
    path = tmp_path / "config.yaml"
    if text is not None:
        path.write_text(text)
    assert main(["train", str(path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "config.yaml"
    path.write_text(f"# café\n{TINY.read_text()}", encoding=encoding, newline="\r\n")
    assert load_config(path) == load_config(TINY)


def test_values_as_people_type_them():
    overrides = (
        "experts.backend=Torch",
        "experts.fp8=None",
        "training.steps=1e3",
        "training.load=7",
    )
    config = load_config(TINY, overrides)
    assert (config.experts.backend, config.experts.fp8) == ("torch", None)
    assert (config.training.steps, config.training.load) == (1000, "7")

    megatron = megatron_config(
        "optimizer.lr=1e-3",
        "model.normalization=layernorm",
        "model.params_dtype=bfloat16",
        "model.position_embedding_type=none",
        "optimizer.use_distributed_optimizer=yes",
        "optimizer.optimizer=Adam",
        "model.moe_router_load_balancing_type=None",
        "model.recompute_modules=[MoE]",
    )
    assert (megatron.optimizer.lr, megatron.optimizer.optimizer) == (0.001, "adam")
    assert megatron.transformer.moe_router_load_balancing_type == "none"
    assert megatron.transformer.recompute_modules == ["moe"]
    assert megatron.transformer.normalization == "LayerNorm"
    assert megatron.transformer.activation_func is torch.nn.functional.silu
    assert megatron.gpt.position_embedding_type == "none"
    assert megatron.transformer.bf16 is megatron.optimizer.bf16 is True
    assert megatron.ddp.use_distributed_optimizer is megatron.ddp.grad_reduce_in_fp32 is True


@pytest.mark.parametrize(
    "text", ["20240105_1200", "3e-4", "1.10", "0105", "12:30", "on", "2024-01-05"]
)
def test_a_path_is_text_as_typed_wherever_it_is_typed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    for name in (text, f"{text}.idx"):
        Path(name).write_text("base: tiny")
    keys = ("training.output_dir", "training.load", "data.blend", "data.validation")
    in_file = f"base: {text}\ntraining:\n  output_dir: {text}\n  load: {text}\n"
    Path("config.yaml").write_text(f"{in_file}data:\n  <<: {{blend: {text}}}\n  validation: {text}")
    for config in (
        load_config("config.yaml"),
        load_config(TINY, [f"{key}={text}" for key in keys]),
        load_config(TINY, [f"{key}=${{oc.env:UNSET,{text}}}" for key in keys]),
    ):
        found = config.training.output_dir, config.training.load, *astuple(config.data)[1:3]
        assert found == (text,) * 4
    assert load_config(TINY, [f"data.blend=[3, {text}]"]).data.blend == ["3", text]


@pytest.mark.parametrize("text", ["runs/a #1", "a: b", "@home", "*", "it's", "{a}", "[old] run"])
def test_a_path_on_the_command_line_needs_no_quotes_for_yaml(text):
    assert load_config(TINY, [f"training.output_dir={text}"]).training.output_dir == text


def test_a_number_from_the_environment_is_a_number(monkeypatch):
    for name, value in {"SHARE": "0.01", "STEPS": "1000", "PERIOD": "2"}.items():
        monkeypatch.setenv(name, value)
    overrides = ["data.validation=${oc.env:SHARE}", "training.steps=${oc.env:STEPS}"]
    config = load_config(TINY, overrides)
    assert (config.data.validation, config.training.steps) == (0.01, 1000)
    overrides = [
        "model.moe_layer_freq=${oc.env:PERIOD}",
        "model.moe_aux_loss_coeff=${oc.env:SHARE}",
    ]
    model = megatron_config(*overrides).transformer
    assert (model.moe_layer_freq, model.moe_aux_loss_coeff) == (2, 0.01)


@pytest.mark.parametrize(
    ("overrides", "granularity"),
    [
        ("data.sequence_length=1024", None),
        ("data.sequence_length=2048", "selective"),
        ("data.sequence_length=2048 model.recompute_granularity=null", None),
    ],
)
def test_unfused_attention_over_long_sequences_is_recomputed(overrides, granularity):
    model = megatron_config("model.transformer_impl=local", *overrides.split()).transformer
    assert model.recompute_granularity == granularity


def test_a_file_changes_its_bases_key_by_key(tmp_path, monkeypatch):
    (tmp_path / "team").mkdir()
    (tmp_path / "team" / "shared.yaml").write_text(
        "base: Tiny\n"
        "data: {blend: [a, b]}\n"
        "training: {seed: 1, output_dir: '${oc.env:RUNS}/${training.seed}'}\n"
    )
    (tmp_path / "team" / "mine.yaml").write_text(
        "base: shared.yaml\n"
        "model:\n"
        "ddp: None\n"
        "data: {blend: [c]}\n"
        "training: {seed: 2, save_interval: null}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNS", "out")
    changes = ("data.blend=[c]", "training.seed=3", "training.output_dir=out/3")
    assert load_config("team/mine.yaml", ["training.seed=3"]) == load_config(
        TINY, [*changes, "training.save_interval=null"]
    )


def test_a_recipe_is_found_by_name_unless_a_file_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()  # as a run folder might be called
    assert load_config("tiny") == load_config(TINY)
    (tmp_path / "small").write_text("base: tiny")
    assert load_config("small") == load_config(TINY)


def test_the_config_that_a_run_writes_reads_back(tmp_path):
    config = load_config(TINY, ["training.output_dir='0123'", "data.blend=[1e-3, é, 2, '1:30']"])
    (tmp_path / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
    assert load_config(tmp_path / "config.yaml") == config


def test_every_key_of_our_own_is_documented():
    from moe_plugin.training.config.megatron_config import MODEL_OPTIONS

    model = [field.name for schema in MODEL_OPTIONS for field in fields(schema)]
    sections = load_config(TINY).sections() | {"model": model}
    del sections["optimizer"], sections["ddp"]
    keys = {f"{section}.{key}" for section, names in sections.items() for key in names}
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "configuration.md").read_text(), re.M)
    assert {*re.findall(r"`(\w+\.\w+)`", " ".join(rows))} == keys
