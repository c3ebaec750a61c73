"""Megatron's gradient bugs in someone else's job, first without the plugin and then with it.

The run without it shows that the test can fail, and tells when a release has fixed the bug.
"""

import pytest
import torch

from moe_plugin.megatron.versions import megatron_at_least
from tests.support import exhaustive
from tests.support.gpt_job import MODEL, Job, gpt
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve

pytestmark = pytest.mark.smoke
EP = {"expert_model_parallel_size": 2, "add_bias_linear": False}
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True, "add_bias_linear": False}


def without_and_with_the_plugin(function, *args):
    return function(False, *args), function({}, *args)


def expert_gradients_around_overflows(plugin):
    """Each is the norm over that of the first step, which has the same weights and batch."""
    options = {"initial_loss_scale": 1024, "hysteresis": 1, "loss_scale_window": 2}
    with gpt(plugin, num_layers=1, fp16=True, params_dtype=torch.float16, **EP) as model:
        job = Job(with_ddp(model, model.config), lr=0.0, clip_grad=0.0, **options)
        expert = next(model.module.decoder.layers[0].mlp.experts.parameters())
        dense, overflowing = model.module.output_layer.weight, []

        def overflow(*_):
            while overflowing:
                overflowing.pop().main_grad.fill_(torch.inf)

        model.register_forward_pre_hook(overflow)
        norms, scales = [], []
        for parameters in ([], [dense], [], [expert], [], [], []):
            overflowing += parameters
            if job.step(0)["grad_norm"] is not None:
                norms.append(float(expert.main_param.grad.norm()))
                scales.append(float(job.optimizer.get_loss_scale()))

        scaler = job.optimizer.chained_optimizers[1].grad_scaler  # as an old checkpoint may have it
        scaler.load_state_dict(scaler.state_dict() | {"scale": torch.tensor([8.0])})
        job.step(0)
        norms.append(float(expert.main_param.grad.norm()))
    return [norm / norms[0] for norm in norms], scales


def test_fp16_has_one_loss_scale_as_it_falls_and_as_it_grows():
    results = on_ranks(2, without_and_with_the_plugin, expert_gradients_around_overflows)
    for (stock, _), (norms, scales) in results:
        assert stock[1] == pytest.approx(1 / 4, rel=0.01)  # one scale halved as the other doubled
        assert norms == pytest.approx([1] * 6, rel=0.01)
        assert scales == [1024, 512, 256, 512, 512]


def count_a_long_accumulation(plugin):
    settings = {"bf16": True, "params_dtype": torch.bfloat16, "add_bias_linear": False}
    settings |= {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    settings |= {"moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 1.0}
    # In bf16 the scores would tie, and the two counters would see different choices.
    with gpt(plugin, num_layers=1, moe_router_dtype="fp32", **settings) as model:
        job = Job(with_ddp(model, model.config))
        router, exact = model.module.decoder.layers[0].mlp.router, torch.zeros(4, dtype=torch.int64)
        for _ in range(300):  # bf16 stops counting by ones at 256
            exact += router(torch.randn(33, 1, 16, dtype=torch.bfloat16))[1].sum(0)
        counted = router.local_tokens_per_expert, router.global_tokens_per_expert, router.ga_steps
        is_exact = [each.tolist() for each in counted] == [exact.tolist(), exact.tolist(), 300]

        router.local_tokens_per_expert.copy_(torch.tensor([10**6 + 300, 10**6 - 300] * 2))
        job.step(0)
        return is_exact, router.expert_bias.sign().tolist()


def test_routers_count_exactly_in_bf16_and_the_bias_moves_the_right_way():
    [(stock, fused)] = on_ranks(1, without_and_with_the_plugin, count_a_long_accumulation)
    assert not stock[0]
    assert fused == (True, [-1, 1, -1, 1])


def squared_norm_of_the_sinks(plugin, sharded):
    with gpt(plugin, softmax_type="learnable", **TP) as model:
        job = Job(with_ddp(model, model.config, use_distributed_optimizer=sharded))
        for name, parameter in model.named_parameters():
            parameter.main_grad.fill_(name.endswith("softmax_offset"))
        return float(job.optimizer.step()[1]) ** 2


@pytest.mark.parametrize("sharded", [exhaustive(False), True])
def test_every_ranks_attention_sinks_count_in_the_gradient_norm(sharded):
    sinks = MODEL["num_layers"] * MODEL["num_attention_heads"]
    wanted = (sinks if megatron_at_least("0.21") else sinks / 2, sinks)
    for norms in on_ranks(2, without_and_with_the_plugin, squared_norm_of_the_sinks, sharded):
        assert norms == pytest.approx(wanted)


LATENT = {"multi_latent_attention": True, "q_lora_rank": 8, "kv_lora_rank": 8, "rope_type": "rope"}
LATENT |= {"qk_head_dim": 8, "qk_pos_emb_head_dim": 8, "v_head_dim": 8, "kv_channels": 8}
LATENT |= {"use_cpu_initialization": True, "add_bias_linear": False, "init_method_std": 0.3}


def latent_curve(plugin, split):
    with gpt(plugin, num_layers=1, **LATENT | split) as model:
        return Job(with_ddp(model, model.config)).curve(range(2))


def test_latent_attention_with_tp_follows_one_rank():
    [wanted] = on_ranks(1, without_and_with_the_plugin, latent_curve, {})
    stock, fused = on_ranks(2, without_and_with_the_plugin, latent_curve, TP)[0]
    assert stock[0]["loss"] == pytest.approx(wanted[0][0]["loss"], abs=1e-5)
    assert stock[0]["grad_norm"] != pytest.approx(wanted[0][0]["grad_norm"], abs=1e-3)
    assert_same_curve(fused, wanted[1])


def latent_variant(name, config):
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import multi_latent_attention as mla
    from megatron.core.transformer.experimental_attention_variant import absorbed_mla
    from megatron.core.transformer.identity_op import IdentityOp

    projections = ["q_down", "q_up", "kv_down", "kv_up"]
    if name == "fused":
        kind, submodules = mla.FusedMLASelfAttention, mla.MLASelfAttentionSubmodules
        projections.append("qkv_down")
    else:
        kind = absorbed_mla.AbsorbedMLASelfAttention
        submodules = absorbed_mla.AbsorbedMLASelfAttentionSubmodules
    parts = {f"linear_{each}_proj": ColumnParallelLinear for each in projections}
    parts |= dict.fromkeys(("core_attention", "q_layernorm", "kv_layernorm"), IdentityOp)
    return kind(config, submodules(linear_proj=RowParallelLinear, **parts), layer_number=1)


def gradient_over_loss(name):
    """The loss is linear in the keys' projection, so it equals that weight times its gradient."""
    from moe_plugin.megatron.compat import patch_megatron

    ratios = []
    with gpt(False, num_layers=1, **LATENT | TP) as model:
        attention = latent_variant(name, model.config)
        [weight] = [p for key, p in attention.named_parameters() if "kv_down" in key]
        torch.manual_seed(torch.distributed.get_rank())
        x = torch.randn(8, 2, 16)
        for _ in range(2):
            keys = attention.get_query_key_value_tensors(x)[1]
            loss = (keys * keys.detach().roll(torch.distributed.get_rank(), 1).sign()).sum()
            sums = torch.stack([(torch.autograd.grad(loss, weight)[0] * weight).sum(), loss])
            torch.distributed.all_reduce(sums := sums.detach())
            ratios.append(float(sums[0] / sums[1]))
            patch_megatron()  # late, after the module was built
    return ratios


@pytest.mark.skipif(not megatron_at_least("0.19"), reason="these variants have no TP before 0.19")
@pytest.mark.parametrize("name", ["fused", "absorbed"])
def test_the_other_latent_attentions_sum_the_rotary_keys_too(name):
    for stock, patched in on_ranks(2, gradient_over_loss, name):
        assert stock != pytest.approx(1, abs=0.01)
        assert patched == pytest.approx(1, abs=1e-5)
