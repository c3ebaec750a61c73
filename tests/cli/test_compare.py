"""`moe-plugin compare` on real ranks, with right kernels and with wrong ones. No time is judged."""

import contextlib
import dataclasses
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from torch import distributed

from moe_plugin.backends.low_rank import LowRank
from moe_plugin.backends.torch.fp8 import TorchFp8Kernels
from moe_plugin.backends.torch.kernels import TorchKernels
from moe_plugin.bench.compare import fit, measure
from moe_plugin.bench.contestants import optional, stock
from moe_plugin.bench.worker import Rank
from moe_plugin.cli import main
from tests.support import exhaustive
from tests.support.families import tiny_config
from tests.support.ranks import on_ranks
from tests.support.training import ROOT


def compare(*arguments):
    """In this rank, so that a seeded bug takes part. Returns the status and all that is printed."""
    printed = io.StringIO()
    ranks = {"RANK": str(distributed.get_rank()), "WORLD_SIZE": str(distributed.get_world_size())}
    with (
        mock.patch("moe_plugin.cli.compare.Worker", return_value=Rank()),
        mock.patch.dict(os.environ, ranks),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        status = main(["compare", *map(str, arguments), "--repeats", "1"])
    return status, printed.getvalue()


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """It has biases and a clamp, and its weights are transposed and interleaved."""
    tiny_config("gpt_oss").save_pretrained(folder := tmp_path_factory.mktemp("gpt_oss"))
    return folder


def rows_of(path):
    return {(row["framework"], row["name"]): row for row in json.loads(path.read_text())["rows"]}


def result_changed(method, change, kernels=TorchKernels):
    right = getattr(kernels, method)
    return mock.patch.object(kernels, method, lambda *args, **more: change(right(*args, **more)))


def arguments_changed(method, change):
    right = getattr(TorchKernels, method)
    return mock.patch.object(TorchKernels, method, lambda *arguments: right(*change(*arguments)))


def first_row_times(factor):
    return lambda rows: torch.cat([rows[:1] * factor, rows[1:]])


def overwriting(self, groups, operands, into):
    return self, groups, operands, into._replace(weight=into.weight._replace(accumulate=False))


def with_a_higher_clamp(self, *others):
    wrong = TorchKernels(self.problem)
    wrong.activation = dataclasses.replace(self.activation, clamp=7.25)
    return wrong, *others


# Each with its options, and what the verdict must say.
BUGS = {
    "a gradient is 1% too large": (
        lambda: result_changed("fc1_dgrad", lambda dx: dx * 1.01),
        "",
        "The input gradient of moe_plugin in transformers has an error of",
    ),
    "one row in 16,384 is half too large": (
        lambda: result_changed("fc2_forward", first_row_times(1.5)),
        "--tokens 8192",
        r"The output of moe_plugin in Megatron has an error of \S+ for its worst token",
    ),
    "the clamp is too high": (
        lambda: arguments_changed("weighted_activation", with_a_higher_clamp),
        "",
        "The output of moe_plugin in Megatron",
    ),
    "wgrad overwrites": (
        lambda: arguments_changed("wgrad", overwriting),
        "",
        "The fc1 weight gradient of moe_plugin in Megatron has an error of 5.0e-01",
    ),
    "a NaN": (
        lambda: result_changed("fc1_dgrad", first_row_times(torch.nan)),
        "",
        "The input gradient of moe_plugin in Megatron has an error of inf",
    ),
    "a crash": (
        lambda: result_changed("fc1_dgrad", lambda _: 1 / 0),
        "",
        "moe_plugin in Megatron failed: division by zero",
    ),
    "FP8 is 6% too large": (
        lambda: result_changed("fc1_dgrad", lambda dx: dx * 1.06, TorchFp8Kernels),
        "--fp8 blockwise",
        "The input gradient of moe_plugin in Megatron .* rounded to FP8 has",
    ),
    "LoRA's gradients are 1% too large": (
        lambda: result_changed("_summed", lambda sums: sums * 1.01, LowRank),
        "--lora 4",
        "The fc2 B gradient of moe_plugin in transformers",
    ),
}


def right_and_then_wrong(model, path, bug):
    seed, options, _ = BUGS[bug]
    right = compare(model, *options.split(), "--output", path)
    with seed():
        return right, compare(model, *options.split(), "--output", path.with_name("wrong.json"))


def test_a_right_kernel_passes_and_one_that_is_wrong_by_a_hundredth_fails(gpt_oss, tmp_path):
    path, bug = tmp_path / "right.json", "a gradient is 1% too large"
    [((status, text), wrong)] = on_ranks(1, right_and_then_wrong, gpt_oss, path, bug)
    assert (status, wrong[0]) == (0, 1)
    assert BUGS[bug][2] in wrong[1]
    assert ("PASSED" in wrong[1], "Estimate" in wrong[1]) == (False, False)

    progress, screen = text.split("\n\n", 1)
    assert "Checking SequentialMLP in Megatron" in progress
    assert len(lines := screen.splitlines()) <= 30
    assert max(map(len, lines)) <= 100
    rows, document = rows_of(path), json.loads(path.read_text())
    assert [(*key, row["backend"]) for key, row in rows.items()] == [
        ("Megatron", "moe_plugin", "torch"),
        ("Megatron", "SequentialMLP", None),
        ("transformers", "moe_plugin", "torch"),
        ("transformers", "grouped_mm", None),
    ]
    for row in rows.values():
        assert row["errors"].keys() == {"y", "dx", "dp", "dW1", "db1", "dW2", "db2"}
        assert all(1e-3 < row["errors"][name] < 1e-2 for name in ("y", "dx", "dp", "dW1", "dW2"))
        assert all(f"{error:.1e}" in screen for error in row["errors"].values())
        assert min(row["peak_bytes"], row["kept_bytes"], row["forward_ms"]) > 0
    ours, theirs = rows["Megatron", "moe_plugin"], rows["Megatron", "SequentialMLP"]
    assert ours["kept_bytes"] < theirs["kept_bytes"]
    saved = {name: 2 * (theirs[name] - ours[name]) for name in ("step_ms", "kept_bytes")}
    wanted = {"framework": "Megatron", "against": "SequentialMLP", **saved}
    assert (document["passed"], document["estimated_savings"][0]) == (True, wanted)
    assert "multiplies 16-bit values in fp32" in " ".join(screen.split())
    assert "Estimate for a step of the whole model, from its 2 MoE layers" in screen


@pytest.mark.parametrize(
    "bug",
    [
        pytest.param(
            bug,
            marks=pytest.mark.slow
            if "--fp8" in options or "--lora" in options
            else pytest.mark.exhaustive,
        )
        for bug, (_, options, _) in [*BUGS.items()][1:]
    ],
)
def test_other_wrong_kernels_fail(gpt_oss, tmp_path, bug):
    [(right, wrong)] = on_ranks(1, right_and_then_wrong, gpt_oss, tmp_path / "right.json", bug)
    assert (right[0], wrong[0]) == (0, 1), right[1] + wrong[1]
    assert re.search(BUGS[bug][2], " ".join(wrong[1].split())), wrong[1]
    strictly = json.loads((tmp_path / "wrong.json").read_text(), parse_constant=pytest.fail)
    assert strictly["passed"] is False


def wrong_on_the_second_rank(path):
    right = compare("tiny", "model.bf16=true", "--output", path)
    factor = 1 + distributed.get_rank() / 20
    with result_changed("fc2_forward", lambda y: y * factor):
        return right, compare("tiny", "model.bf16=true")


def dispatchers(function, *arguments):
    build, layers = stock.moe_layer, []
    with mock.patch.object(stock, "moe_layer", lambda *a: layers.append(build(*a)) or layers[-1]):
        outcome = function(*arguments)
    return outcome, [(type(x.token_dispatcher).__name__, x.num_local_experts) for x in layers[:2]]


@pytest.mark.smoke
@pytest.mark.slow
def test_several_ranks_share_the_experts_through_the_dispatcher(tmp_path):
    path = tmp_path / "right.json"
    ((right, wrong), built), second = on_ranks(2, dispatchers, wrong_on_the_second_rank, path)
    assert (right[0], wrong[0]) == (0, 1), right[1] + wrong[1]
    assert built == [("OncePerRankDispatcher", 4), ("MoEAlltoAllTokenDispatcher", 4)]
    assert second[0] == ((0, ""), (0, ""))
    assert [*rows_of(path)] == [("Megatron", "moe_plugin"), ("Megatron", "SequentialMLP")]


def with_tf32_on_and_another_backend_expected(model):
    torch.set_float32_matmul_precision("high")
    precisions = set()

    def note_precision(dx):
        precisions.add(torch.get_float32_matmul_precision())
        return dx

    with (
        result_changed("fc1_dgrad", note_precision),
        mock.patch.object(measure, "engine_for", return_value=SimpleNamespace(name="te")),
    ):
        return *compare(model, "--dtype", "float32", "--tokens", 64), precisions


@pytest.mark.slow
def test_fp32_is_not_rounded_to_tf32_and_the_backend_shown_is_the_one_that_ran(gpt_oss):
    [(status, text, precisions)] = on_ranks(1, with_tf32_on_and_another_backend_expected, gpt_oss)
    assert (status, precisions, text.count("moe_plugin (torch)")) == (0, {"highest"}, 4), text


def many(*commands):
    return [compare(*command.split()) for command in commands]


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_right_kernels_pass_whatever_the_options(gpt_oss, dtype):
    ungated = "tiny model.gated_linear_unit=false model.activation_func=squared_relu"
    clamped = "model.add_bias_linear=false model.activation_func_clamp_value=0.5"
    models = [gpt_oss, f"{gpt_oss} --ep 4", ungated, f"tiny {clamped}"]
    options = ["--tokens 64", "--tokens 65", "--tokens 999", "--fp8 blockwise_hybrid --tokens 64"]
    commands = [f"{model} {option}" for model in models for option in options]
    commands += [f"{gpt_oss} --lora 1 --tokens 64", f"{ungated} --lora 16", "tiny --lora 4"]
    for status, text in on_ranks(1, many, *(f"{each} --dtype {dtype}" for each in commands))[0]:
        assert (status, "failed" in text) == (0, False), text


@pytest.mark.exhaustive
def test_the_triton_backend_is_the_one_that_runs_if_it_is_named(gpt_oss):
    [(status, text)] = on_ranks(1, on_triton, gpt_oss)
    assert (status, text.count("moe_plugin (triton)")) == (0, 4), text


def on_triton(model):
    with result_changed("fc1_forward", lambda _: 1 / 0):
        return compare(model, "--backend", "triton", "--tokens", 64)


# What the default config of a family lacks.
SIZES = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
LAYERS = {"num_hidden_layers": 3, "num_experts_per_tok": 2}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
COMPLETIONS = {
    "deepseek_ocr2": {"text_config": LAYERS | {"mlp_layer_types": ["sparse"] * 3}},
    "deepseek_v2": LAYERS,
    "diffusion_gemma": {"text_config": SIZES, "vision_config": {}},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "gemma4": {"text_config": SIZES | {"enable_moe_block": True}},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4},
    "inkling": {"model_type": "inkling_mm_model"},
    "lfm2_moe": LAYERS | {"layer_types": ["full_attention"] * 3},
    "qwen3_omni_moe": {
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        "talker_config": {
            "text_config": {"shared_expert_intermediate_size": 16},
            "spatial_merge_size": 2,
        },
    },
    "qwen4_exp": {"text_config": INDEXER | {"indexer_budget": 64, "indexer_compress_ratio": 4}},
}


def every_family(folder):
    """The model is read at its full size, and its layer is then made small."""
    read, outcomes = measure.read_model, {}

    def small(*arguments):
        model = read(*arguments)
        sizes = {"hidden_size": 32, "ffn_hidden_size": 16, "num_experts": max(model.top_k, 4)}
        return dataclasses.replace(model, layer=dataclasses.replace(model.layer, **sizes))

    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "@use_experts_implementation" in path.read_text():
            config = {"model_type": (family := path.parent.name)} | COMPLETIONS.get(family, {})
            (folder / "config.json").write_text(json.dumps(config))
            with mock.patch.object(measure, "read_model", small):
                outcomes[family] = compare(folder, "--tokens", 64)
    return outcomes


@pytest.mark.exhaustive
def test_every_family_in_transformers_passes_beside_its_own_experts(tmp_path):
    [outcomes] = on_ranks(1, every_family, tmp_path)
    for family in ("ergo", "muse_spark"):
        status, text = outcomes.pop(family)
        assert (status, "a norm after each expert" in text) == (2, True), text
    own_row = re.compile(r"^  (grouped_mm|eager) +\d", re.MULTILINE)
    bad = {n: text for n, (status, text) in outcomes.items() if status or not own_row.search(text)}
    assert not bad, "\n".join(bad.values())
    print(len(outcomes), [n for n, (_, text) in outcomes.items() if "left out" in text])
    assert len(outcomes) >= 70


def refusals(model):
    messages = many(
        f"{model} --tokens 63",
        f"{model} --lora 4 --fp8 blockwise",
        f"{model} --backend cuda",
        "tiny experts.fp8=nvfp4",
    )
    with mock.patch.object(optional, "missing", return_value="needs transformers 5"):
        messages += many("tiny --lora 4")
    with mock.patch.object(fit, "_free_bytes", return_value=72 * 2**30):
        messages += many("deepseek-v3 --ep 1 --tokens 4096", "mixtral-8x7b --ep 8 --tokens 1048576")
    with result_changed("fc1_dgrad", mock.Mock(side_effect=torch.OutOfMemoryError)):
        return [*messages, compare(model)]


@pytest.mark.slow
def test_what_cannot_be_compared_says_what_to_change(gpt_oss):
    wanted = [
        "--tokens 63 is too few",
        "--lora does not run with fp8=blockwise",
        "backend='cuda' cannot run this layer",
        "fp8=nvfp4 cannot be compared",
        "There is no stock layer to compare with",
        "72 GiB is free; lower the experts on each rank with --ep 4.",
        "72 GiB is free; lower the tokens with --tokens 32768.",
        "ran out of memory; lower the",
    ]
    for (status, text), message in zip(on_ranks(1, refusals, gpt_oss)[0], wanted, strict=True):
        assert (status, message in text) == (2, True), text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--lora 0", "--lora=0 is not valid"),
        ("--output absent/results.json", "name a file in a folder that exists"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["compare", "tiny", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "launcher", [exhaustive(""), exhaustive("-m torch.distributed.run --nproc-per-node 2")]
)
def test_as_a_command(gpt_oss, launcher):
    rendezvous = ["--standalone", "--local-addr", "127.0.0.1"] if launcher else []
    command = [sys.executable, *launcher.split(), *rendezvous, "-m", "moe_plugin", "compare"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*command, gpt_oss], cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout.count("PASSED")) == (0, 1), done.stderr
    assert done.stderr.count("Computing the reference") == 1
