"""What a run reports."""

import io
import logging
import sys
from signal import SIGKILL

import pytest
import torch

from tests.support import exhaustive
from tests.support.corpora import write_corpus
from tests.support.mishaps import SignalInStep, endings
from tests.support.ranks import on_ranks
from tests.support.training import (
    EP,
    LATENT,
    PP,
    SHARDED,
    TP,
    assert_same_curve,
    checkpoint,
    read_metrics,
    train,
    train_here,
)

VALIDATED = ("data.validation=0.1", "training.eval_batches=2", "training.steps=3")
INTERLEAVED = (PP, "model.virtual_pipeline_model_parallel_size=2")
MIXED = ("model.num_layers=4", "model.moe_layer_freq=[0,1,1,1]")


def test_validation_comes_at_its_interval_and_at_the_end_and_leaves_training_alone(tmp_path):
    options = (*VALIDATED, "model.hidden_dropout=0.1", "model.num_layers=1")
    curve = train(1, tmp_path / "often", *options, "training.eval_interval=2")
    plain = train(1, tmp_path / "once", *options)
    assert_same_curve(curve, plain, tolerance=0)
    assert ["validation_loss" in line for line in curve] == [False, True, True]
    assert curve[1]["validation_loss"] > curve[2]["validation_loss"] == plain[2]["validation_loss"]
    assert [line["expert_load"] for line in curve] == [line["expert_load"] for line in plain]
    assert list(curve[0]) == [
        *("step", "loss", "grad_norm", "lr", "tokens_per_second", "tflops_per_device"),
        *("seq_load_balancing_loss", "expert_load", "max_expert_load"),
    ]


@pytest.mark.slow
def test_validation_loss_is_the_loss_of_those_samples_without_dropout(tmp_path):
    one_batch = write_corpus(tmp_path / "batch", [range(8 * 16 + 1)])
    dropout = ("model.hidden_dropout=0.5", f"data.validation={one_batch}", "training.steps=1")
    [first] = train(1, tmp_path / "first", *dropout)
    load = f"training.load={checkpoint(tmp_path / 'first', 1)}"
    [second] = train(1, tmp_path / "second", f"data.blend={one_batch}", load, "training.steps=2")
    assert first["validation_loss"] == pytest.approx(second["loss"], abs=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        exhaustive(INTERLEAVED),
        exhaustive((EP, *SHARDED)),
        exhaustive((*TP, "model.expert_tensor_parallel_size=1")),
        exhaustive(
            (
                "model.recompute_granularity=full",
                *("model.recompute_method=block", "model.recompute_num_layers=2"),
            )
        ),
    ],
    ids=["interleaved PP", "EP with a sharded optimizer", "TP", "some layers recomputed"],
)
def test_the_figures_do_not_depend_on_the_layout(stock, tmp_path, layout):
    shared, wanted = stock(*MIXED, *VALIDATED[:2], "training.eval_interval=1", steps=2)
    for line, alone in zip(train(2, tmp_path, *shared, *layout), wanted, strict=True):
        for name in ("loss", "validation_loss", "expert_load", "max_expert_load"):
            assert line[name] == pytest.approx(alone[name], abs=1e-4), name
        flops = [each["tflops_per_device"] / each["tokens_per_second"] for each in (line, alone)]
        assert 2 * flops[0] == pytest.approx(flops[1], rel=1e-9, abs=0)


def rows_that_the_experts_got(folder):
    rows = {}

    def watch(run):
        for name, module in run.model[0].named_modules():
            if name.endswith(".experts"):
                calls = rows[name] = []
                module.register_forward_pre_hook(lambda _, inputs, to=calls: to.append(inputs[3]))

    train_here(folder, *MIXED, "training.steps=1", prepare=watch)
    return [torch.cat([call.indices for call in calls]).sum(0).tolist() for calls in rows.values()]


def test_expert_load_is_what_the_experts_got(tmp_path):
    [layers] = on_ranks(1, rows_that_the_experts_got, tmp_path)
    [line], routed = read_metrics(tmp_path), 8 * 16 * 2
    assert [sum(layer) for layer in layers] == [routed] * 3
    shares = [sum(expert) / (3 * routed) for expert in zip(*layers, strict=True)]
    assert line["expert_load"] == pytest.approx(shares)
    assert line["max_expert_load"] == pytest.approx(max(map(max, layers)) / (routed / 8))


def test_routes_given_as_indices_are_counted_too():
    from moe_plugin.training.metrics.routers import _count

    rows = torch.zeros(3, dtype=torch.int64)
    _count(rows, torch.nn.Module(), (), (None, torch.tensor([[2, 0], [2, -1]], dtype=torch.int16)))
    assert rows.tolist() == [1, 0, 2]


def counted_flops(folder, *overrides):
    from torch.utils.flop_counter import FlopCounterMode

    counted = []

    def count(run):
        batch = run.samples.micro_batches(0, 2, 2)[0]
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            run.model[0](batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
        counted.append(counter.get_total_flops())

    train_here(folder, *overrides, "experts.backend=megatron", "training.steps=1", prepare=count)
    return counted[0]


@pytest.mark.parametrize(
    ("model", "masked"),
    [
        (("model.moe_shared_expert_intermediate_size=24", "model.num_query_groups=2"), 2 * 120),
        exhaustive(("model.gated_linear_unit=false", "model.activation_func=gelu"), 2 * 120),
        exhaustive(LATENT, 2 * 120),  # its keys and values together are as wide as the others'
        # In the first layer, the 16 tokens attend to 1 + 2 + 3 + 13 * 4 = 58 of 256 places.
        exhaustive(("model.window_size=[3,0]", "model.window_attn_skip_freq=2"), 198 + 120),
    ],
)
def test_flops_are_those_that_pytorch_counts_less_the_masked_ones(tmp_path, model, masked):
    layers = ("model.moe_layer_freq=[0,1]", "model.add_bias_linear=false")
    [forward] = on_ranks(1, counted_flops, tmp_path, *layers, *model)
    [line] = read_metrics(tmp_path)
    per_sample = forward / 2 - masked * 4 * 64
    per_token = line["tflops_per_device"] * 1e12 / line["tokens_per_second"]
    assert per_token == pytest.approx(3 * per_sample / 16)


def test_tensorboard_holds_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = (*VALIDATED, "model.num_layers=1", "training.steps=5", "training.save_interval=2")
    assert endings(1, tmp_path, *options, prepare=SignalInStep(SIGKILL, 4, rank=0)) == [SIGKILL]
    assert len(read_metrics(tmp_path)) == 3
    [events] = (tmp_path / "tensorboard").iterdir()
    with events.open("ab") as file:
        file.write(b"torn")
    curve = train(1, tmp_path, *options)

    board = EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0}).Reload()
    for name in curve[-1].keys() - {"step", "expert_load"}:
        wanted = [(line["step"], pytest.approx(line[name])) for line in curve if name in line]
        assert [(event.step, event.value) for event in board.Scalars(name)] == wanted
    loads = [event.histogram_value.bucket for event in board.Histograms("expert_load")]
    assert loads == [line["expert_load"] for line in curve]


@pytest.mark.parametrize("terminal", [False, True])
def test_a_bar_on_a_terminal_and_plain_lines_elsewhere(monkeypatch, caplog, terminal):
    from moe_plugin.training.metrics import screen

    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: terminal
    monkeypatch.setattr(screen.time, "monotonic", lambda: 4 * step)
    caplog.set_level(logging.INFO, "moe_plugin")
    figures = {"loss": 2, "grad_norm": None, "lr": 1, "tokens_per_second": 1e4}
    step = 0
    with screen.screen(0, 6) as show:
        for step in range(1, 7):
            show({"step": step, "tflops_per_device": 3, **figures})
    if terminal:
        assert "6/6" in stream.getvalue().split("\r")[-1]
        assert not caplog.messages
    else:
        assert not stream.getvalue()
        assert [message.split()[1] for message in caplog.messages] == ["1/6", "4/6", "6/6"]
