"""The benchmark's modes that need Megatron, on real ranks."""

import argparse
import json
from unittest import mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from moe_plugin.bench.contestants.stock import stacked_place
from moe_plugin.bench.model import ModelChoice
from moe_plugin.bench.results import Task
from moe_plugin.bench.run import call_in
from moe_plugin.bench.shapes import SHAPES, Shape
from moe_plugin.bench.worker import Rank, attempt
from moe_plugin.bench.workload import checked_error
from moe_plugin.cli import bench, main
from moe_plugin.errors import SettingError
from tests.support import oracle
from tests.support.families import tiny_config
from tests.support.ranks import RankError, on_ranks


def tiny_with(*overrides):
    return ModelChoice(
        "tiny", ("training.micro_batch_size=2", "training.global_batch_size=2", *overrides)
    )


def race(module, peers=None, config=None):
    task = Task("tiny", SHAPES["tiny"], torch.float32, 1, ["torch"], peers, config)
    return on_ranks(1, call_in, module, "race", task)[0]


def test_megatrons_experts_race_and_one_that_is_missing_says_why():
    results = {r.contestant: r for r in race("experts", ["sequential", "te_grouped"])}
    assert results["sequential"].relative_error < 1e-5
    assert results["sequential"].dgrad_ms > 0
    assert "needs the package transformer_engine" in results["te_grouped"].failure
    assert list(results["torch"].speedup) == ["sequential"]


def test_a_whole_layer():
    ours, stock = race("layer", ["sequential"])
    assert ours.failure is None
    assert 0 < ours.relative_error < 1e-5
    assert ours.outside_experts_ms < ours.step_ms
    assert 0 < ours.saved_bytes < stock.saved_bytes


def router_dtypes():
    seen = set()

    def note(module, _, output):
        if type(module).__name__ == "TopKRouter":
            seen.add(output[0].dtype)

    task = Task("tiny", SHAPES["tiny"], torch.bfloat16, 1, ["torch"], [], fp32_router=False)
    with register_module_forward_hook(note):
        return call_in("layer", "race", task)[0].failure, seen


def test_the_router_can_compute_in_the_layers_dtype():
    assert on_ranks(1, router_dtypes) == [(None, {torch.bfloat16})]


def race_a_rival():
    """Their kernels need a GPU. The oracle takes the place of one."""
    from moe_plugin.bench.contestants import optional, rivals

    def kernel(tokens, indices, probs, w1, w2):
        return oracle.routed(tokens, indices, probs, w1=w1, w2=w2)

    rivals.RIVALS["liger"] = kernel
    del optional._GPU_PACKAGES["liger"]
    shape = Shape(64, 32, 8, 256)
    task = Task("tiny", shape, torch.float32, 1, ["torch"], [*rivals.RIVALS], layout="per_expert")
    names = set()
    with register_module_forward_hook(lambda module, *_: names.update(module.state_dict())):
        return call_in("layer", "race", task), names


def test_rivals_race_behind_the_same_router_and_we_in_the_layout_asked_for():
    [((_, ours, liger, sonicmoe, *theirs), parameter_names)] = on_ranks(1, race_a_rival)
    assert "experts.linear_fc1.weight7" in parameter_names
    assert ours.relative_error < 1e-5
    assert (liger.failure, list(ours.speedup)) == (
        None,
        ["liger", "transformers", "transformers_eager"],
    )
    assert all(each.relative_error < 1e-5 for each in theirs)
    assert 0 < liger.relative_error < 1e-5
    assert "needs the package sonicmoe and a GPU" in sonicmoe.failure


@pytest.mark.parametrize(
    "layout", ["stacked", pytest.param("per_expert", marks=pytest.mark.exhaustive)]
)
def test_a_whole_step_with_masked_documents_starts_from_megatrons_weights(layout):
    config = tiny_with(
        f"experts.layout={layout}", "model.init_method_std=0.2", "data.mask_documents=true"
    )
    ours, stock = race("step", config=config)
    assert ours.relative_error < 1e-5
    assert ours.speedup == {"sequential": stock.step_ms / ours.step_ms}


def bench_in_this_rank(*commands):
    with mock.patch.object(bench, "Worker", return_value=Rank()):
        return [main(["bench", *command.split()]) for command in commands]


@pytest.mark.slow
def test_the_command_takes_a_transformers_folder_and_a_config_that_starts_from_it(tmp_path):
    tiny_config("qwen3_moe", hidden_size=48).save_pretrained(tmp_path)
    common = "--backend torch --peer sequential --repeats 1 --output"
    sizes = "data.sequence_length=16 training.global_batch_size=2"
    layer, step = tmp_path / "layer.json", tmp_path / "step.json"
    commands = (
        f"{tmp_path} --mode layer --tokens 16 {common} {layer}",
        f"--config finetune training.init_from={tmp_path} --mode step {sizes} {common} {step}",
    )
    assert on_ranks(1, bench_in_this_rank, *commands) == [[0, 0]]
    for document in (json.loads(path.read_text()) for path in (layer, step)):
        assert [Shape(**shape) for shape in document["shapes"].values()] == [Shape(48, 16, 4, 32)]
        assert [result["failure"] for result in document["results"]] == [None, None]


def test_a_whole_step_is_refused_for_several_ranks():
    config = tiny_with("model.expert_model_parallel_size=4")
    with pytest.raises(RankError, match=r"one rank, but model\.expert_model_parallel_size=4"):
        race("step", config=config)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("mlp.experts.local_experts.0.linear_fc1.bias", ("mlp.experts.linear_fc1.bias", 0)),
        ("linear_fc2.weight12", ("linear_fc2.weight", 12)),
        ("linear_fc2.weight", ("linear_fc2.weight", slice(None))),
        ("mlp.router.weight", ("mlp.router.weight", slice(None))),
    ],
)
def test_every_layout_maps_onto_the_stacked_one(name, place):
    assert stacked_place(name) == place


def race_on_ranks():
    task = Task("small", Shape(128, 8, 8, 256), torch.float32, 1, ["torch"], ranks=2)
    return call_in("layer", "race", task)


@pytest.mark.slow
def test_a_layer_on_several_ranks_reports_the_bytes_that_it_sends():
    ours, stock, behind_stock = on_ranks(2, race_on_ranks)[0]
    assert 0 < ours.relative_error < 1e-5
    assert list(ours.speedup) == ["sequential", "megatron_dispatcher"]
    # Half of a rank's 256 rows leave it, four times. Its 64 tokens have four experts each.
    assert stock.sent_bytes == behind_stock.sent_bytes == pytest.approx(128 * 4 * 512, rel=0.1)
    assert ours.sent_bytes == pytest.approx(64 * 4 * 512, rel=0.1)


def fail_on_one_rank():
    is_first, right = torch.distributed.get_rank() == 0, torch.ones(2)
    wrong = right if is_first else right * torch.nan
    with pytest.raises(torch.OutOfMemoryError):
        attempt("ours", mock.Mock(side_effect=torch.OutOfMemoryError))
    return attempt("ours", lambda: checked_error([wrong], [right], 0.1))


@pytest.mark.slow
def test_ranks_leave_a_contestant_out_together_or_not_at_all():
    assert on_ranks(2, fail_on_one_rank) == ["wrong by inf, where 0.1 is allowed"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "WORLD_SIZE=2, but only --mode layer"),
        (["--mode", "layer", "--peer", "liger"], "no --peer liger on several ranks"),
    ],
)
def test_what_cannot_run_on_several_ranks_is_refused(arguments, message, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    bench.add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(SettingError, match=message):
        bench.run(parser.parse_args(arguments))
