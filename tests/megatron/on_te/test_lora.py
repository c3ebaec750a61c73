"""Megatron-Bridge's real LoRA on the fused experts, against the same on `TEGroupedMLP`."""

import contextlib
import functools
import zlib
from unittest import mock

import pytest
import torch

from moe_plugin.backends.low_rank import LowRank
from moe_plugin.errors import RunError, SettingError
from moe_plugin.megatron import with_fused_experts
from tests.megatron.on_te.test_bridge import published
from tests.support import exhaustive
from tests.support.bridge import ON_THE_CPU, built, import_bridge
from tests.support.gpt_job import Job, _forward_step, batches, experts_of, gpt
from tests.support.moe_layer import with_ddp
from tests.support.ranks import on_ranks
from tests.support.sharded import with_megatron_fsdp
from tests.support.te_source import run_tes_own_layers

import_bridge()
from megatron.bridge import AutoBridge  # noqa: E402
from megatron.bridge.peft import utils  # noqa: E402
from megatron.bridge.peft.canonical_lora import CanonicalLoRA  # noqa: E402
from megatron.bridge.peft.dora import DoRA  # noqa: E402
from megatron.bridge.peft.lora import LoRA  # noqa: E402
from megatron.bridge.peft.multi_lora import MultiLoRA  # noqa: E402
from megatron.bridge.training.checkpointing import (  # noqa: E402
    apply_peft_adapter_filter_to_state_dict,
)

FORMS = [{}, {"share_expert_adapters": False}, {"experts_shared_outer_loras": True}]
GROUPED = ON_THE_CPU | {"moe_grouped_gemm": True, "num_layers": 1}
STOCK = False
OVERLAPPED = dict.fromkeys(
    ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"), True
)


def lora(kind=LoRA, **options):
    return kind(dim=4, alpha=6, **options)


def adapters_of(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def randomise(parameters, seed=0):
    """By name. B would start as zeros, and the two kinds of experts draw different weights."""
    from megatron.core.parallel_state import get_expert_model_parallel_rank

    for name, parameter in parameters.items():
        is_local = ".experts." in name and not hasattr(parameter, "expert_parallel_replicated")
        place = seed + 100 * is_local * get_expert_model_parallel_rank()
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + place)
        parameter.data.copy_(0.3 * torch.randn(parameter.shape, generator=generator))


@contextlib.contextmanager
def adapted(peft, plugin=None, **settings):
    with gpt(plugin, on_te=True, **GROUPED | settings) as model:
        peft([model])
        randomise(dict(model.named_parameters()))
        yield model


@torch.no_grad()
def losses_of(model):
    return _forward_step(batches(0), model)[0]


def train(peft, plugin, settings, sync_once):
    """With its usual epsilon, Adam would magnify the rounding of small gradients."""
    with adapted(peft, plugin, **settings) as model:
        ddp = with_ddp(model, model.config, bucket_size=100, **OVERLAPPED)
        job = Job(ddp, lr=0.5, adam_eps=1.0)
        if sync_once:  # as Bridge's trainer does. Otherwise a hook sums shared factors over EP.
            utils.enable_expert_parallel_grad_sync_in_finalize(ddp)
            finalize = utils.finalize_model_grads_with_expert_adapter_sync
            model.config.finalize_model_grads_func = finalize
        curve = job.curve(range(2))
        gradients = {name: each.main_grad.clone() for name, each in adapters_of(model).items()}
        with peft.disable_adapter([model]):
            without = losses_of(model)
        if plugin is not STOCK:
            assert {each.backend_name for each in experts_of(model)} == {
                plugin.get("backend", "torch")
            }
        return curve, gradients, without, losses_of(model)


def train_both(cases, settings):
    for options, plugin, sync_once in cases:
        theirs, ours = (train(lora(**options), p, settings, sync_once) for p in (STOCK, plugin))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
        _, gradients, without, with_adapters = ours
        of_experts = [each for name, each in gradients.items() if ".experts." in name]
        assert len(of_experts) == 4 * settings.get("num_layers", 1)
        assert all(each.abs().max() > 1e-4 for each in of_experts)
        assert not torch.allclose(without, with_adapters, rtol=0.01)


EVERY_FORM = [*zip(FORMS, [{"delay_wgrad": True}, {"verify": 1}, {}], (0, 0, 1), strict=True)]
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTED |= {"recompute_num_layers": 1, "num_layers": 2}
SEQUENCE_PARALLEL = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
SEQUENCE_PARALLEL |= {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
PROBS_ON_INPUT = {"moe_router_topk": 1, "moe_router_pre_softmax": True}
PROBS_ON_INPUT |= {"moe_apply_probs_on_input": True, "expert_model_parallel_size": 2}


@pytest.mark.parametrize(
    ("ranks", "cases", "settings"),
    [
        (2, EVERY_FORM, {"expert_model_parallel_size": 2}),
        (1, EVERY_FORM, {}),
        exhaustive(2, EVERY_FORM, RECOMPUTED),
        exhaustive(1, [(FORMS[2], {"backend": "triton"}, False)], {}),
        exhaustive(2, EVERY_FORM, SEQUENCE_PARALLEL),
        exhaustive(2, EVERY_FORM, PROBS_ON_INPUT),
        exhaustive(
            2,
            [({"kind": CanonicalLoRA}, {"fused_routing": False, "verify": 1}, True)],
            {"expert_model_parallel_size": 2},
        ),
    ],
)
def test_training_matches_megatrons_own_experts(ranks, cases, settings):
    on_ranks(ranks, train_both, cases, settings)


def train_with_a_rank_that_gets_no_token():
    """Bridge's hook sums the shared factors over EP, so both ranks must reach it."""
    settings = {"bf16": True, "params_dtype": torch.bfloat16, "expert_model_parallel_size": 2}
    with gpt({"backend": "triton", "verify": 2}, on_te=True, **GROUPED | settings) as model:
        LoRA()([model])
        model.module.decoder.layers[0].mlp.router.bias.data[:2] += 100
        [experts], rows = experts_of(model), []
        experts.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
        Job(with_ddp(model, model.config)).curve(range(2))
        assert experts.backend_name == "triton"
        assert any(rows) == (torch.distributed.get_rank() == 0)
        return [each.tolist() for each in adapters_of(experts).values()]


@pytest.mark.exhaustive
def test_the_default_lora_stays_in_step_on_a_rank_that_gets_no_token():
    busy, idle = on_ranks(2, train_with_a_rank_that_gets_no_token)
    assert busy == idle
    assert [torch.tensor(factor).any() for factor in idle] == [True] * 4


def read_factors_late():
    """Gloo's gathers are over too soon for a missed wait to show, so these hooks act as gathers."""
    with adapted(lora(**FORMS[2]), {"layout": "stacked"}) as model:
        wanted = losses_of(model)
        for name, module in model.named_modules():
            if ".experts." in name and (held := [*module.parameters(recurse=False)]):
                values = [each.detach().clone() for each in held]
                torch._foreach_zero_(held := [each.data for each in held])
                gather = functools.partial(torch._foreach_copy_, held, values)
                module.register_forward_pre_hook(lambda *_, gather=gather: gather() and None)
        torch.testing.assert_close(losses_of(model), wanted, rtol=0, atol=0)


def test_every_parameter_is_read_after_its_modules_hooks():
    on_ranks(1, read_factors_late)


def pass_checkpoints(folder):
    from megatron.core import dist_checkpointing

    # Bridge 0.8.0 omits this argument, and so cannot save shared outer adapters on any experts.
    sharded = utils._make_grouped_expert_sharded_tensor
    for form, options in enumerate(FORMS):
        peft, before = lora(**options), None
        for turn, plugin in enumerate((STOCK, {}, STOCK)):
            with adapted(peft, plugin, expert_model_parallel_size=2) as model:
                groups = model.pg_collection
                utils._make_grouped_expert_sharded_tensor = functools.partial(
                    sharded, pg_collection=groups
                )

                def state(model=model, peft=peft):
                    whole = {"model": model.sharded_state_dict()}
                    return apply_peft_adapter_filter_to_state_dict(whole, peft)

                if turn:
                    loaded = dist_checkpointing.load(state(), str(folder / f"{form}-{turn - 1}"))
                    assert not model.load_state_dict(loaded["model"], strict=False).unexpected_keys
                    torch.testing.assert_close(adapters_of(model), before, rtol=0, atol=0)
                if turn < 2:
                    randomise(before := adapters_of(model), seed=1 + turn)
                    (folder / f"{form}-{turn}").mkdir(exist_ok=True)
                    dist_checkpointing.save(state(), str(folder / f"{form}-{turn}"))


def test_adapter_checkpoints_pass_both_ways(tmp_path):
    on_ranks(2, pass_checkpoints, tmp_path)


def export(folder, forms):
    run_tes_own_layers()
    for options in forms:
        results = []
        for fused in (False, True):
            bridge = AutoBridge.from_hf_pretrained(folder)
            provider = bridge.to_megatron_provider(load_weights=False)
            vars(provider).update(ON_THE_CPU)
            model = built(with_fused_experts(provider) if fused else provider)
            bridge.load_hf_weights(model)
            plain = dict(bridge.export_hf_weights(model, show_progress=False))
            randomise(adapters_of(lora(**options)(model)[0]))
            bridge = AutoBridge.from_hf_pretrained(folder)  # It remembers the parameters' names.
            merged = dict(bridge.export_hf_weights(model, show_progress=False))
            adapters = bridge.export_adapter_weights(model, show_progress=False)
            results.append((merged, {name: weight for name, weight, *_ in adapters}))
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert any(".experts." in name for name in results[1][1])
        assert not any(torch.equal(merged[n], plain[n]) for n in plain if ".experts." in n)


@pytest.mark.parametrize("forms", [FORMS[:1], exhaustive(FORMS[1:])])
def test_merging_and_exporting_give_the_same_tensors(tmp_path, forms):
    published(tmp_path, "qwen3_moe")
    on_ranks(1, export, str(tmp_path), forms)


def be_refused():
    def refused(message, peft, plugin=None, **settings):
        with pytest.raises(SettingError, match=message), adapted(peft, plugin, **settings) as model:
            losses_of(model)

    refused("with dropout=0.1. Set", lora(dropout=0.1))
    refused("with DoRALinear. Use", lora(DoRA, target_modules=["linear_fc2"]))
    refused("with MultiLoRAGroupedExpertLinear", lora(MultiLoRA, target_modules=["linear_fc2"]))
    refused(
        "with expert_tensor_parallel_size=2",
        lora(),
        expert_tensor_parallel_size=2,
        add_bias_linear=False,
    )
    refused("with fp8='blockwise'", lora(), {"fp8": "blockwise", "backend": "torch"})
    refused("backend='te' cannot .* LoRA", lora(), {"backend": "te"})
    graphs = {"cuda_graph_impl": "transformer_engine", "use_te_rng_tracker": True}
    refused("with the experts in a CUDA graph", lora(), {"backend": "triton"}, **graphs)
    # With no targets, Bridge picks the linears by their class.
    for options in (FORMS[1], {"target_modules": []}):
        refused("with moe_grouped_gemm=False", lora(**options), moe_grouped_gemm=False)

    with adapted(lora(DoRA, dropout=0.1, target_modules=["linear_qkv", "linear_proj"])) as model:
        assert {name.split(".")[3] for name in adapters_of(model)} == {"self_attention"}
    with (
        adapted(lora(), {"verify": 1}) as model,
        mock.patch.object(LowRank, "_summed", lambda _, u, x, like: torch.zeros(4, 4, x.shape[1])),
        pytest.raises(RunError, match=r"decoder.layers.0 .* gradient of linear_fc1's LoRA A"),
    ):
        losses_of(model)
    with adapted(lora()) as model, pytest.raises(SettingError, match="with Megatron-FSDP"):
        losses_of(with_megatron_fsdp(model))


def test_what_cannot_work_is_refused_by_name():
    on_ranks(2, be_refused)
