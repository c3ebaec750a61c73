"""Published weights, latent attention and masked documents on Transformer Engine's own layers."""

from unittest import mock

import pytest

from tests.support.families import FAMILIES, loss_of
from tests.support.te_source import run_tes_own_layers
from tests.training.test_document_mask import assert_documents_are_apart, write_documents
from tests.training.weights.support import export, load, publish, start, start_here

ON_TE = ("model.attention_backend=unfused", "model.moe_permute_fusion=false")
ON_TE += ("model.moe_aux_loss_coeff=0", "experts.backend=torch")


def start_on_te(*arguments):
    def check(run):
        assert "TEDotProductAttention" in {type(each).__name__ for each in run.model[0].modules()}

    run_tes_own_layers()
    with mock.patch("torch.cuda.is_available", return_value=True):
        return start_here(*arguments, prepare=check)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_with_masked_documents_and_on_through_the_local_layers(tmp_path, family):
    model, data = publish(tmp_path / "in", family), write_documents(tmp_path / "data")
    run, source = tmp_path / "run", tmp_path / "in"
    [step] = start(1, run, source, *data, *ON_TE, train=start_on_te)
    assert_documents_are_apart(model, *step)

    load_it = f"training.load={run}/checkpoints/iter_0000001", "training.load_optimizer=false"
    local = "model.transformer_impl=local", "training.steps=2"
    [(line, *batch)] = start(1, tmp_path / "local", source, *load_it, *local, train=start_local)
    trained = load(export(run, tmp_path / "out"))
    assert line["loss"] == pytest.approx(loss_of(trained, *batch), abs=1e-5)


def start_local(*arguments):
    run_tes_own_layers()
    return start_here(*arguments)
