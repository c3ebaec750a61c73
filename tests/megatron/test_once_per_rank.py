"""The all-to-all that sends a token once to each rank, against Megatron's, on real ranks."""

import contextlib
import functools
import logging
import math
from unittest import mock

import pytest
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplayAction
from torch import distributed
from torch.overrides import TorchFunctionMode

from moe_plugin.backends.rows import Routing
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.bench.footprint import sent_bytes
from moe_plugin.bench.workload import poisoned_memory
from moe_plugin.megatron import once_per_rank
from moe_plugin.megatron.once_per_rank import OncePerRankDispatcher
from moe_plugin.notices import say_once
from tests.megatron.test_dispatchers import DROP, PAD, SHARED, curve_and_copies, recomputing
from tests.support import exhaustive
from tests.support.cases import DEVICE, TOLERANCE, make_layer, variant_selected
from tests.support.moe_layer import SETTINGS, moe_layer
from tests.support.ranks import on_ranks
from tests.support.training import assert_same_curve

pytestmark = pytest.mark.smoke
TOP_4 = {"num_moe_experts": 8, "moe_router_topk": 4, "expert_model_parallel_size": 2}
EP_4 = {"expert_model_parallel_size": 4}
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True, "add_bias_linear": False}
OVERLAPPED = SHARED | {"moe_shared_expert_overlap": True}
FULL = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
DELAYED = {"plugin": {"delay_wgrad": True}}
FP8 = {"plugin": {"fp8": "blockwise"}}
ONE_F_ONE_B = {"overlap_1f1b": True}
# Replayed routes name an expert twice. Among the first four, they leave half of the ranks empty.
REPLAY = {"moe_enable_routing_replay": True, "replay_among": 8}
EMPTY = REPLAY | {"replay_among": 4}


def replaying(among):
    routing = TopKRouter.routing

    def replayed(router, logits, *args, **kwargs):
        generator = torch.Generator().manual_seed(distributed.get_rank())
        routes = torch.randint(among, (logits.shape[:-1].numel(), 4), generator=generator)
        router.router_replay.set_target_indices(routes)
        router.router_replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        return routing(router, logits, *args, **kwargs)

    return mock.patch.object(TopKRouter, "routing", replayed)


def overlapping_1f1b():
    """Past Megatron's check, which allows it only in 16 bits."""
    check = TransformerConfig.__post_init__

    def check_and_overlap(config):
        check(config)
        config.overlap_moe_expert_parallel_comm = True

    return mock.patch.object(TransformerConfig, "__post_init__", check_and_overlap)


def follow_stock(plugin=None, replay_among=None, overlap_1f1b=False, **settings):
    plugin, settings = plugin or {}, TOP_4 | settings
    # Megatron's own experts have no FP8 on a CPU, so there ours run behind its dispatcher.
    stock = "fp8" in plugin and plugin | {"fused_routing": False}
    with replaying(replay_among) if replay_among else contextlib.nullcontext():
        with overlapping_1f1b() if overlap_1f1b else contextlib.nullcontext():
            actual, copies = curve_and_copies(plugin, settings)
        wanted, stock_copies = curve_and_copies(stock, settings)
    assert (copies, "permute" in stock_copies) == (set(), True)
    assert_same_curve(actual, wanted)


def reuse_process_groups():
    """Each model makes dozens of gloo groups, with threads that would swamp a small machine."""
    group_of = functools.cache(distributed.new_group)
    distributed.new_group = lambda ranks=None, **_: group_of(ranks and tuple(ranks))
    distributed.destroy_process_group = lambda _: None


def follow_stock_in_each(cases):
    reuse_process_groups()
    for case in cases:
        try:
            follow_stock(**case)
        except Exception as error:
            raise AssertionError(case) from error


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [EMPTY | DELAYED | ONE_F_ONE_B, TP | DROP | {"expert_tensor_parallel_size": 1}]),
        exhaustive(2, [{}, DROP, SHARED, OVERLAPPED, recomputing("moe"), FULL, DELAYED]),
        exhaustive(2, [FP8, FP8 | EMPTY, FP8 | ONE_F_ONE_B, REPLAY, EMPTY, ONE_F_ONE_B]),
        exhaustive(2, [TP | {"expert_model_parallel_size": 1}, {"moe_router_dtype": "fp64"}]),
        pytest.param(4, [TP | DROP | OVERLAPPED | FULL], marks=pytest.mark.slow),
        exhaustive(4, [TP | EMPTY | DELAYED, TP | ONE_F_ONE_B, DROP | recomputing("moe")]),
        exhaustive(4, [EP_4 | each for each in (EMPTY, REPLAY | SHARED, FP8, ONE_F_ONE_B)]),
    ],
)
def test_the_curve_follows_megatrons(ranks, cases):
    on_ranks(ranks, follow_stock_in_each, cases)


def step(layer, tokens):
    """The output and every gradient."""
    generator = torch.Generator().manual_seed(distributed.get_rank())
    x, dy = torch.randn(2, tokens, 1, layer.config.hidden_size, generator=generator)
    x = x.to(layer.config.params_dtype).requires_grad_()
    layer.zero_grad()
    y, _ = layer(x)
    y.backward(dy.to(y.dtype))
    return [y.detach(), x.grad, *(each.grad for each in layer.parameters())]


def compare_layers(variant, dtype):
    """The ranks have different numbers of tokens, and unwritten memory holds NaN."""
    reuse_process_groups()
    settings = TOP_4 | {"params_dtype": dtype, "hidden_size": 32, "moe_ffn_hidden_size": 16}
    settings |= {"moe_router_dtype": "fp32", "moe_router_load_balancing_type": "none"}
    tokens = 5 + 18 * distributed.get_rank()
    with moe_layer({"backend": "torch", "fused_routing": False}, **settings) as layer:
        wanted = step(layer, tokens)
    with variant_selected(variant) as backend, moe_layer({"backend": backend}, **settings) as layer:
        assert layer.experts.backend_name == backend
        assert isinstance(layer.token_dispatcher, OncePerRankDispatcher)
        with poisoned_memory(), torch.autograd.set_detect_anomaly(True):
            first = step(layer, tokens)
        assert all(map(torch.equal, first, step(layer, tokens)))
    for ours, theirs in zip(first, wanted, strict=True):
        assert (ours - theirs).float().norm() <= TOLERANCE[dtype] * theirs.float().norm()


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        ("torch", torch.float32),
        exhaustive("torch", torch.bfloat16),
        exhaustive("triton_pointers", torch.float32),
        exhaustive("cuda_sm80", torch.float16),
    ],
)
def test_every_gradient_is_megatrons_and_repeats_bit_for_bit(variant, dtype):
    on_ranks(2, compare_layers, variant, dtype)


def send_nothing():
    """Megatron's router takes no empty batch, so the routes are made here."""
    with moe_layer(**TOP_4) as layer:
        x = torch.randn(6 * distributed.get_rank(), 1, 16, requires_grad=True)
        probs = torch.rand(len(x), 8) * (torch.arange(8) % 2)
        probs[:2] = 0  # tokens that every expert has dropped
        rows = layer.dispatch(*layer.preprocess(x, probs.requires_grad_(), probs > 0))
        y = layer.postprocess(layer.combine(layer.routed_experts_compute(*rows)[0]), None)
        y.sum().backward()
        assert layer.experts.linear_fc1.weight1.grad.any()
        return y.flatten(1).any(1).tolist(), x.grad.flatten(1).any(1).tolist()


@pytest.mark.slow
def test_a_rank_may_have_no_tokens_and_a_token_no_experts():
    served = [False] * 2 + [True] * 4
    assert on_ranks(2, send_nothing) == [([], []), (served, served)]


def tokens_kept(layer, tokens):
    """The bytes of all that is saved with a row as wide as a token, but the router's input."""
    x, storages = torch.randn(tokens, 1, 512, requires_grad=True), {}

    def note(tensor):
        if tensor.numel() >= tokens * 512 and tensor.data_ptr() != x.data_ptr():
            storages[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    return sum(each.nbytes for each in storages.values())


def shares_of_megatrons_bytes():
    """Of those that it sends, and of the rows that it gives the experts to keep."""
    reuse_process_groups()
    settings = {"num_moe_experts": 128, "moe_router_topk": 8, "hidden_size": 512}
    settings |= {"expert_model_parallel_size": distributed.get_world_size()}
    sent = []
    for fused_routing in (False, True):
        plugin = {"layout": "stacked", "fused_routing": fused_routing}
        with moe_layer(plugin, **settings, init_method_std=0.02) as layer:
            sent.append(sent_bytes(functools.partial(step, layer, 256), torch.device("cpu")))
            kept = tokens_kept(layer, 256)
    return sent[1] / sent[0], kept / (256 * 8 * 512 * 4)


@pytest.mark.parametrize("ranks", [2, exhaustive(4)])
def test_the_bytes_sent_and_kept_follow_the_formula(ranks):
    share = ranks * (1 - math.comb(128 - 128 // ranks, 8) / math.comb(128, 8)) / 8
    shares = torch.tensor(on_ranks(ranks, shares_of_megatrons_bytes)).mean(0).tolist()
    assert shares == pytest.approx([share] * 2, rel=0.05)


@pytest.mark.parametrize(("rows", "keeps_tokens"), [(12, False), (20, True)])
def test_in_fp8_the_experts_keep_the_smaller_of_the_tokens_and_their_rows(rows, keeps_tokens):
    layer = make_layer("torch", dtype=torch.bfloat16, fp8="blockwise")
    tokens = torch.randn(8, 32, dtype=torch.bfloat16, device=DEVICE)
    indices = torch.arange(32, device=DEVICE)
    indices = (indices % 4).masked_fill(indices >= rows, -1).view(8, 4)
    output = layer(tokens, None, torch.rand(8, 4, device=DEVICE), Routing(indices, rows))
    kept = {tensor.data_ptr() for tensor in output.grad_fn.saved_tensors}
    assert (tokens.data_ptr() in kept) == keeps_tokens


class HostReads(TorchFunctionMode):
    """Notes each call that would make the host wait for a tensor on a GPU."""

    NAMES = "item tolist numpy cpu nonzero masked_select __bool__ __int__ __index__ __float__"

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES.split():
            self.log.append(function.__name__)
        return function(*args, **kwargs or {})


def log_the_waits():
    log = []
    wait = mock.Mock(side_effect=lambda: log.append("wait"))
    with moe_layer({"backend": "torch"}, **TOP_4) as layer:
        x = torch.randn(16, 1, 16, requires_grad=True)
        probs, routing_map = layer.router(x)
        dispatcher = layer.token_dispatcher
        with (
            mock.patch.object(torch.cuda.Event, "synchronize", wait),
            HostReads(log),
        ):
            rows = dispatcher.dispatch_preprocess(x, routing_map, probs)
            log.append("gathered")
            tokens, routing, probs = dispatcher.unsorted_tokens(*dispatcher.token_dispatch(*rows))
            dispatcher.combine_postprocess(dispatcher.token_combine(tokens)).sum().backward()
        with mock.patch.object(
            SixGemms, "forward", autospec=True, side_effect=SixGemms.forward
        ) as forward:
            layer.experts(tokens, None, probs, routing)
        assert forward.call_args.args[-1] is routing.host_counts
    return log


def test_the_host_waits_once_and_an_engine_that_needs_the_counts_gets_them_there():
    assert on_ranks(2, log_the_waits) == [["gathered", "wait", "numpy"]] * 2


@pytest.mark.parametrize(
    ("experts", "top_k", "ranks", "hidden_size", "saves"),
    [
        (128, 8, 64, 2048, True),
        (8, 2, 4, 4096, True),
        (8, 2, 8, 4096, False),  # one expert on each rank
        (8, 1, 2, 4096, False),
        (128, 8, 64, 64, False),  # The routes outweigh the saving.
        (128, 8, 1, 2048, False),
    ],
)
def test_it_is_chosen_where_it_moves_fewer_bytes(experts, top_k, ranks, hidden_size, saves):
    settings = {"num_moe_experts": experts, "moe_router_topk": top_k, "hidden_size": hidden_size}
    settings |= {"expert_model_parallel_size": ranks, "moe_router_pre_softmax": True}
    assert once_per_rank.moves_fewer_bytes(TransformerConfig(**SETTINGS | settings)) == saves


def graphs_of(*modules, by="transformer_engine"):
    return {"cuda_graph_impl": by, "cuda_graph_scope": modules, "cuda_graph_modules": modules}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (PAD, "moe_pad_expert_input_to_capacity"),
        ({"moe_apply_probs_on_input": True}, "moe_apply_probs_on_input"),
        ({"moe_ep_invariant_combine": True}, "moe_ep_invariant_combine"),
        (graphs_of("attn", "moe_router", "moe_preprocess"), "CUDA graph"),
        (graphs_of("full_iteration", by="local"), "CUDA graph"),
        (graphs_of(), "CUDA graph"),
        (graphs_of("attn"), None),
    ],
    ids=str,
)
def test_where_megatrons_stays_the_log_says_why_once(fields, reason, caplog):
    dispatcher = object.__new__(once_per_rank.stock.MoEAlltoAllTokenDispatcher)
    dispatcher.config = TransformerConfig(**SETTINGS | TOP_4)
    dispatcher.tp_ep_group = mock.Mock(rank=lambda: 0)
    vars(dispatcher.config).update(fields)
    say_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert [once_per_rank.replaces(dispatcher, False) for _ in range(2)] == [not reason] * 2
    assert [reason in message for message in caplog.messages] == [True] * bool(reason)
    assert not once_per_rank.replaces(dispatcher, layer_calls_experts=True)
