"""The auxiliary losses in the metrics, the WSD schedule and the profiler."""

import gzip
import json

import pytest
import torch

from moe_plugin.errors import SettingError
from moe_plugin.training.config import load_config
from tests.support.training import EP, PP, TINY, TP, curve
from tests.training.test_document_mask import FULL
from tests.training.weights.support import publish, start

LOSSES = (
    "model.moe_router_load_balancing_type=[aux_loss,seq_aux_loss,global_aux_loss]",
    "model.moe_aux_loss_coeff=[0.1,0.2,0.3]",
    "model.moe_z_loss_coeff=0.01",
)


def balance(logits):
    """Switch Transformer's loss for the top 2 of these tokens: 1 if they are even."""
    shares = torch.bincount(logits.topk(2).indices.flatten(), minlength=4) / (2 * len(logits))
    return 4 * shares @ logits.softmax(-1).mean(0)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, (EP, *FULL)), pytest.param(4, (*TP, PP), marks=pytest.mark.slow)],
)
def test_the_auxiliary_losses_are_their_formulas_without_coefficients(tmp_path, ranks, layout):
    model, replicas = publish(tmp_path / "in", "mixtral"), 2 if EP in layout else 1
    batch = f"training.global_batch_size={2 * replicas}"
    [(line, tokens, _)] = start(ranks, tmp_path / "run", tmp_path / "in", *LOSSES, *layout, batch)
    with torch.no_grad():
        logits = torch.stack(model(tokens, output_router_logits=True).router_logits)
    wanted = {"z_loss": float(logits.logsumexp(-1).square().mean())}
    for prefix, size in (("seq_", 16), ("", 32), ("global_", 32 * replicas)):
        each = torch.stack([*map(balance, logits.view(-1, size, 4))])
        wanted[f"{prefix}load_balancing_loss"] = float(each.mean())
    assert {name: line[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)


def test_the_wsd_schedule_and_a_window_under_the_profiler(tmp_path):
    schedule = ("training.lr_decay_style=wsd", "training.lr_wsd_decay_steps=2")
    schedule += ("training.steps=6", "training.lr_warmup_steps=2", "training.lr_decay_steps=null")
    lines = curve(
        1, tmp_path, *schedule, "training.profile_steps=[2,3]", "training.global_batch_size=2"
    )
    wanted = [2.5e-3, 5e-3, 5e-3, 5e-3, 2.75e-3, 5e-4]
    assert [line["lr"] for line in lines] == pytest.approx(wanted)
    [trace] = (tmp_path / "profile").iterdir()
    assert trace.name == "steps2-3.rank0.json.gz"
    names = [
        event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    ]
    assert names.count("_GroupedMLPBackward") == 2 * 2  # steps and layers


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lr_decay_style=WSD"], "set WSD and its steps, or neither"),
        (["lr_wsd_decay_steps=5"], "set WSD and its steps, or neither"),
        (["lr_decay_style=WSD", "lr_wsd_decay_steps=295"], "more than the 290 steps"),
        (["profile_steps=[3,2]"], r"write \[first, last\]"),
    ],
)
def test_settings_that_cannot_be_followed(overrides, message):
    with pytest.raises(SettingError, match=message):
        load_config(TINY, [f"training.{each}" for each in overrides])
