"""Megatron-Bridge's real code, in a process that has loaded Transformer Engine's."""

import os
import sys
from unittest import mock

import pytest

ON_THE_CPU = {"use_cpu_initialization": True, "gradient_accumulation_fusion": False}
ON_THE_CPU |= {"bias_dropout_fusion": False}


def import_bridge():
    if not (folder := os.environ.get("MOE_PLUGIN_TEST_BRIDGE")):
        reason = "needs Megatron-Bridge in MOE_PLUGIN_TEST_BRIDGE, as in .ci/run"
        pytest.skip(reason, allow_module_level=True)
    sys.path.append(folder)
    stand_in_for("datasets")  # It is large, and only for Bridge's corpora.
    import megatron.bridge  # noqa: F401

    # Its checkpoints import these, to restore quantised models.
    stand_in_for("modelopt", "modelopt.torch", "modelopt.torch.opt", "modelopt.torch.opt.plugins")


def stand_in_for(*modules):
    for name in modules:
        sys.modules.setdefault(name, mock.MagicMock(__spec__=sys.__spec__, __path__=[]))


def built(provider):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    provider.finalize()
    provider.initialize_model_parallel(seed=0)
    with mock.patch("torch.cuda.is_available", return_value=True):
        return provider.provide_distributed_model(wrap_with_ddp=False)
