"""`offload_modules`, through Megatron's own manager."""

import warnings
from unittest import mock

import pytest
import torch

from tests.support.gpt_job import Job, gpt
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks


def offload(backend, modules):
    from megatron.core.pipeline_parallel import fine_grained_activation_offload as offloading

    handler, moved = offloading.ChunkOffloadHandler, []
    move, empty = handler.offload, torch.empty

    def watched(self, tensor, *args, **kwargs):
        moved.append(tuple(tensor.shape))
        return move(self, tensor, *args, **kwargs)

    plugin, settings = {"backend": backend, "delay_wgrad": True}, {"moe_ffn_hidden_size": 24}
    with gpt(plugin, **settings) as model:
        wanted = Job(with_ddp(model, model.config)).curve()
    settings |= {"fine_grained_activation_offloading": True, "min_offloaded_tensor_size": 100}
    with (
        mock.patch.object(handler, "offload", watched),
        mock.patch.object(handler, "_can_manage_tensor_for_offload", staticmethod(_is_activation)),
        mock.patch.object(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k)),
        warnings.catch_warnings(record=True) as caught,
        gpt(plugin, offload_modules=modules, **settings) as model,
    ):
        assert Job(with_ddp(model, model.config)).curve() == wanted
    assert {(32, 16), (64, 48)} <= set(moved)  # the tokens and h
    return any("offload both" in str(warning.message) for warning in caught)


def _is_activation(tensor):
    """Megatron also asks that it is on a GPU."""
    return not isinstance(tensor, torch.nn.Parameter)


@pytest.mark.parametrize(
    ("backend", "modules"), [("torch", ["expert_fc1"]), ("te", ["expert_fc1", "moe_act"])], ids=str
)
def test_what_the_experts_keep_is_moved_and_no_bit_changes(backend, modules):
    assert on_ranks(1, offload, backend, modules) == [len(modules) == 1]
