"""The option `verify`, in someone else's job."""

import contextlib
import logging
import re
from unittest import mock

import pytest
import torch

from moe_plugin.backends.torch.kernels import TorchKernels
from moe_plugin.backends.torch.mover import TorchMover
from moe_plugin.bench.footprint import allocated
from moe_plugin.errors import RunError, SettingError
from moe_plugin.layer.options import Options
from moe_plugin.megatron.versions import megatron_at_least
from tests.megatron.test_fsdp import needs_fsdp2
from tests.support import exhaustive
from tests.support.gpt_job import Job, gpt
from tests.support.moe_layer import moe_layer, with_ddp
from tests.support.ranks import RankError, on_ranks
from tests.support.sharded import with_fsdp2, with_megatron_fsdp
from tests.support.training import curve

BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTED |= {"recompute_num_layers": 1}
EP = {"expert_model_parallel_size": 2}
ETP = {"expert_tensor_parallel_size": 2, "add_bias_linear": False}


@contextlib.contextmanager
def logged():
    """The plugin's lines, through the filter that Megatron-Bridge puts on every logger."""
    handler, lines = logging.Handler(), []
    handler.addFilter(lambda record: record.levelno != logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    with mock.patch.object(logging.getLogger("moe_plugin"), "handlers", [handler]):
        yield lines


def train(verify, plugin, settings, wrap):
    """Two steps of two micro-batches, with dropout."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    from moe_plugin.megatron import verification

    with (
        gpt(plugin | {"verify": verify}, hidden_dropout=0.1, **settings) as model,
        mock.patch.object(verification, "differences", wraps=verification.differences) as checks,
        logged() as lines,
    ):
        steps = (job := Job(wrap(model))).curve(range(2))
        generators = [torch.get_rng_state(), *get_cuda_rng_tracker().get_states().values()]
        state = steps, [group["params"] for group in job.optimizer.param_groups], generators
        return state, checks.call_count, [line for line in lines if "verify" in line]


def under_ddp(model):
    return with_ddp(model, model.config, overlap_grad_reduce=True)


def train_with_and_without(plugin, settings, wrap=under_ddp):
    (plain, *silence), (checked, *said) = (train(n, plugin, settings, wrap) for n in (0, 3))
    torch.testing.assert_close(checked, plain, rtol=0, atol=0)
    assert silence == [0, []]
    return said


@pytest.mark.parametrize(
    ("ranks", "plugin", "settings", "checks", "most"),
    [
        pytest.param(2, {"delay_wgrad": True}, EP | RECOMPUTED, 12, 1e-5, marks=pytest.mark.smoke),
        exhaustive(2, {"fused_routing": False}, EP | BF16, 6, 0.01),
        exhaustive(
            2,
            {},
            EP | BF16 | {"overlap_moe_expert_parallel_comm": True},
            6 + 6 * megatron_at_least("0.20.1"),
            0.01,
        ),
        exhaustive(2, {}, ETP, 12, 1e-5),
        exhaustive(
            2,
            {},
            EP
            | {
                "moe_shared_expert_intermediate_size": 8,
                "moe_shared_expert_overlap": True,
                "add_bias_linear": False,
            },
            12,
            1e-5,
        ),
        exhaustive(1, {"fp8": "blockwise_hybrid", "layout": "stacked"}, BF16, 6, 0.13),
    ],
    ids=str,
)
def test_it_checks_n_micro_batches_and_changes_no_bit(ranks, plugin, settings, checks, most):
    """With its own dispatcher, a layer has two checks in each micro-batch."""
    said = on_ranks(ranks, train_with_and_without, plugin, settings)
    for rank, (count, lines) in enumerate(said):
        pattern = rf"verify=3: decoder.layers.(\d) on rank {rank} matches .*batch (\d).* is (\S+),"
        found = [[*map(float, re.match(pattern, line).groups())] for line in lines]
        errors = [error for *_, error in found]
        assert count == checks
        assert all(0 < error < most for error in errors)
        assert found[0][:2] == [0, 1]  # A job may end before its third micro-batch.
        if rank:
            assert errors == sorted(set(errors))
        else:
            assert [layer for layer, micro_batch, _ in found if micro_batch == 3] == [0, 1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("wrap", [with_megatron_fsdp, pytest.param(with_fsdp2, marks=needs_fsdp2)])
def test_it_changes_no_bit_under_fsdp(wrap):
    (count, lines), _ = on_ranks(2, train_with_and_without, {}, {}, wrap)
    assert (count, sum("after micro-batch 3" in line for line in lines)) == (6, 2)


def double_the_output(_):
    spoiled(TorchKernels, "fc2_forward", lambda y, *_: 2 * y).start()


@pytest.mark.exhaustive
def test_the_trainer_takes_it(tmp_path):
    with pytest.raises(RankError, match=r"verify=1: decoder.layers.0 on rank 0 differs"):
        curve(1, tmp_path, "experts.verify=1", prepare=double_the_output)


def spoiled(owner, name, spoil):
    sound = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *given: spoil(sound(*given), *given))


def complaint(bug=None, plugin=None, mode=contextlib.nullcontext, tokens=None, **settings):
    torch.manual_seed(0)
    with moe_layer({"verify": 1} | (plugin or {}), **settings) as layer:
        layer.set_layer_number(5)
        layer.to(dtype := layer.config.params_dtype)
        tokens = torch.randn(1024, 1, 16) if tokens is None else tokens
        with bug or contextlib.nullcontext(), mode():
            try:
                layer(tokens.to(dtype))
            except RunError as error:
                return str(error)
        assert not layer.experts.verifier.is_due
        return None


def pass_with_a_huge_token():
    """With these seeds and an output gradient of noise alone, a sound layer would be stopped."""
    settings = {"moe_router_topk": 1, "moe_router_pre_softmax": True}
    with moe_layer({"verify": 2}, **settings, **BF16) as layer:
        for seed in (13, 14):
            torch.manual_seed(seed)
            tokens = torch.randn(16, 1, 16)
            tokens[0] *= 300
            layer.bfloat16()(tokens.bfloat16())


def seed_bugs():
    def first_row_lost(rows, *_):
        return rows.index_fill(0, torch.tensor(0), 0)

    def wrong_wgrad(_, kernels, groups, operands, into):
        if operands.gemm == "fc1_wgrad":
            into.weight.tensors[2].mul_(0.8)

    def scaled(by):
        return lambda rows, *_: rows * by

    kernels, one_slot = TorchKernels, {"moe_router_topk": 1, "moe_router_pre_softmax": True}
    clamp, fp8 = {"activation_func_clamp_value": 1.0}, {"fp8": "blockwise"}
    with logged() as lines:
        assert complaint(**BF16, **clamp) is None
    assert [line.split()[0] for line in lines] == ["moe_plugin", "verify=1:"]
    assert complaint(plugin=fp8, **BF16, **clamp) is None
    pass_with_a_huge_token()
    assert complaint(mode=torch.inference_mode) is None
    with logged() as lines:
        tokens = torch.full((4, 1, 16), 1e4)
        assert complaint(tokens=tokens, fp16=True, params_dtype=torch.float16) is None
    assert "overflow and so could not be checked" in lines[-1]
    with pytest.raises(
        SettingError, match="verify=1 cannot check experts that are in a CUDA graph"
    ):
        complaint(cuda_graph_impl="transformer_engine")
    return [
        complaint(spoiled(kernels, "fc2_forward", scaled(1.05)), **BF16),
        complaint(spoiled(kernels, "fc1_dgrad", scaled(float("nan"))), mode=torch.no_grad),
        complaint(spoiled(kernels, "wgrad", wrong_wgrad), **BF16),
        complaint(spoiled(TorchMover, "unsort", scaled(0.5)), plugin=fp8, **BF16),
        complaint(
            spoiled(kernels, "fc2_forward", first_row_lost),
            None,
            tokens=torch.ones(4096, 1, 16),
            **one_slot,
            **BF16,
        ),
    ]


def test_a_wrong_kernel_stops_the_job_with_the_layers_name_and_rounding_does_not():
    [complaints] = on_ranks(1, seed_bugs)
    wanted = [
        "the output is 0.05",
        "the input's gradient is nan",
        "the gradient of linear_fc1's weight is",
        "the router probabilities' gradient is 0.5",
        "the output is 1 in one row or expert",
    ]
    for found, what in zip(complaints, wanted, strict=True):
        assert found.startswith("verify=1: decoder.layers.4 on rank 0 differs from the reference.")
        assert what in found
        assert "The torch backend" in found


def seed_a_bug_in_the_dispatcher():
    from moe_plugin.megatron.once_per_rank import _Exchange

    return complaint(spoiled(_Exchange, "run", lambda rows, *_: rows.roll(1, 0)), **EP)


@pytest.mark.slow
def test_a_wrong_dispatcher_stops_the_job_too():
    for found in on_ranks(2, seed_a_bug_in_the_dispatcher):
        assert re.search("the output across the dispatcher .* set fused_routing=false", found)


def memory_of_a_forward(verify, fused_routing):
    sizes = {"hidden_size": 256, "moe_ffn_hidden_size": 96, "num_moe_experts": 32}
    settings = sizes | BF16 | {"moe_router_topk": 4, "add_bias_linear": False}
    with moe_layer({"verify": verify, "fused_routing": fused_routing}, **settings) as layer:
        ddp = with_ddp(layer.bfloat16(), layer.config, grad_reduce_in_fp32=True)
        x = torch.randn(1024, 1, 256, dtype=torch.bfloat16, requires_grad=True)
        return allocated(lambda: ddp(x), x.device)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("fused_routing", "rows"), [(True, 1024), (False, 4096)])
def test_a_check_takes_the_documented_memory_and_keeps_none(fused_routing, rows):
    [plain], [checked] = (on_ranks(1, memory_of_a_forward, n, fused_routing) for n in (0, 1))
    gradients = 4 * 32 * 3 * 256 * 96
    assert 20 < (checked.peak - plain.peak - gradients) / (rows * 256) < 24
    assert checked.held == plain.held


def test_the_option_is_a_count(monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_OPTIONS", "verify=1")
    assert Options.from_environment() == Options(verify=1)
    for value, shown in (("true", "True"), ("-1", "'-1'"), ("1.5", "'1.5'")):
        monkeypatch.setenv("MOE_PLUGIN_OPTIONS", f"verify={value}")
        with pytest.raises(SettingError, match=f"verify={shown} is not valid; use the number"):
            Options.from_environment()
