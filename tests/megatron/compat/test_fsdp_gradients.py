"""Megatron-FSDP follows DDP where a gradient is not sharded, or it is refused."""

import sys

import pytest

from moe_plugin.errors import SettingError
from moe_plugin.megatron.versions import megatron_at_least
from tests.support.gpt_job import Job, gpt
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks
from tests.support.sharded import with_megatron_fsdp
from tests.support.training import assert_same_curve

pytestmark = pytest.mark.smoke
EP = {"expert_model_parallel_size": 2, "add_bias_linear": False}
OPTIM = {"data_parallel_sharding_strategy": "optim"}
NO_OVERLAP = {"overlap_grad_reduce": False, "overlap_param_gather": False}


def first_norm(settings, sharding=None, fusion=False):
    """With Megatron's own experts, which bring no patch. Without `sharding`, under DDP."""
    with gpt(False, num_layers=1, **settings) as model:
        # Building with the fusion needs Apex, but under Megatron-FSDP this layer runs without it.
        model.config.gradient_accumulation_fusion = fusion
        model.output_layer.gradient_accumulation_fusion = fusion
        if sharding is None:
            return Job(with_ddp(model, model.config)).step(0)["grad_norm"]
        return Job(with_megatron_fsdp(model, **sharding)).step(0)["grad_norm"]


def follow_ddp(settings, sharding):
    had_bug = first_norm(settings, sharding) != pytest.approx(first_norm(settings), abs=1e-4)
    with gpt(num_layers=1, **settings) as model:
        wanted = Job(with_ddp(model, model.config)).curve(range(2))
    with gpt(num_layers=1, **settings) as model:
        assert_same_curve(Job(with_megatron_fsdp(model, **sharding)).curve(range(2)), wanted)
    return had_bug


@pytest.mark.parametrize(
    ("ranks", "settings", "sharding", "fixed_in"),
    [
        (2, EP, {}, "0.20"),
        (1, {}, {}, "0.17"),
        (3, {}, OPTIM | NO_OVERLAP, "0.20"),  # with the schedule's no_sync()
    ],
    ids=["experts on one rank", "one rank", "no overlap"],
)
def test_megatron_fsdp_follows_ddp_once_patched(ranks, settings, sharding, fixed_in):
    had_bug = on_ranks(ranks, follow_ddp, settings, sharding)[0]
    assert had_bug == (not megatron_at_least(fixed_in))


def go_wrong_and_then_refuse():
    from moe_plugin.megatron.compat import patch_megatron

    for name, module in sys.modules.items():
        if name.startswith("megatron.core.distributed.fsdp.mcore"):
            module.is_te_min_version = lambda *_: True  # which the fusion asks for
    cases = [({}, OPTIM | NO_OVERLAP, True, "last micro-batch.*gradient_accumulation_fusion=False")]
    if megatron_at_least("0.18"):  # before, this strategy fails by itself
        unsharded = {"data_parallel_sharding_strategy": "no_shard"} | NO_OVERLAP
        cases.append((EP, unsharded, False, "'no_shard'.*experts out of the gradient norm"))
        cases.append(({}, unsharded, True, "'no_shard'.*last micro-batch"))
    if not megatron_at_least("0.17"):
        cases.append(({}, OPTIM, False, "adds gradients twice.*overlap_grad_reduce=False"))
    for *case, message in cases:
        assert first_norm(*case) != pytest.approx(first_norm(case[0]), rel=1e-3), message
    patch_megatron()
    for *case, message in cases:
        with pytest.raises(SettingError, match=message):
            first_norm(*case)


def test_what_is_wrong_and_cannot_be_patched_is_refused():
    on_ranks(2, go_wrong_and_then_refuse)
