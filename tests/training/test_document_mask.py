"""`data.mask_documents`, against transformers' model on each document alone."""

import itertools

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from tests.support import exhaustive
from tests.support.families import loss_of
from tests.support.training import PP, TP
from tests.training.weights.support import publish, refusal, start

FULL = ("model.recompute_granularity=full", "model.recompute_method=uniform")
FULL += ("model.recompute_num_layers=1",)


def write_documents(prefix):
    """Each starts with token 0, and has no other."""
    builder, random = IndexedDatasetBuilder(f"{prefix}.bin"), np.random.default_rng(0)
    for length in random.choice([1, 2, 7, 11, 40], 60):
        builder.add_document(torch.tensor([0, *random.integers(1, 256, length - 1)]), [length])
    builder.finalize(f"{prefix}.idx")
    return f"data.blend={prefix}", "data.mask_documents=true"


def assert_documents_are_apart(model, line, tokens, labels):
    logits = []
    for sample in tokens:
        bounds = sorted({0, len(sample), *(sample == 0).nonzero().flatten().tolist()})
        logits += [model(sample[None, a:b]).logits[0] for a, b in itertools.pairwise(bounds)]
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), labels.flatten())
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert abs(line["loss"] - loss_of(model, tokens, labels)) > 1e-3


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gpt_oss", (PP, *FULL)),
        exhaustive("mixtral", (PP, "model.virtual_pipeline_model_parallel_size=2")),
        pytest.param(
            "deepseek_v3", (*TP, "model.recompute_granularity=selective"), marks=pytest.mark.slow
        ),
    ],
)
def test_attention_stays_within_documents(tmp_path, family, layout):
    model, data = (
        publish(tmp_path / "in", family, num_hidden_layers=4 if family == "mixtral" else 2),
        write_documents(tmp_path / "data"),
    )
    [step] = start(
        2, tmp_path / "run", tmp_path / "in", *data, *layout, "model.moe_aux_loss_coeff=0"
    )
    assert_documents_are_apart(model, *step)


def test_a_softmax_that_would_ignore_the_mask_is_refused(tmp_path):
    publish(tmp_path / "in")
    settings = ("data.mask_documents=true", "model.masked_softmax_fusion=true")
    assert "would ignore data.mask_documents" in refusal(
        tmp_path / "run", tmp_path / "in", *settings
    )
