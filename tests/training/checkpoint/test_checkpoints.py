import inspect
import logging
import re
import shutil
import subprocess

import pytest
import torch

from moe_plugin.megatron.versions import megatron_at_least
from tests.support import exhaustive
from tests.support.mishaps import ending_here, endings
from tests.support.ranks import on_ranks
from tests.support.training import (
    EP,
    PP,
    TP,
    assert_same_curve,
    checkpoint,
    curve,
    files_in,
    made_once,
    read_metrics,
    refusal_here,
    saved_names,
    train,
    train_here,
)

SHARDED = ("ddp.use_distributed_optimizer=true",)
GATHER = (*SHARDED, "ddp.overlap_grad_reduce=true", "ddp.overlap_param_gather=true")
STOCK = "experts.backend=megatron"


def save_only_step_two(run):
    """The run goes on to its end, and the next start repeats all that came after step 2."""
    run._is_due = lambda _: run.progress.step == 2


@pytest.mark.parametrize(
    "options",
    [
        ("model.hidden_dropout=0.1", "model.attention_dropout=0.1"),
        exhaustive((EP, "experts.layout=per_expert")),
        (
            *GATHER,
            "model.bf16=true",
            "ddp.bucket_size=5000",
        ),  # several buckets, which end in padding
        (EP, *SHARDED, "experts.layout=per_expert"),
        ("model.fp16=true", "optimizer.initial_loss_scale=1024"),
        # The router's bias is no parameter, and stays in fp32.
        exhaustive(
            (
                *("model.moe_router_enable_expert_bias=true", "model.bf16=true"),
                *(
                    "model.moe_router_score_function=sigmoid",
                    "model.moe_router_bias_update_rate=0.03",
                ),
                *("data.validation=0.1", "training.eval_batches=1"),
            )
        ),
        # The first steps overflow, so Adam has no state yet, but the scale has fallen.
        exhaustive(
            ("model.fp16=true", "optimizer.initial_loss_scale=1048576", "optimizer.hysteresis=1")
        ),
    ],
    ids=" ".join,
)
def test_a_resumed_run_repeats_the_unbroken_one_exactly(tmp_path, options):
    options = (*options, "training.steps=4", "training.micro_batch_size=4")
    unbroken = train(2, tmp_path, *options, prepare=save_only_step_two)
    assert_same_curve(curve(2, tmp_path, *options), unbroken, tolerance=0)


@pytest.mark.smoke
def test_stock_and_fused_experts_take_turns_with_optimizer_state(tmp_path):
    options = (EP, "training.steps=6", "training.save_interval=2", "training.micro_batch_size=4")
    stock = {"on": "SequentialMLP", "prepare": save_only_step_two}
    wanted = train(2, tmp_path / "stock", *options, STOCK, **stock)
    load = f"training.load={checkpoint(tmp_path / 'stock', 2)}"
    assert_same_curve(train(2, tmp_path / "fused", *options, load), wanted[2:])
    load = f"training.load={checkpoint(tmp_path / 'fused', 4)}"
    back = curve(2, tmp_path / "back", *options, load, STOCK, on="SequentialMLP")
    assert_same_curve(back, wanted[4:])


@pytest.mark.exhaustive
def test_stock_continues_under_the_plugin_at_another_ep_size_and_back(tmp_path):
    options = (*SHARDED, "training.steps=6", "training.save_interval=2")
    wanted = train(2, tmp_path / "stock", *options, EP, STOCK, on="SequentialMLP")
    load = f"training.load={checkpoint(tmp_path / 'stock', 2)}"
    wider = ("model.expert_model_parallel_size=4", "experts.layout=per_expert")
    assert_same_curve(train(4, tmp_path / "fused", *options, load, *wider), wanted[2:])
    load = f"training.load={checkpoint(tmp_path / 'fused', 4)}"
    back = curve(2, tmp_path / "back", *options, load, EP, STOCK, on="SequentialMLP")
    assert_same_curve(back, wanted[4:])


@pytest.mark.slow
def test_optimizer_state_reshards_out_of_tensor_parallelism_into_a_pipeline(tmp_path):
    options = (*SHARDED, EP, "model.add_bias_linear=false", "training.steps=4")
    wanted = train(4, tmp_path / "split", *options, *TP, "training.save_interval=2")
    load = f"training.load={checkpoint(tmp_path / 'split', 2)}"
    assert_same_curve(train(4, tmp_path / "piped", *options, load, PP), wanted[2:])
    # Stock experts on one rank would pair the wrong rows, were the gates not all saved first.
    alone = (
        load,
        "training.load_optimizer=false",
        "training.steps=3",
        "model.add_bias_linear=false",
    )
    assert_same_curve(train(1, tmp_path / "alone", *alone, STOCK, on="SequentialMLP"), wanted[2:3])


def test_state_that_cannot_be_converted_is_refused_with_a_way_on(tmp_path, three_steps):
    wanted = read_metrics(three_steps)
    options = (EP, "training.steps=3", f"training.load={checkpoint(three_steps, 2)}")
    for message in on_ranks(2, refusal_here, tmp_path / "two", *options):
        assert "without expert parallelism" in message
        assert "training.load_optimizer=false" in message
    actual = curve(2, tmp_path / "two", *options, "training.load_optimizer=false")
    assert_same_curve(actual, wanted[2:])


def test_a_restart_keeps_its_own_optimizer_state_whatever_it_started_from(run):
    wanted = read_metrics(run)
    (run / "checkpoints" / "latest_checkpointed_iteration.txt").write_text("1")
    actual = curve(1, run, "training.steps=3", "training.load_optimizer=false")
    assert_same_curve(actual, wanted, tolerance=0)


def test_the_config_decides_the_learning_rate_after_a_resume(run):
    train(1, run, "training.steps=4", "optimizer.lr=1e-12", "optimizer.min_lr=0")
    before, after = on_ranks(1, read_weights, [checkpoint(run, step) for step in (3, 4)])[0]
    assert before
    torch.testing.assert_close(after, before, atol=1e-9, rtol=0)


def read_weights(folders):
    from megatron.core.dist_checkpointing import load_plain_tensors

    states = [load_plain_tensors(str(folder)) for folder in folders]
    return [{k: v.numpy() for k, v in state.items() if k.startswith("decoder")} for state in states]


def test_a_folder_that_is_no_checkpoint(tmp_path):
    [message] = on_ranks(1, refusal_here, tmp_path / "run", f"training.load={tmp_path}")
    assert f"{tmp_path} is not a checkpoint; name a folder such as" in message


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    options = ("training.steps=3", "training.save_interval=1")
    return made_once(tmp_path_factory, "three steps", lambda folder: train(1, folder, *options))


@pytest.fixture
def run(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "run")


def test_pruning_is_off_until_asked_for_and_spares_a_history_that_was_rolled_back(run):
    assert saved_names(run) == ["3", "iter_0000001", "iter_0000002", "iter_0000003"]
    shutil.copytree(checkpoint(run, 3), checkpoint(run, 9))
    train(1, run, "training.steps=4", "training.keep_checkpoints=2")
    assert saved_names(run) == ["4", "iter_0000003", "iter_0000004", "iter_0000009"]


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGE = (flip_a_bit, lambda data: data[: data.rfind(b"\n", 0, -1)], lambda _: b"")


def damage_each_file(run):
    messages = {}
    for path, data in files_in(checkpoint(run, 3)).items():
        for kind, damage in enumerate(DAMAGE):
            path.write_bytes(damage(data))
            messages[path.name, kind] = ending_here(run, "training.steps=4")
        path.write_bytes(data)
    return messages


def test_damage_to_any_file_is_named_and_changes_nothing(run):
    before = files_in(run / "checkpoints"), read_metrics(run)
    [messages] = on_ranks(1, damage_each_file, run)
    assert ("__0_0.distcp", 0) in messages
    for (name, _), message in messages.items():
        assert message.startswith(f"{checkpoint(run, 3)} is damaged: ")
        assert name in message or name == "checksums.sha256"
        assert "go back to step 2: write that number into" in message
    assert (files_in(run / "checkpoints"), read_metrics(run)) == before


@pytest.mark.slow
def test_every_rank_hears_of_a_lost_file_and_the_way_back_works(run):
    wanted = read_metrics(run)
    (checkpoint(run, 3) / "__0_0.distcp").unlink()
    for message in endings(2, run, "training.steps=3"):
        assert "__0_0.distcp cannot be read: No such file or directory" in message
    tracker = run / "checkpoints" / "latest_checkpointed_iteration.txt"
    tracker.write_text("two")
    [message] = endings(1, run, "training.steps=3")
    assert "holds 'two', which is not the step of a whole checkpoint; write" in message
    tracker.write_text("\ufeff2\r\n", encoding="utf-8")
    assert_same_curve(train(1, run, "training.steps=3"), wanted, tolerance=0)
    subprocess.run(["sha256sum", "-c", "checksums.sha256"], cwd=checkpoint(run, 3), check=True)


def refusals(run, changes):
    return [refusal_here(run, *change) for change in changes]


def test_another_model_or_data_order_is_refused_by_name(run):
    before = files_in(run / "checkpoints"), (run / "config.yaml").read_text(), read_metrics(run)
    changes = [
        ("model.num_moe_experts=4", "model.num_layers=1", "model.moe_router_topk=3"),
        ("model.moe_layer_freq=[1,1]",),
        ("model.activation_func=gelu", "model.rotary_base=500", "optimizer.lr=0.1"),
        ("training.seed=1", "data.sequence_length=8", "data.validation=0.1"),
    ]
    [[shapes, keys, mathematics, order]] = on_ranks(1, refusals, run, changes)
    for line in ("num_moe_experts was 8, is now 4", "num_layers was 2", "moe_router_topk was 2"):
        assert f"\n  model.{line}" in shapes
    assert "\n  model.moe_layer_freq was 1, is now [1, 1]" in keys
    assert mathematics.splitlines()[1:-1] == [
        "  model.activation_func was silu, is now gelu",
        "  model.rotary_base was 10000, is now 500",
    ]
    assert order.splitlines()[1:-1] == [
        "  training.seed was 1234, is now 1",
        "  data.sequence_length was 16, is now 8",
        "  data.validation was None, is now 0.1",
    ]
    after = files_in(run / "checkpoints"), (run / "config.yaml").read_text(), read_metrics(run)
    assert after == before


def log_of(folder, *overrides):
    logging.basicConfig(filename=(log := folder.with_suffix(".log")), force=True)
    logging.getLogger("moe_plugin").setLevel(logging.INFO)
    assert ending_here(folder, "training.steps=4", *overrides) is None
    return log.read_text()


@pytest.mark.slow
def test_other_changes_go_ahead_and_are_logged(run):
    defaults = ("model.kv_channels=16", "model.num_query_groups=4")
    [log] = on_ranks(1, log_of, run, "training.global_batch_size=4", *defaults)
    assert "training.global_batch_size was 8, is now 4" in log


@pytest.mark.slow
def test_a_new_run_may_change_the_order_and_with_the_weights_alone_the_mathematics(run):
    branch = (f"training.load={checkpoint(run, 3)}", "training.seed=1")
    assert "training.seed was 1234" in on_ranks(1, log_of, run.with_name("data"), *branch)[0]
    longer = (run.with_name("longer"), *branch, "model.rotary_base=500")
    assert "training.load_optimizer=false" in on_ranks(1, refusal_here, *longer)[0]
    [log] = on_ranks(1, log_of, *longer, "training.load_optimizer=false")
    assert "model.rotary_base was 10000, is now 500" in log


@pytest.mark.current
def test_each_compared_field_is_one_that_megatron_has():
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import MLATransformerConfig

    from moe_plugin.megatron.versions import megatron_at_least
    from moe_plugin.training.checkpoint.compatibility import ARCHITECTURE
    from moe_plugin.training.config.megatron_config import GPTOptions

    if not megatron_at_least("0.21"):
        pytest.skip("some of the fields are new in megatron-core 0.21")
    known = MLATransformerConfig.__dataclass_fields__ | GPTOptions.__dataclass_fields__
    read_by_name = re.findall(r'"(yarn_\w+)"', inspect.getsource(GPTModel))
    assert {*ARCHITECTURE} <= {*known, *read_by_name}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "optimizer"),
    [("[0,1]", ()), ("[0,1]", GATHER), ("[1,0]", (*GATHER, "model.bf16=true"))],
)
def test_resuming_with_a_stage_that_has_no_experts(tmp_path, layers, optimizer):
    options = (PP, EP, f"model.moe_layer_freq={layers}", *optimizer, "training.steps=3")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    on_ranks(4, train_here, whole, *options, "training.save_interval=1")
    on_ranks(4, train_here, resumed, *options, f"training.load={checkpoint(whole, 1)}")
    assert_same_curve(read_metrics(resumed), read_metrics(whole)[1:], tolerance=0)


@pytest.mark.current
@pytest.mark.skipif(not megatron_at_least("0.18"), reason="Megatron interleaves from 0.18")
def test_a_run_may_change_how_gate_and_up_are_interleaved(tmp_path):
    common = ("model.bf16=true", *SHARDED)
    wanted = curve(2, tmp_path / "plain", *common, "training.steps=4")
    for steps, size in ((1, 8), (2, "null"), (4, 4)):
        interleave = f"model.moe_mlp_glu_interleave_size={size}"
        actual = train(2, tmp_path / "run", *common, interleave, f"training.steps={steps}")
    assert_same_curve(actual, wanted)
