"""A dry run tells what the real run builds, keeps and refuses."""

import os
import re
import resource
import subprocess
import sys
from collections import Counter

import pytest
import torch

from moe_plugin import GroupedMLP
from moe_plugin.cli import main
from moe_plugin.errors import SettingError
from moe_plugin.training.plan.text import describe
from tests.support import exhaustive
from tests.support.planning import plan_here
from tests.support.ranks import RankError, on_ranks
from tests.support.training import EP, LATENT, PP, SMALL, TINY, TP, refusal_here, train_here

BF16 = "model.bf16=true"
SHARDED = "ddp.use_distributed_optimizer=true"
NO_BIAS = "model.add_bias_linear=false"
FOUR_LAYERS = "model.num_layers=4"
RECOMPUTED = (FOUR_LAYERS, "model.recompute_granularity=full", "model.recompute_num_layers=2")
# Long enough that attention is recomputed by default.
LONG = ("data.sequence_length=1040", "training.micro_batch_size=1", "training.global_batch_size=1")
# Wide enough that the router's indices and the like are a small part, as in a real model.
WIDER = (
    "model.hidden_size=256",
    "model.num_attention_heads=16",
    "model.moe_ffn_hidden_size=128",
    "model.num_moe_experts=4",
)


class Kept:
    """A tensor saved for backward. Its storage counts for as long as any such thing holds it."""

    holders, now, peak = Counter(), 0, 0

    def __init__(self, tensor, weights):
        self.tensor, storage = tensor.detach(), tensor.untyped_storage()
        self.address = storage.data_ptr()
        self.size = 0 if self.address in weights else storage.nbytes()
        Kept.now += self.size * (Kept.holders[self.address] == 0)
        Kept.holders[self.address] += 1
        Kept.peak = max(Kept.peak, Kept.now)

    def __del__(self):
        Kept.holders[self.address] -= 1
        Kept.now -= self.size * (Kept.holders[self.address] == 0)


def measure_here(folder, *overrides):
    """One real step, and then the plan for it."""
    from megatron.core import parallel_state

    from moe_plugin.megatron.compat.optimizer_state import member_optimizers

    runs, weights = [], set()

    def watch(run):
        runs.append((run, parallel_state.get_pipeline_model_parallel_rank()))
        weights.update(p.untyped_storage().data_ptr() for c in run.model for p in c.parameters())

    # PyTorch's norm keeps its intermediate results on a CPU. On a GPU it is fused, like this one.
    torch.nn.RMSNorm.forward = lambda norm, x: torch.layer_norm(x, x.shape[-1:], norm.weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: Kept(t, weights), lambda k: k.tensor):
        train_here(folder, *overrides, "training.steps=1", prepare=watch)

    (run, stage), ranks = runs[0], torch.distributed.get_world_size()
    parameters = [parameter for chunk in run.model for parameter in chunk.parameters()]
    states = [s for m in member_optimizers(run.optimizer) for s in m.optimizer.state.items()]
    in_16_bits = parameters[0].dtype != torch.float32
    measured = {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "weights": sum(parameter.nbytes for parameter in parameters),
        "gradients": sum(parameter.main_grad.nbytes for parameter in parameters),
        "optimizer": sum(
            state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes + in_16_bits * main.nbytes
            for main, state in states
        ),
        "activations": Kept.peak,
    }
    plan = plan_here(TINY, *SMALL, *overrides, ranks=ranks)
    return measured, plan.stages[stage]


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, (BF16, "model.num_query_groups=2", "model.qk_layernorm=true")),
        exhaustive(2, (BF16, *TP, NO_BIAS, "model.moe_shared_expert_intermediate_size=128")),
        (2, (PP, "model.share_embeddings_and_output_weights=true", "model.moe_layer_freq=2")),
        exhaustive(4, (BF16, EP, SHARDED)),
        pytest.param(1, LONG, marks=pytest.mark.slow),
        exhaustive(1, (BF16, *LATENT)),
        exhaustive(2, (PP, FOUR_LAYERS, "model.virtual_pipeline_model_parallel_size=2")),
        exhaustive(2, (EP, SHARDED, "experts.backend=megatron", "experts.layout=per_expert")),
        exhaustive(1, (*RECOMPUTED, "model.recompute_method=uniform")),
        exhaustive(1, (*RECOMPUTED, "model.recompute_method=block")),
    ],
)
def test_the_plan_is_what_a_real_step_holds(tmp_path, ranks, overrides):
    results = on_ranks(ranks, measure_here, tmp_path, *WIDER, *overrides)
    for measured, planned in results:
        assert planned.parameters == measured["parameters"]
        assert planned.state.weights == measured["weights"]
        assert planned.state.gradients == measured["gradients"]
        activations = planned.activations + planned.attention_scores
        assert activations == pytest.approx(measured["activations"], rel=0.15)
    # The distributed optimizer's shards are padded, so that they differ a little.
    assert sum(planned.state.optimizer for _, planned in results) == pytest.approx(
        sum(measured["optimizer"] for measured, _ in results), rel=1e-3
    )


def cache_here(folder, *overrides):
    held, runs = [], []

    def measure(*arguments):
        experts = [m for m in runs[0].model[0].modules() if getattr(m, "_weight_cache", None)]
        kept = [blocks for m in experts for _, blocks in m._weight_cache.kept.values()]
        held.append(sum(buffer.nbytes for blocks in kept for buffer in blocks))
        end_step(*arguments)

    end_step, GroupedMLP._end_step = GroupedMLP._end_step, measure
    train_here(folder, *overrides, "training.steps=1", prepare=runs.append, save=False)
    GroupedMLP._end_step = end_step
    off = "model.disable_parameter_transpose_cache=true"
    return held[0], *(describe(plan_here(TINY, *overrides, *more)) for more in ((), (off,)))


def test_the_plan_counts_the_fp8_cache(tmp_path):
    settings = "experts.fp8=blockwise", "model.moe_ffn_hidden_size=136", "model.moe_layer_freq=2"
    [(held, with_it, without)] = on_ranks(1, cache_here, tmp_path, *settings)
    assert re.search(f"FP8 cache .*\n(.* MiB){{3}} +{held / 2**20:.1f} MiB", with_it), with_it
    assert held > 2**20
    assert "FP8 cache" not in without


def texts_here(*cases):
    return [" ".join(describe(plan_here(TINY, *case.split())).split()) for case in cases]


def test_a_plan_that_fits_no_gpu_says_so_and_what_to_change():
    cases = "", "model.moe_ffn_hidden_size=4194304", "data.sequence_length=8388608"
    [(small, wide, long)] = on_ranks(1, texts_here, *cases)
    assert "1 rank, the minimum for these parallel sizes" in wide
    assert "fit" not in small
    told = r"([\d.]+ GiB) Activations .* needs \1 on a rank, and does not fit on 80 GB GPUs\. "
    assert re.search(f"{told}Split .*expert_model_parallel_size", wide), wide
    assert re.search(f"{told}Most of it is activations", long), long


def counts_here(*layouts):
    return [plan_here(TINY, NO_BIAS, *overrides).parameters for overrides in layouts]


def test_the_counts_do_not_depend_on_the_layout():
    tied = "model.share_embeddings_and_output_weights=true"
    plain, split, tied_over_stages = on_ranks(1, counts_here, (), (*TP, EP, PP), (tied, PP))[0]
    expert, embedding = 3 * 64 * 64, 256 * 64
    rest = 2 * (4 * 64 * 64 + 8 * 64 + 2 * 64) + 64  # attention, routers and norms
    total, active = (2 * experts * expert + rest + 2 * embedding for experts in (8, 2))
    assert plain == split == (total, active, embedding)
    assert tied_over_stages == (total - embedding, active - embedding, 0)


def refusals_here(folder, cases):
    real = [refusal_here(folder / str(n), *case.split()) for n, case in enumerate(cases)]
    dry = []
    for case in cases:
        with pytest.raises(SettingError) as caught:
            plan_here(TINY, *SMALL, *case.split(), ranks=1)
        dry.append(str(caught.value))
    return real, dry


def test_it_refuses_in_the_words_of_the_real_run(tmp_path):
    cases = [
        "model.hiden_size=8",
        EP,
        "training.global_batch_size=7",
        "model.gated_linear_unit=false",
        "model.batch_invariant_mode=true",
        "model.yarn_beta_fast=16",
        "experts.backend=megatron experts.delay_wgrad=true",
    ]
    real, dry = on_ranks(1, refusals_here, tmp_path, cases)[0]
    assert dry == real


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--ranks", "8"], "--ranks is for --dry-run"), (["--dry-run", "--ranks=0"], "--ranks=0 is")],
)
def test_a_wrong_number_of_ranks(capsys, arguments, message):
    assert main(["train", "tiny", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_two_thousand_ranks_on_a_laptop(tmp_path):
    done = subprocess.run(
        [
            *(sys.executable, "-m", "moe_plugin", "train", "deepseek-v3", "--dry-run"),
            *("--ranks", "2048", "data.blend=[3, /data/web, 1, /data/code]"),
            *("experts.backend=cuda", "model.transformer_impl=transformer_engine"),
            "model.config_logger_dir=logs",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(TINY.parents[1]), "OMP_NUM_THREADS": "1"},
        # Untouched memory counts too: one layer's experts would take 21 GiB.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30,) * 2),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "No CUDA runtime" not in done.stderr
    text = " ".join(done.stdout.split())
    assert re.search(r"671\.03 B total .* 37\.55 B active", text)
    assert "2,048 ranks dense: pipeline 8 x tensor 1 x data 256" in text
    assert "experts: pipeline 8 x tensor 1 x data 4 x expert 64, with 4 on each rank" in text
    assert "each replica takes 60 x 1" in text
    assert re.search(r"Memory per rank, estimated .* 7 5 2\.97 B 5\.5 GiB 11\.1 GiB", text)
    assert (
        "to check: experts.backend=cuda, model.transformer_impl=transformer_engine, the data"
        in text
    )
    assert not any(tmp_path.iterdir())


def unchecked_here(*overrides):
    return plan_here("tiny", *overrides).unchecked


@pytest.mark.parametrize(
    "overrides", [("experts.fp8=mxfp8",), ("model.fp8_recipe=tensorwise", "model.fp8=hybrid")]
)
def test_recipes_that_need_transformer_engine_are_listed_as_unchecked(overrides):
    assert on_ranks(1, unchecked_here, *overrides) == [[overrides[0]]]


def test_settings_that_only_the_runs_machine_can_honour_are_planned():
    fp8 = ("model.fp8=e4m3", "model.fp8_recipe=blockwise", "model.first_last_layers_bf16=true")
    assert on_ranks(1, unchecked_here, *fp8) == [["Transformer Engine for model.fp8"]]
    with pytest.raises(RankError, match=r"model\.fp8 needs Transformer Engine's layers"):
        on_ranks(1, unchecked_here, *fp8, "model.transformer_impl=local")
