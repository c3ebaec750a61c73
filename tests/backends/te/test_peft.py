"""`te` takes no LoRA factors, so peft must go on merging them."""

import pytest
import torch

from tests.support.cases import make_batch
from tests.support.te_layers import make_layer, skip_module_without_te

skip_module_without_te()


@pytest.mark.usefixtures("backend")
def test_adapters_reach_te_as_merged_weights():
    import peft

    config = peft.LoraConfig(
        target_modules=[], target_parameters=["linear_fc2.weight"], init_lora_weights=False
    )
    model = peft.get_peft_model(layer := make_layer("te"), config)
    y = (batch := make_batch(layer, [5, 0, 9, 3])).step(model)
    assert layer._engine.last.name == "te"
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    torch.testing.assert_close(y, batch.forward(model.merge_and_unload()))
