"""Optimizer state in `dp_reshardable`, where every kind of expert has the same total size."""

import os
import subprocess
import sys
import types
import warnings
from unittest import mock

import pytest
import torch

from moe_plugin.errors import SettingError
from tests.support import exhaustive
from tests.support.moe_layer import moe_layer, with_ddp
from tests.support.ranks import RankError, on_ranks
from tests.support.training import ROOT

STOCK, PER_EXPERT, STACKED = {"stock": True}, {}, {"plugin": {"layout": "stacked"}}


def run(experts, steps, load=None, save=None, flags=None, kind="dp_reshardable"):
    """Train one MoELayer as a job would, and return its losses."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from moe_plugin.megatron.compat.optimizer_state import loadable_torch_adam

    if flags:
        defaults = {"optimizer": "adam", "use_distributed_optimizer": True, "finetune": False}
        args = types.SimpleNamespace(**defaults, dist_ckpt_optim_fully_reshardable=True, **flags)
        sys.modules["megatron.training.global_vars"] = types.SimpleNamespace(_GLOBAL_ARGS=args)
    with moe_layer(**experts, add_bias_linear=False) as layer:
        ddp = with_ddp(layer, layer.config, use_distributed_optimizer=True)
        config = OptimizerConfig(lr=0.01, use_distributed_optimizer=True)
        optimizer = get_megatron_optimizer(config, [ddp])
        metadata = {
            "distrib_optim_sharding_type": kind,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }

        def state(is_loading, with_optimizer=True):
            state = {"model": layer.sharded_state_dict(metadata=metadata)}
            if with_optimizer:
                state["optimizer"] = optimizer.sharded_state_dict(
                    state, is_loading, metadata=metadata
                )
            return state

        if load and flags and flags["no_load_optim"]:
            layer.load_state_dict(dist_checkpointing.load(state(True, False), str(load))["model"])
            optimizer.reload_model_params()
        elif load:
            with loadable_torch_adam(optimizer):
                loaded = dist_checkpointing.load(state(True), str(load))
                layer.load_state_dict(loaded["model"])
                optimizer.load_state_dict(loaded["optimizer"])
        losses = []
        for step in steps:
            ddp.zero_grad_buffer()
            x = torch.randn(32, 1, 16, generator=torch.Generator().manual_seed(step))
            loss = (ddp(x)[0] - x).square().mean()
            loss.backward()
            ddp.finish_grad_sync()
            optimizer.step()
            losses.append(loss.item())
        if save:
            dist_checkpointing.save(state(False), str(save))
        return losses


@pytest.mark.smoke
@pytest.mark.parametrize("kind", ["dp_reshardable", exhaustive("dp_zero_gather_scatter")])
def test_per_expert_resumes_from_its_own_state_and_sequential_mlp_refuses_it(tmp_path, kind):
    wanted = on_ranks(2, run, PER_EXPERT, range(6), kind=kind)
    on_ranks(2, run, PER_EXPERT, range(2), save=tmp_path, kind=kind)
    resumed = on_ranks(2, run, PER_EXPERT, range(2, 6), load=tmp_path, kind=kind)
    assert resumed == [losses[2:] for losses in wanted]
    # These ranks never call the plugin's patches for any job.
    with pytest.raises(RankError, match=r"AssertionError: .*order of moe_plugin's experts"):
        on_ranks(2, run, STOCK, [2], load=tmp_path, kind=kind)
    flags = {"no_load_optim": True}
    [losses] = on_ranks(1, run, STOCK, [2], load=tmp_path, flags=flags, kind=kind)
    assert losses == pytest.approx(wanted[0][2:3], abs=1e-6)


def save_without_the_note_and_resume(folder):
    from moe_plugin.megatron.flat_optimizer import FlatOptimizerGuard

    with mock.patch.object(FlatOptimizerGuard, "reorders", False):
        run(PER_EXPERT, range(2), save=folder)
    assert run(PER_EXPERT, range(2, 4), load=folder) == run(PER_EXPERT, range(4))[2:]


def test_state_from_a_release_that_wrote_no_note_still_loads(tmp_path):
    on_ranks(1, save_without_the_note_and_resume, tmp_path)


@pytest.mark.parametrize("experts", [PER_EXPERT, STACKED], ids=["per_expert", "stacked"])
def test_sequential_state_is_refused_and_its_weights_are_not(tmp_path, experts):
    [wanted] = on_ranks(1, run, STOCK, range(3))
    on_ranks(1, run, STOCK, range(2), save=tmp_path)
    with pytest.raises(RankError, match=r"SettingError: .*would load scrambled.*--no-load-optim"):
        on_ranks(1, run, experts, [2], load=tmp_path, flags={"no_load_optim": False})
    [losses] = on_ranks(1, run, experts, [2], load=tmp_path, flags={"no_load_optim": True})
    assert losses == pytest.approx(wanted[2:], abs=1e-6)


@pytest.mark.current
def test_per_expert_has_the_buffers_of_the_real_te_grouped_mlp(tmp_path):
    if not (te := os.environ.get("MOE_PLUGIN_TEST_TE")):
        pytest.skip("needs Transformer Engine's source in MOE_PLUGIN_TEST_TE, as .ci/run sets up")
    command = [sys.executable, "-m", "tests.support.te_exchange", te, tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "exchanged 18 parameters" in done.stdout, done.stderr[-5000:]


def describe_state(experts):
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    with moe_layer(**experts) as layer, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            layer.experts.sharded_state_dict(metadata=metadata)
        except SettingError as error:
            return f"error: {error}"
        return f"warning: {caught[0].message}"


def save_frozen_experts():
    with moe_layer(**STACKED) as layer:
        layer.experts.requires_grad_(False)
        layer.sharded_state_dict(metadata={"distrib_optim_sharding_type": "dp_reshardable"})
        return layer.experts._flat_optimizer.reorders


def test_frozen_experts_have_no_state_to_scramble():
    """A LoRA job would otherwise be stopped by its first checkpoint."""
    assert on_ranks(1, save_frozen_experts) == [False]


@pytest.mark.parametrize(("experts", "kind"), [(STACKED, "error"), (PER_EXPERT, "warning")])
def test_saving_what_the_replaced_experts_would_scramble(experts, kind):
    [message] = on_ranks(1, describe_state, experts)
    assert message.startswith(kind)
    assert "--dist-ckpt-optim-fully-reshardable" in message
