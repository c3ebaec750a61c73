"""The balancing loss of a run that starts from a published model, against transformers' own."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from moe_plugin.errors import SettingError
from moe_plugin.training.weights.published import read_config, training_defaults
from tests.support import exhaustive
from tests.support.families import tiny_config
from tests.support.training import EP, PP, TP
from tests.training.weights.support import export, load, publish, refusal, start

# Adam's first step is lr * g / (|g| + eps), so this one subtracts the gradient from the weights.
PLAIN_STEP = ("optimizer.lr=1e7", "optimizer.adam_eps=1e7", "training.lr_decay_style=constant")
PLAIN_STEP += ("optimizer.weight_decay=0", "optimizer.clip_grad=0")
RECOMPUTED = ("model.recompute_granularity=full", "model.recompute_method=uniform")
RECOMPUTED += ("model.recompute_num_layers=1",)
WHOLE_EXPERTS = "model.expert_tensor_parallel_size=1"
ON = {"output_router_logits": True, "router_aux_loss_coef": 0.9, "num_hidden_layers": 3}
TYPE, COEFFICIENT = "moe_router_load_balancing_type", "moe_aux_loss_coeff"
ACROSS = "moe_aux_loss_across_layers"


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "layout"),
    [
        ("qwen3_moe", ON | {"mlp_only_layers": [1]}, 1, ()),
        pytest.param("gpt_oss", {"router_aux_loss_coef": 0.9}, 1, (), marks=pytest.mark.slow),
        pytest.param("gpt_oss", ON, 2, (*TP, WHOLE_EXPERTS, *RECOMPUTED), marks=pytest.mark.slow),
        exhaustive("qwen3_moe", ON, 2, (EP,)),
        exhaustive("mixtral", ON, 1, ("experts.backend=megatron",)),
        exhaustive("deepseek_v3", {"output_router_logits": True}, 1, ()),
    ],
    ids=str,
)
def test_a_step_follows_transformers_gradient(tmp_path, family, changes, ranks, layout):
    model, run = publish(tmp_path / "in", family, **changes), tmp_path / "run"
    [(line, tokens, labels)] = start(ranks, run, tmp_path / "in", *PLAIN_STEP, *layout)

    balancing = []
    for inputs, targets in zip(tokens.split(2), labels.split(2), strict=True):  # micro-batches
        output = model(inputs, labels=targets, shift_labels=targets)
        (output.loss * len(inputs) / len(tokens)).backward()
        balancing.append(output.loss - cross_entropy(output.logits.mT, targets))
    added = float(torch.stack(balancing).mean().detach())
    logged = line.get("load_balancing_loss", 0) * model.config.num_experts_per_tok
    assert 0.9 * logged == pytest.approx(added, abs=1e-5)
    assert (added > 1) == (changes.items() >= ON.items())

    trained = load(export(run, tmp_path / "out"))
    for (name, before), after in zip(model.named_parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=2e-6, rtol=1e-4, msg=name)
    torch.testing.assert_close(dict(trained.named_buffers()), dict(model.named_buffers()))


@pytest.mark.parametrize(
    ("asked", "stated", "wanted"),
    [
        (False, {}, {TYPE: "none", COEFFICIENT: 0}),
        (False, {TYPE: "seq_aux_loss"}, {TYPE: "aux_loss", COEFFICIENT: 0.6}),
        (False, {ACROSS: True}, {TYPE: "aux_loss", COEFFICIENT: 0.6, ACROSS: True}),
        (True, {}, {TYPE: "aux_loss", COEFFICIENT: 0.6, ACROSS: True}),
        (True, {COEFFICIENT: 0.01}, {TYPE: "aux_loss", COEFFICIENT: 0.6}),
    ],
    ids=str,
)
def test_the_default_strength_is_transformers_in_megatrons_units(tmp_path, asked, stated, wanted):
    tiny_config("mixtral", **ON | {"output_router_logits": asked}).save_pretrained(tmp_path)
    defaults = training_defaults(read_config(tmp_path)[0], stated)
    assert {k: defaults[k] for k in (TYPE, COEFFICIENT, ACROSS) if k in defaults} == wanted


@pytest.mark.parametrize(
    ("family", "changes"), [("deepseek_v3", {}), ("mixtral", {"router_aux_loss_coef": 0.0})]
)
def test_a_loss_that_is_asked_for_needs_a_coefficient(tmp_path, family, changes):
    tiny_config(family, **changes).save_pretrained(tmp_path)
    config, _ = read_config(tmp_path)
    with pytest.raises(SettingError, match=f"seq_aux_loss has no coefficient.*model.{COEFFICIENT}"):
        training_defaults(config, {TYPE: "seq_aux_loss"})
    assert ACROSS not in training_defaults(config, {TYPE: "seq_aux_loss", COEFFICIENT: 1e-4})


@pytest.mark.exhaustive
def test_a_pipeline_is_told_how_to_balance_each_layer_instead(tmp_path):
    source, run = tmp_path / "in", tmp_path / "run"
    publish(source, "mixtral", **ON | {"num_hidden_layers": 2})
    remedy = f"model.{ACROSS}=false"
    assert f"Set {remedy}" in refusal(run, source, PP, ranks=2)
    [(line, *_)] = start(2, run, source, PP, remedy)
    assert line["load_balancing_loss"] >= 1
