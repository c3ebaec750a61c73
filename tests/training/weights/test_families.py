"""Each family comes in, trains and goes out, judged by transformers' own model."""

import pytest
import torch

from moe_plugin.megatron.versions import megatron_at_least
from tests.support import exhaustive
from tests.support.families import FAMILIES, loss_of
from tests.support.training import EP, PER_EXPERT, PP, SHARDED, TP, assert_same_curve
from tests.training.weights.support import (
    assert_same_bits,
    export,
    load,
    publish,
    start,
    tensors_in,
)

INTERLEAVED = "model.moe_mlp_glu_interleave_size=8"
WITH_INTERLEAVING = [
    pytest.mark.current,
    pytest.mark.skipif(not megatron_at_least("0.21"), reason="needs megatron-core 0.21"),
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_loss(step, model):
    line, tokens, labels = step
    assert line["loss"] == pytest.approx(loss_of(model, tokens, labels), abs=1e-5)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "family",
    [
        each if each == "gpt_oss" else pytest.param(each, marks=pytest.mark.slow)
        for each in FAMILIES
    ],
)
def test_the_loss_is_transformers_at_the_start_and_after_steps_with_expert_parallelism(
    tmp_path, family
):
    model, run = publish(tmp_path / "in", family), tmp_path / "run"
    first, _, last = start(
        2, run, tmp_path / "in", EP, "training.steps=3", "training.save_interval=2"
    )
    assert_loss(first, model)
    trained = load(export(run / "checkpoints" / "iter_0000002", tmp_path / "out"))
    assert_loss(last, trained)
    assert abs(last[0]["loss"] - loss_of(model, *last[1:])) > 0.01


@pytest.mark.parametrize(
    ("family", "dtype", "ranks", "layout"),
    [
        ("gpt_oss", torch.bfloat16, 2, (*TP, "model.expert_tensor_parallel_size=1")),
        ("deepseek_v3", torch.bfloat16, 2, (PP, PER_EXPERT)),
        slow("qwen3_moe", torch.float32, 2, (EP, "experts.backend=megatron", *SHARDED)),
        slow("mixtral", torch.float16, 1, ()),
        pytest.param("gpt_oss", torch.bfloat16, 1, (INTERLEAVED,), marks=WITH_INTERLEAVING),
        exhaustive(
            "qwen3_moe", torch.bfloat16, 4, (*TP, EP, "model.expert_tensor_parallel_size=1")
        ),
    ],
)
def test_in_and_straight_out_gives_the_same_bits(tmp_path, family, dtype, ranks, layout):
    model = publish(tmp_path / "in", family, dtype=dtype)
    if family == "deepseek_v3":  # as published: its router in 16 bits, and the bias in 32
        router = model.model.layers[1].mlp.gate
        router.weight.data = router.weight.data.to(dtype)
        router.e_score_correction_bias.normal_()
        model.save_pretrained(tmp_path / "in")
    start(ranks, tmp_path / "run", tmp_path / "in", "training.steps=0", *layout)
    export(tmp_path / "run", tmp_path / "out", "--shard-size", "2e-5")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"))
    assert len([*(tmp_path / "out").glob("*.safetensors")]) > 2
    assert load(tmp_path / "out").dtype == dtype


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
PLAIN = {"rope_type": "default", "rope_theta": 50.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2}),
        ("qwen3_moe", {"tie_word_embeddings": True, "rope_parameters": PLAIN | YARN}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}),
        ("mixtral", {"sliding_window": 3, "head_dim": 4}),
        ("gpt_oss", {"rope_parameters": PLAIN, "swiglu_limit": 0.5}),
        ("deepseek_v3", {"rope_parameters": PLAIN, "n_shared_experts": 2}),
        ("deepseek_v3", {"n_group": 1, "first_k_dense_replace": 0, "num_experts_per_tok": 3}),
    ],
    ids=str,
)
def test_other_configs_of_a_family(tmp_path, family, changes):
    model = publish(tmp_path / "in", family, **changes)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    first, second = start(
        2,
        tmp_path / "run",
        tmp_path / "stacked",
        PP,
        "training.steps=2",
        "training.save_interval=1",
    )
    assert_loss(first, model)
    assert_loss(second, load(export(tmp_path / "run/checkpoints/iter_0000001", tmp_path / "out")))


@pytest.mark.smoke
@pytest.mark.slow
def test_latent_attention_has_transformers_gradient_under_any_layout(tmp_path):
    model, curves = publish(tmp_path / "in", "deepseek_v3"), []
    recomputed = ("model.recompute_granularity=selective", "model.recompute_modules=[mla_up_proj]")
    for name, ranks, layout in (("one", 1, ()), ("split", 2, (*TP, *recomputed))):
        steps = start(ranks, tmp_path / name, tmp_path / "in", "training.steps=3", *layout)
        curves.append([line for line, *_ in steps])
    assert_same_curve(*curves)
    _, tokens, labels = steps[0]
    torch.nn.functional.cross_entropy(model(tokens).logits.mT, labels).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert curves[0][0]["grad_norm"] == pytest.approx(float(norm), rel=1e-5)
