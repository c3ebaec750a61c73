"""The real model builders of the stacks on Megatron, switched on as the docs say."""

import functools
import os
import types
from unittest import mock

import pytest
import torch
from megatron.core.transformer.enums import AttnBackend
from transformers import AutoConfig, AutoModelForCausalLM

from moe_plugin.errors import SettingError
from tests.support.bridge import ON_THE_CPU, stand_in_for
from tests.support.gpt_job import experts_of
from tests.support.ranks import on_ranks
from tests.support.stacks import folder_of, save_chat_model, use_stack
from tests.support.te_source import run_tes_own_layers

pytestmark = pytest.mark.exhaustive
WITHOUT_A_GPU = ON_THE_CPU | {"moe_permute_fusion": False, "apply_rope_fusion": False}


def assert_gives(wanted, model, tokens):
    layer = next(each for name, each in model.named_modules() if name.endswith(".mlp"))
    assert (type(layer.experts).__name__, layer.experts.backend_name) == ("FusedExperts", "te")
    assert (layer(tokens)[0] - wanted).norm() < 0.02 * wanted.norm()  # bf16's rounding


def build_with_verl(stack, folder, check):
    os.environ["VERL_USE_EXTERNAL_MODULES"] = "moe_plugin.startup"
    use_stack(stack)
    stand_in_for("megatron.energon")
    run_tes_own_layers()
    from megatron.bridge import AutoBridge
    from verl.utils import megatron_utils as verl

    bridge = AutoBridge.from_hf_pretrained(folder)
    provider = bridge.to_megatron_provider(load_weights=False)
    provider.apply_overrides_and_finalize(torch.bfloat16, WITHOUT_A_GPU)
    provider.initialize_model_parallel(seed=0)
    with mock.patch("torch.cuda.is_available", return_value=True):
        models, _ = verl.make_megatron_module(
            verl.McoreModuleWrapperConfig(), None, bridge.hf_pretrained.config, bridge, provider
        )
    bridge.load_hf_weights(models)
    check(models[0])

    for buffer in models[0].buffers:  # verl would pin this, which needs a GPU.
        buffer.param_data.cpu_data = torch.empty_like(buffer.param_data)
        buffer.param_data_size = buffer.param_data.numel()
    with mock.patch.object(verl, "get_torch_device"):
        verl.offload_megatron_model_to_cpu(models)
        assert experts_of(models[0])[0].linear_fc1.weight0.untyped_storage().size() == 0
        verl.load_megatron_model_to_gpu(models)
    check(models[0])


def build_with_ms_swift(stack, folder, check):
    import moe_plugin

    moe_plugin.enable()
    torch.jit.script = lambda function: function  # It cannot compile what CPU mode has patched.
    use_stack(stack)
    run_tes_own_layers()
    from megatron.core import parallel_state, tensor_parallel
    from swift.megatron.model.utils import get_mcore_model
    from swift.megatron.utils.utils import get_target_modules

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)

    class Arguments(types.SimpleNamespace):
        def __getattr__(self, name):
            return None

    arguments = Arguments(
        megatron_model_meta=types.SimpleNamespace(model_type="gpt", is_multimodal=False),
        torch_dtype=torch.bfloat16,
        bf16=True,
        moe_grouped_gemm=True,
        padded_vocab_size=256,
        attention_backend=AttnBackend.unfused,
        target_modules=["all-linear"],
        **WITHOUT_A_GPU,
    )
    with mock.patch("torch.cuda.is_available", return_value=True):
        [model] = get_mcore_model(arguments, AutoConfig.from_pretrained(folder))
    model.config.bridge.load_weights([model], folder)
    check(model)
    with pytest.raises(SettingError, match="all-linear would leave out the fused experts"):
        get_target_modules(arguments, model)


def build_and_compare(build, stack, folder):
    published = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tokens = torch.randn(8, 1, 32, dtype=torch.bfloat16, generator=torch.Generator().manual_seed(0))
    wanted = published.model.layers[0].mlp(tokens).float()
    build(stack, folder, functools.partial(assert_gives, wanted, tokens=tokens))


@pytest.mark.parametrize(
    ("stack", "build"), [("verl", build_with_verl), ("ms-swift", build_with_ms_swift)]
)
def test_the_stacks_builder_gets_the_fused_experts_and_loads_their_weights(tmp_path, stack, build):
    folder = folder_of(stack)
    save_chat_model(tmp_path)
    on_ranks(1, build_and_compare, build, folder, str(tmp_path))
