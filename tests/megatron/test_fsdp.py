"""Megatron-FSDP and FSDP2 against DDP, on two ranks."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.errors import SettingError
from moe_plugin.megatron.versions import megatron_at_least
from tests.support import exhaustive
from tests.support.gpt_job import Job, experts_of, gpt
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks
from tests.support.sharded import materialise, with_fsdp2, with_megatron_fsdp
from tests.support.training import assert_same_curve

pytestmark = pytest.mark.smoke
META = {"init_model_with_meta_device": True}
EP = {"expert_model_parallel_size": 2, "add_bias_linear": False}
ONE_F_ONE_B = EP | {"overlap_moe_expert_parallel_comm": True, "bf16": True}
ONE_F_ONE_B |= {"params_dtype": torch.bfloat16}


needs_fsdp2 = pytest.mark.skipif(
    not megatron_at_least("0.19"), reason="before 0.19, Megatron's FSDP2 fails in its own schedule"
)


def ddp_curve(plugin=None, **settings):
    with gpt(plugin, **settings) as model:
        return Job(with_ddp(model, model.config)).curve()


def follow_ddp(plugin, settings, **sharding):
    wanted = ddp_curve(plugin, **settings)
    with gpt(plugin, **settings, **META) as model:
        assert all(p.is_meta for experts in experts_of(model) for p in experts.parameters())
        assert_same_curve(Job(with_megatron_fsdp(model, **sharding)).curve(), wanted)


@pytest.mark.parametrize(
    ("plugin", "settings", "sharding"),
    [
        ({"delay_wgrad": True}, {}, {}),
        exhaustive({}, EP, {}),  # which leaves the experts a data-parallel group of one rank
        exhaustive({"delay_wgrad": True}, EP, {"data_parallel_sharding_strategy": "optim_grads"}),
        exhaustive({}, EP, {"fsdp_double_buffer": True}),
        ({}, {"mlp_chunks_for_training": 2}, {}),  # two wgrads in one backward pass
        exhaustive({}, {"recompute_granularity": "selective", "recompute_modules": ["moe"]}, {}),
        exhaustive({"delay_wgrad": True}, {}, {"data_parallel_sharding_strategy": "optim"}),
        exhaustive({"backend": "triton"}, {}, {"fsdp_double_buffer": True}),
    ],
    ids=str,
)
def test_megatron_fsdp_from_the_meta_device_follows_ddp(plugin, settings, sharding):
    if "mlp_chunks_for_training" in settings and not megatron_at_least("0.21"):
        pytest.skip("this release has no mlp_chunks_for_training")
    if "optim" in sharding.values() and not megatron_at_least("0.17"):
        pytest.skip("on 0.16 this strategy is refused with an overlapped reduction")
    on_ranks(2, follow_ddp, plugin, settings, **sharding)


def overlap_1f1b():
    curves = []
    for overlap in (False, True):
        settings = ONE_F_ONE_B | {"overlap_moe_expert_parallel_comm": overlap}
        with gpt({"delay_wgrad": True}, **settings) as model:
            curves.append(Job(with_megatron_fsdp(model)).curve())
    assert_same_curve(*curves)


@pytest.mark.skipif(not megatron_at_least("0.18"), reason="FSDP has no 1F1B overlap before 0.18")
def test_megatron_fsdp_gathers_the_weights_for_backward_under_the_1f1b_overlap():
    on_ranks(2, overlap_1f1b)


def order_of_gathers(trained):
    """Megatron-FSDP gathers weights for backward from a hook on their module's output."""
    events = []

    def watch(module, inputs, output):
        if output is not None:
            output.register_hook(lambda _: events.append(module.in_features))

    def backward(*arguments):
        events.append("experts")
        return run_backward(*arguments)

    run_backward, SixGemms.backward = SixGemms.backward, backward
    with gpt(num_layers=1) as model:
        [experts] = experts_of(model)
        experts.requires_grad_(trained)
        job = Job(with_megatron_fsdp(model))
        for linear in experts.children():
            linear.register_forward_hook(watch)
        job.step(0)
    return events


@pytest.mark.parametrize("trained", [True, exhaustive(False)])
def test_each_projection_can_be_gathered_before_the_experts_backward(trained):
    for events in on_ranks(2, order_of_gathers, trained):
        assert ({*events[:2]}, events[2]) == ({16, 8}, "experts")  # The widths of fc1 and fc2.


def follow_ddp_on_fsdp2(plugin):
    wanted = ddp_curve(plugin)
    with gpt(plugin, **META) as model:
        job = Job(materialise(with_fsdp2(model)))
        assert_same_curve(job.curve(), wanted)


@pytest.mark.parametrize(
    "plugin", [{"delay_wgrad": True}, exhaustive({"layout": "stacked"})], ids=str
)
@needs_fsdp2
def test_fsdp2_from_the_meta_device_follows_ddp(plugin):
    on_ranks(2, follow_ddp_on_fsdp2, plugin)


def as_sharded_as_their_parameters(optimizer):
    """Megatron loads plain moments, which TE's Adam takes and PyTorch's does not."""
    for parameter, state in optimizer.optimizer.state.items():
        for name in ("exp_avg", "exp_avg_sq") if isinstance(parameter, DTensor) else ():
            state[name] = DTensor.from_local(
                state[name], parameter.device_mesh, parameter.placements
            )


def exchange_with_fsdp2(folder, layout):
    """DDP, FSDP2 and DDP again take turns, with the optimizer's state."""
    from megatron.core import dist_checkpointing, parallel_state

    from moe_plugin.megatron.compat.optimizer_state import loadable_torch_adam

    def state(job, is_loading):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        model = {"model": job.model.module.sharded_state_dict(metadata={"dp_cp_group": group})}
        return model | {"optimizer": job.optimizer.sharded_state_dict(model, is_loading)}

    wanted, actual = ddp_curve({"layout": layout}), []
    for step in range(3):
        with gpt({"layout": layout}) as model:
            job = Job(with_fsdp2(model) if step == 1 else with_ddp(model, model.config))
            if step:
                with loadable_torch_adam(job.optimizer):
                    loaded = dist_checkpointing.load(state(job, True), folder / str(step - 1))
                    job.model.load_state_dict(loaded["model"])
                    job.optimizer.load_state_dict(loaded["optimizer"])
                as_sharded_as_their_parameters(job.optimizer)
            actual.append(job.step(step))
            (folder / str(step)).mkdir(exist_ok=True)
            dist_checkpointing.save(state(job, False), str(folder / str(step)))
    assert_same_curve(actual, wanted)


@pytest.mark.parametrize("layout", ["per_expert", exhaustive("stacked")])
@needs_fsdp2
def test_fsdp2_and_ddp_exchange_checkpoints(tmp_path, layout):
    on_ranks(2, exchange_with_fsdp2, tmp_path, layout)


def exchange_with_megatron_fsdp(folder):
    """It has a format of its own, with whole tensors under global names. DDP's come from there."""
    from megatron.core.distributed.fsdp.src.megatron_fsdp import uneven_dtensor
    from megatron.core.transformer import fsdp_dtensor_checkpoint as names
    from torch.distributed import checkpoint

    def entries(job):
        state = {k: v for k, v in job.model.state_dict().items() if "_extra_state" not in k}
        state, _ = names.handle_swiglu_in_state_dict(job.model, state, None)
        state = names.handle_experts_in_state_dict(state, 4)
        state = {key.removeprefix("module."): value for key, value in state.items()}
        return uneven_dtensor.preprocess_state_dict_for_uneven_dtensor(state)

    def views_under_ddp(model):
        views = {}
        for name, parameter in model.named_parameters():
            halves = parameter.data.chunk(2) if ".experts.linear_fc1" in name else [parameter.data]
            suffixes = ("_w", "_v") if len(halves) == 2 else ("",)
            views |= {name + suffix: half for suffix, half in zip(suffixes, halves, strict=True)}
        return views

    with gpt(add_bias_linear=False) as model:
        job = Job(with_ddp(model, model.config))
        job.step(0)
        checkpoint.save(views_under_ddp(model), checkpoint_id=folder / "ddp")
        wanted = job.step(1)["loss"]
    with gpt(**EP) as model:
        job = Job(with_megatron_fsdp(model))
        checkpoint.load(entries(job), checkpoint_id=folder / "ddp")
        job.model.module.install_optimized_model_weights()
        assert job.step(1)["loss"] == pytest.approx(wanted, abs=1e-5)
        checkpoint.save(entries(job), checkpoint_id=folder / "fsdp")
        wanted = job.step(2)["loss"]
    with gpt(add_bias_linear=False) as model:
        checkpoint.load(views_under_ddp(model), checkpoint_id=folder / "fsdp")
        assert Job(with_ddp(model, model.config)).step(2)["loss"] == pytest.approx(wanted, abs=1e-5)


def test_megatron_fsdp_with_ep_and_ddp_exchange_weights(tmp_path):
    on_ranks(2, exchange_with_megatron_fsdp, tmp_path)


def regularised_gradients(wrap):
    with gpt(num_layers=1) as model:
        job = Job(wrap(model))

        def penalise(experts, _, output):
            return output[0] + sum(p.square().sum() for p in experts.parameters()) / 9, None

        experts_of(model)[0].register_forward_hook(penalise)
        return job.curve(range(2))


def regularise():
    wanted = regularised_gradients(lambda model: with_ddp(model, model.config))
    assert_same_curve(regularised_gradients(with_megatron_fsdp), wanted)


def test_megatron_fsdp_keeps_a_gradient_from_another_use_of_the_parameters():
    on_ranks(2, regularise)


def refuse():
    cases = [({"layout": "stacked"}, {}, "use layout='per_expert'")]
    cases += [({}, EP | {"add_bias_linear": True}, "only one rank's expert biases")]
    for plugin, settings, message in cases:
        with gpt(plugin, **settings) as model, pytest.raises(SettingError, match=message):
            Job(with_megatron_fsdp(model)).step(0)


def test_what_megatron_fsdp_would_save_wrongly_is_refused_before_any_step():
    on_ranks(2, refuse)
