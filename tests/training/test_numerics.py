"""What Megatron would get silently wrong, and the trainer corrects."""

import logging

import pytest
import torch

from moe_plugin.megatron.versions import megatron_at_least
from tests.support.ranks import on_ranks
from tests.support.training import EP, TP, train_here

pytestmark = pytest.mark.smoke
ONE_LAYER = ("model.num_layers=1", "model.add_bias_linear=false", "training.steps=0")


def inspected(folder, inspect, *overrides):
    """What `inspect` makes of a run that is built, and takes no step of its own."""
    found = []
    options = {"prepare": lambda run: found.append(inspect(run)), "save": False}
    train_here(folder, *ONE_LAYER, *overrides, **options)
    return found[0]


def update(run, batches=None):
    from moe_plugin.training import step

    sizes = run.batch_size, run.training.micro_batch_size
    return step.update(run.model, run.optimizer, batches or run.samples.micro_batches(0, *sizes))


def router_of(run):
    return next((m for n, m in run.model[0].named_modules() if n.endswith(".router")), None)


def error_of_the_routers_gradient(run):
    """Against the plain formula. All samples are one text, so no split changes a statistic."""
    from megatron.core import parallel_state, tensor_parallel

    from moe_plugin.training import step

    router, inputs = router_of(run), []
    router.register_forward_pre_hook(lambda _, given: inputs.append(given[0].detach()))
    step._loss = lambda mask, losses: (0 * losses.sum(), mask.sum().int(), {"totals": 0})
    batches = run.samples.micro_batches(0, run.batch_size, run.training.micro_batch_size)
    for batch in batches:
        batch["tokens"][:] = torch.arange(16) * 7
    update(run, batches)

    chunks = run.config.model.get("mlp_chunks_for_training", 1)
    weight, loss = router.weight.detach().double().requires_grad_(), 0
    for x in (each[:, 0].contiguous() for each in inputs[:chunks]):
        if parallel_state.get_tensor_model_parallel_world_size() > 1:
            x = tensor_parallel.gather_from_sequence_parallel_region(x)
        logits = x.double() @ weight.T
        shares = logits.topk(2).indices.flatten().bincount(minlength=8) / (2 * len(x))
        if run.config.model["moe_aux_loss_coeff"]:
            loss += 8 * (shares * logits.softmax(1).mean(0)).sum() / chunks
        else:
            loss += logits.logsumexp(1).square().mean() / chunks
    [wanted] = torch.autograd.grad(loss, weight)
    return float((router.weight.main_grad - wanted).norm() / wanted.norm())


PER_TOKEN, ONE_BY_ONE = "model.calculate_per_token_loss=true", "training.micro_batch_size=1"
SPLITS = [(), (EP, ONE_BY_ONE, PER_TOKEN), (*TP, PER_TOKEN), (*TP, ONE_BY_ONE)]
CHUNKS = [("model.mlp_chunks_for_training=2",)] if megatron_at_least("0.21") else []


def errors_in_each_split(folder, loss):
    # The global loss counts the chunks before this one too, which the plain formula does not.
    splits = SPLITS if "global" in loss[0] else SPLITS + CHUNKS
    common = (*loss, "optimizer.clip_grad=0")
    return [inspected(folder, error_of_the_routers_gradient, *common, *s) for s in splits]


def balancing(kind):
    return f"model.moe_router_load_balancing_type={kind}", "model.moe_aux_loss_coeff=1"


@pytest.mark.parametrize(
    "loss",
    [
        balancing("global_aux_loss"),
        pytest.param(balancing("aux_loss"), marks=pytest.mark.slow),
        pytest.param(balancing("seq_aux_loss"), marks=pytest.mark.slow),
        ("model.moe_aux_loss_coeff=0", "model.moe_z_loss_coeff=1"),
    ],
    ids=lambda loss: loss[0].partition("=")[2],
)
def test_an_auxiliary_loss_has_its_strength_however_the_batch_is_split(tmp_path, loss):
    for errors in on_ranks(2, errors_in_each_split, tmp_path, loss):
        assert max(errors) < 1e-4, errors


def counters_after_a_long_accumulation(run):
    router, exact = router_of(run), torch.zeros(8, dtype=torch.int64)
    for _ in range(400):
        _, routes = router(torch.randn(33, 1, 64, dtype=torch.bfloat16))
        exact += routes.sum(0)
    counted = router.local_tokens_per_expert, router.global_tokens_per_expert, router.ga_steps
    assert [each.tolist() for each in counted] == [exact.tolist(), exact.tolist(), 400]

    router.local_tokens_per_expert.copy_(torch.tensor([10**6 + 300, 10**6 - 300] * 4))
    update(run)
    return router.expert_bias.sign().tolist()


def test_routers_count_exactly_in_bf16_and_the_bias_moves_the_right_way(tmp_path):
    settings = ("model.bf16=true", "model.moe_router_enable_expert_bias=true")
    settings += ("model.moe_router_score_function=sigmoid", "model.moe_router_dtype=fp32")
    settings += balancing("global_aux_loss")
    [signs] = on_ranks(1, inspected, tmp_path, counters_after_a_long_accumulation, *settings)
    assert signs == [-1, 1] * 4


def expert_gradients_around_overflows(run):
    """The learning rate is still 0, so the weights stay as they are."""
    named = dict(run.model[0].named_parameters())
    expert, dense = (
        next(p for name, p in named.items() if name.endswith(end))
        for end in ("experts.linear_fc1.weight", "output_layer.weight")
    )
    seen = []
    for overflowing in (None, dense, None, expert, None, None, None):
        if overflowing is not None:
            hook = run.model[0].register_forward_hook(
                lambda *_, p=overflowing: p.main_grad.fill_(torch.inf) is None or None
            )
        if update(run)[1] is None:
            hook.remove()
        else:
            seen.append(
                (float(expert.main_param.grad.norm()), float(run.optimizer.get_loss_scale()))
            )
    return seen


def test_fp16_has_one_loss_scale_as_it_falls_and_as_it_grows(tmp_path):
    settings = (EP, "model.fp16=true", "optimizer.initial_loss_scale=1024", "optimizer.clip_grad=0")
    settings += ("optimizer.hysteresis=1", "optimizer.loss_scale_window=2")
    for seen in on_ranks(2, inspected, tmp_path, expert_gradients_around_overflows, *settings):
        norms, scales = zip(*seen, strict=True)
        assert scales == (1024, 512, 256, 512, 512)
        assert norms == pytest.approx(norms[:1] * 5, rel=0.01)


def squared_norm_of_ones(run):
    for parameter in run.model[0].parameters():
        parameter.main_grad.fill_(1)
    return float(run.optimizer.step()[1]) ** 2, sum(p.numel() for p in run.model[0].parameters())


def test_every_parameter_counts_once_in_the_gradient_norm(tmp_path):
    model = ("model.softmax_type=learnable", "model.qk_layernorm=true", "model.add_qkv_bias=true")
    model += ("model.moe_shared_expert_intermediate_size=8", "model.moe_shared_expert_gate=true")
    model += ("model.position_embedding_type=learned_absolute",)
    [(_, count)] = on_ranks(1, inspected, tmp_path, squared_norm_of_ones, *model)
    for squared, _ in on_ranks(2, inspected, tmp_path, squared_norm_of_ones, *model, *TP):
        assert squared == pytest.approx(count, abs=0.5)


def warnings_of_a_resume(folder, from_before_the_repairs):
    from moe_plugin.training.checkpoint import compatibility

    settings, record = balancing("global_aux_loss"), compatibility.record
    if from_before_the_repairs:
        compatibility.record = lambda *given: record(*given) | {"repairs": {}}
    train_here(folder, *ONE_LAYER, *settings)
    compatibility.record = record
    logging.basicConfig(filename=folder / "log", force=True)
    train_here(folder, *ONE_LAYER, *settings)
    return (folder / "log").read_text()


@pytest.mark.parametrize("is_old", [True, False])
def test_a_run_from_before_a_repair_is_told_what_changes(tmp_path, is_old):
    [log] = on_ranks(1, warnings_of_a_resume, tmp_path, is_old)
    assert log.count("mathematics changes here") == is_old
    assert ("global_aux_loss was divided by" in log) == is_old
