"""peft's `target_parameters` inside the kernels, against peft's own merged weights."""

import contextlib
import copy
import subprocess
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers
from peft.tuners.lora import ParamWrapper
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

import moe_plugin.transformers
from moe_plugin import GroupedMLP
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.bench import footprint
from moe_plugin.notices import say_once
from tests.support import exhaustive
from tests.support.cases import DEVICE, assert_matches, make_layer
from tests.support.families import tiny_config, tiny_model
from tests.support.ranks import on_ranks
from tests.support.routes import expected_routed, make_routes

BOTH = ["gate_up_proj", "down_proj"]
TEXT = torch.randint(64, (2, 9), generator=torch.Generator().manual_seed(0))


def lora(targets=BOTH, **options):
    """B is not zero, and the scale is not 1."""
    options = {"r": 2, "lora_alpha": 3, "init_lora_weights": False, "target_modules": []} | options
    return peft.LoraConfig(target_parameters=targets, **options)


@contextlib.contextmanager
def path_taken():
    """The ranks that our kernels were given, and the parameters that peft merged into."""
    path, register = types.SimpleNamespace(), nn.utils.parametrize.register_parametrization
    with (
        mock.patch.object(SixGemms, "forward", autospec=True, side_effect=SixGemms.forward) as ran,
        mock.patch.object(nn.utils.parametrize, "register_parametrization", wraps=register) as put,
    ):
        yield path
    path.ranks = {call.args[0].problem.ranks for call in ran.call_args_list}
    path.backends = {call.args[0].name for call in ran.call_args_list}
    path.merged = {call.args[1] for call in put.call_args_list}


@pytest.fixture
def warnings(caplog):
    """Those that a new process would log."""
    say_once.cache_clear()
    return lambda: [message for message in caplog.messages if message.startswith("peft merges")]


def build_experts(family, kind):
    models = transformers.models
    if family == "ungated":
        config = transformers.NemotronHConfig(hidden_size=32, moe_intermediate_size=16)
        config.n_routed_experts, config._experts_implementation = 4, kind
        return models.nemotron_h.modeling_nemotron_h.NemotronHExperts(config)
    if family == "gpt_oss":  # Its fc2 is square, as in the real model, so a transpose would fit.
        config = tiny_config(family, experts_implementation=kind, intermediate_size=32)
        return models.gpt_oss.modeling_gpt_oss.GptOssExperts(config)
    config = tiny_config(family, experts_implementation=kind)
    return models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)


class Block(nn.Module):
    """peft cannot wrap the module that it is given."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts
        torch.manual_seed(0)
        for parameter in self.parameters():
            parameter.data.normal_(std=0.3)

    def forward(self, *arguments):
        return self.experts(*arguments)


def pair(config=None, family="qwen3_moe"):
    """The same adapted experts on transformers' `eager`, and on ours."""
    moe_plugin.transformers.register()
    return [
        peft.get_peft_model(Block(build_experts(family, kind)), copy.deepcopy(config) or lora())
        for kind in ("eager", "moe_plugin")
    ]


def batch(seed=0):
    """Expert 2 gets no rows."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.tensor([0, 1, 3])[torch.rand(9, 3, generator=generator).topk(2).indices]
    tokens, weights = torch.randn(9, 32, generator=generator), torch.rand(9, 2, generator=generator)
    return tokens.requires_grad_(), indices, weights.requires_grad_()


def outcome(model, run=None, seed=0):
    model.zero_grad()
    tokens, _, weights = arguments = batch(seed)
    y = (model if run is None else run)(*arguments)
    y.square().sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"y": y.detach(), "tokens": tokens.grad, "weights": weights.grad, **gradients}


def assert_same(actual, wanted, tolerance=3e-6):
    assert actual.keys() == wanted.keys()
    for name, value in wanted.items():
        assert (actual[name] - value).norm() < tolerance * value.norm(), name


def check(models, ranks, merged=(), run=None):
    wanted = outcome(models[0])
    with path_taken() as path:
        assert_same(outcome(models[1], run), wanted)
    assert (path.ranks, path.merged) == ({ranks}, {*merged})


CASES = {
    "both": ("qwen3_moe", lora(), (2, 2)),
    "transposed and interleaved": ("gpt_oss", lora(r=3), (3, 3)),
    "ungated": ("ungated", lora(["up_proj", "down_proj"]), (2, 2)),
    "fc1 alone": ("gpt_oss", lora(["gate_up_proj"]), (2, 0)),
    "fc2 alone": ("qwen3_moe", lora(["down_proj"], r=1), (0, 1)),
    "patterns and rsLoRA": (
        "qwen3_moe",
        lora(rank_pattern={"down_proj": 5}, alpha_pattern={"gate_up_proj": 7}, use_rslora=True),
        (2, 5),
    ),
    "the highest rank": ("qwen3_moe", lora(r=256), (256, 256)),
}


@pytest.mark.smoke
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_give_pefts_result_and_nothing_is_merged(case):
    family, config, ranks = CASES[case]
    check(pair(config, family), ranks)


def test_active_adapters_are_joined_until_their_ranks_pass_the_limit(warnings):
    models = pair()
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("second", lora(r=3, lora_alpha=1))
        model.add_adapter("large", lora(rank_pattern={"down_proj": 255}))
    for active, ranks, merged in (
        (["second"], (3, 3), []),
        (["default", "second"], (5, 5), []),
        (["default", "large"], (4, 0), ["down_proj"]),
    ):
        for model in models:
            model.base_model.set_adapter(active)
        check(models, ranks, merged)
        assert len(warnings()) == len(merged)
    assert "the active ranks add up to 257" in warnings()[0]


def test_an_adapter_of_a_bias_is_left_to_peft():
    check(pair(lora([*BOTH, "down_proj_bias"]), "gpt_oss"), (2, 2), ["down_proj_bias"])


def test_a_wrapper_with_another_update_is_left_to_peft():
    class Doubled(ParamWrapper):
        def get_delta_factors(self, adapter_name):
            lhs, rhs, scale = super().get_delta_factors(adapter_name)
            return lhs, rhs, 2 * scale

    for model in (models := pair()):
        model.experts.__class__ = Doubled
    check(models, (2, 0), ["down_proj"])


def test_an_old_release_of_peft_keeps_merging(monkeypatch, warnings):
    models = pair()
    for model in models:  # With two adapters, peft itself does not use the method.
        torch.manual_seed(1)
        model.add_adapter("second", lora())
        model.base_model.set_adapter(["default", "second"])
    monkeypatch.delattr(ParamWrapper, "get_delta_factors")
    check(models, (0, 0), BOTH)
    [warning] = warnings()
    assert "this release of peft is too old" in warning


def test_mixed_batches_are_still_refused_by_peft():
    with pytest.raises(ValueError, match="does not support mixed adapter batches"):
        pair()[1].experts(*batch(), adapter_names=["default"] * 9)


def test_a_forward_that_would_drop_the_factors_gets_merged_weights():
    experts = (models := pair())[1].experts.get_base_layer()
    forward = experts.forward
    experts.forward = lambda *arguments, **_: forward(*arguments)
    check(models, (0, 0), BOTH)


def test_the_hook_of_a_device_map_passes_the_factors_on():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    models = pair()
    add_hook_to_module(models[1].experts.get_base_layer(), AlignDevicesHook("cpu"))
    check(models, (2, 2))


def test_other_implementations_and_other_modules_keep_pefts_forward():
    eager, ours = pair()
    other = peft.get_peft_model(Block(nn.Linear(32, 32)), lora(["weight"]))
    with path_taken() as path:
        eager(*batch()), other(batch()[0])
    assert (path.ranks, path.merged) == (set(), {*BOTH, "weight"})
    ours.experts.get_base_layer().config._experts_implementation = "grouped_mm"
    with path_taken() as path:
        assert_same(outcome(ours), outcome(eager))
    assert (path.ranks, path.merged) == (set(), {*BOTH})


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_disabling_merging_and_unloading(family):
    eager, ours = models = pair(family=family)
    with eager.disable_adapter(), ours.disable_adapter():
        check(models, (0, 0))
    adapted = {"y": ours(*batch())}
    ours.merge_adapter()
    with path_taken() as path:
        assert_same({"y": ours(*batch())}, adapted)
    assert (path.ranks, path.merged) == ({(0, 0)}, set())
    ours.unmerge_adapter()
    check(models, (2, 2))
    assert_same({"y": ours.merge_and_unload()(*batch())}, adapted)


def test_an_adapter_is_saved_with_pefts_keys_and_loads_on_other_experts(tmp_path):
    from safetensors.torch import load_file

    for name, model in zip(("eager", "ours"), models := pair(), strict=True):
        model(*batch())
        model.save_pretrained(tmp_path / name)
    files = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("eager", "ours")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    for index, (kind, name) in enumerate([("eager", "ours"), ("moe_plugin", "eager")]):
        base = Block(build_experts("qwen3_moe", kind))
        models[index] = peft.PeftModel.from_pretrained(base, tmp_path / name, is_trainable=True)
    check(models, (2, 2))


def test_fp32_adapters_over_bf16_weights():
    moe_plugin.transformers.register()
    model = peft.get_peft_model(Block(build_experts("qwen3_moe", "moe_plugin")).bfloat16(), lora())
    exact = copy.deepcopy(model).double()
    exact.experts.get_base_layer().config._experts_implementation = "eager"
    tokens, indices, weights = batch()
    gradients = []
    with path_taken() as path:
        model(tokens.bfloat16(), indices, weights).sum().backward()
    assert (path.ranks, path.merged) == ({(2, 2)}, set())
    exact(tokens.bfloat16().double(), indices, weights).sum().backward()
    for each in (model, exact):
        gradients.append({n: p.grad for n, p in each.named_parameters() if p.requires_grad})
    assert {each.dtype for each in gradients[0].values()} == {torch.float32}
    assert_same(*gradients, tolerance=1.2e-2)


def test_a_step_allocates_less_than_one_weight():
    moe_plugin.transformers.register()
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256}
    config = tiny_config("qwen3_moe", experts_implementation="moe_plugin", **sizes)
    experts = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
    model, (_, *routes) = peft.get_peft_model(Block(experts), lora()), batch()
    tokens = torch.ones(9, 256)
    step = footprint.allocated(lambda: model(tokens, *routes).sum().backward(), tokens.device)
    assert 0 < step.peak < experts.down_proj.nbytes


def test_threads_inside_the_same_experts_do_not_see_each_others_factors():
    eager, ours = pair()
    experts, both_inside = ours.experts.get_base_layer(), threading.Barrier(2, timeout=60)
    wanted = [eager(*batch()), eager.experts.get_base_layer()(*batch())]

    def wait(*_):
        both_inside.wait()

    experts.register_forward_pre_hook(wait), experts.register_forward_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        actual = [*pool.map(lambda module: module(*batch()), (ours, experts))]
    assert_same(dict(enumerate(actual)), dict(enumerate(wanted)))


@pytest.mark.parametrize(
    ("family", "compiler"),
    [
        pytest.param("qwen3_moe", "aot_eager", marks=[pytest.mark.smoke, pytest.mark.slow]),
        exhaustive("gpt_oss", "inductor"),
    ],
)
def test_the_compiler_takes_adapted_experts_whole_and_follows_peft(family, compiler):
    eager, ours = models = pair(family=family)
    torch.compiler.reset()
    run = torch.compile(ours, backend=compiler, fullgraph=True)
    check(models, (2, 2), run=run)
    with eager.disable_adapter(), ours.disable_adapter():
        check(models, (0, 0), run=run)


def whole_models(family):
    moe_plugin.transformers.register()
    for kind in ("eager", "moe_plugin"):
        yield peft.get_peft_model(tiny_model(family, kind, num_hidden_layers=1), lora()).train()


def adapter_gradients(model, text=TEXT):
    model(text, labels=text).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("family", ["qwen3_moe", exhaustive("gpt_oss")])
@pytest.mark.parametrize("reentrant", [False, exhaustive(True)])
def test_a_whole_model_with_gradient_checkpointing(family, reentrant):
    eager, ours = whole_models(family)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with path_taken() as path:
        actual = adapter_gradients(ours)
    assert (path.ranks, path.merged) == ({(2, 2)}, set())
    assert_same(actual, adapter_gradients(eager), 1e-5)


def test_checkpointing_frees_a_weight_that_peft_has_merged():
    model, seen = pair(lora(["down_proj"], r=300))[1], []

    def note(experts, _):
        seen.append(weakref.ref(experts.down_proj.untyped_storage()))

    model.experts.get_base_layer().register_forward_pre_hook(note)
    y = checkpoint(model, *batch(), use_reentrant=False)
    assert y.requires_grad
    assert [each() for each in seen] == [None]


def train_on_two_ranks():
    from torch.distributed.fsdp import fully_shard

    def shard_blocks(model):
        fully_shard(model.base_model.model)
        return fully_shard(model)

    def shard_every_wrapper(model):
        for module in (model.experts.get_base_layer(), model.experts.base_layer, model.experts):
            fully_shard(module)
        return fully_shard(model)

    rank = distributed.get_rank()
    by_rank = [outcome(pair()[0], seed=seed) for seed in range(2)]
    wanted = by_rank[rank] | {
        name: (value + by_rank[1][name]) / 2 for name, value in by_rank[0].items() if "lora" in name
    }
    for wrap in (nn.parallel.DistributedDataParallel, shard_blocks, shard_every_wrapper):
        run = wrap(model := pair()[1])
        with path_taken() as path:
            actual = outcome(model, run, seed=rank)
        assert (path.ranks, path.merged) == ({(2, 2)}, set())
        whole = {n: g.full_tensor() for n, g in actual.items() if hasattr(g, "full_tensor")}
        assert_same(actual | whole, wanted)


@pytest.mark.slow
def test_ddp_and_fsdp2():
    on_ranks(2, train_on_two_ranks, cpu_mode=False)


STARTS = {
    "register first": "import moe_plugin.transformers as t; t.register(); import peft",
    "enable first": "import moe_plugin; moe_plugin.enable(); import peft",
}


@pytest.mark.exhaustive  # Each imports transformers. The other tests import peft first.
@pytest.mark.parametrize("start", STARTS)
def test_peft_may_be_imported_later(start):
    patched = "assert 'moe_plugin' in peft.tuners.lora.ParamWrapper.forward.__code__.co_filename"
    subprocess.run([sys.executable, "-c", f"{STARTS[start]}; {patched}"], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_on_the_gpus_kernels(family):
    eager, ours = (model.cuda() for model in whole_models(family))
    with path_taken() as path:
        actual = adapter_gradients(ours, TEXT.cuda())
    assert (path.ranks, path.merged, path.backends) == ({(2, 2)}, set(), {"triton"})  # for fp32
    assert_same(actual, adapter_gradients(eager, TEXT.cuda()), 1e-4)


# `GroupedMLP`

WEIGHTS = ["linear_fc1.weight", "linear_fc2.weight"]
SOME_EXPERTS = ["linear_fc1.weight0", "linear_fc1.weight3", "linear_fc2.weight1"]


def by_the_chain_rule(model, routes):
    """The oracle's result on the merged weights, with its gradients carried back to the factors."""
    wanted = expected_routed(copy.deepcopy(model).merge_and_unload(), routes)
    results = {"y": wanted["y"]}
    for name, wrapper in model.named_modules():
        if isinstance(wrapper, ParamWrapper):
            whole, expert = wanted["w1" if "fc1" in name else "w2"], wrapper.parameter_name[6:]
            a, b = wrapper.lora_A.default.weight, wrapper.lora_B.default.weight
            dw = (whole[int(expert)] if expert else whole).float()
            da, db = torch.autograd.grad(wrapper.get_delta_weight("default"), (a, b), dw)
            results |= {f"{name}.lora_A.default.weight": da, f"{name}.lora_B.default.weight": db}
    return results


def layer_outcome(model, routes, run):
    """The inputs need no gradient, as in a model's first layer."""
    y = run(routes.tokens.detach(), routes.indices, routes.weights.detach())
    y.backward(routes.dy)
    model.backward_dw()
    return {"y": y, **{name: p.grad for name, p in model.named_parameters() if p.requires_grad}}


@pytest.mark.parametrize(
    ("options", "config", "ranks"),
    [
        ({}, lora(WEIGHTS), (2, 2)),
        ({"delay_wgrad": True, "glu_interleave_size": 4}, lora(WEIGHTS), (2, 2)),
        ({"layout": "per_expert"}, lora(SOME_EXPERTS, rank_pattern={"weight3": 5}), (5, 2)),
    ],
    ids=["stacked", "delayed and interleaved", "per_expert"],
)
def test_the_layer_itself(options, config, ranks):
    model = peft.get_peft_model(make_layer("torch", **options), config)
    routes = make_routes(model)

    def run(*arguments):
        return checkpoint(model.routed, *arguments, use_reentrant=False)

    with path_taken() as path:
        actual = layer_outcome(model, routes, run)
    assert (path.ranks, path.merged, path.backends) == ({ranks}, set(), {"torch"})
    assert model.backend_name == "torch"
    assert_matches(actual, by_the_chain_rule(model, routes))


def compile_before_any_other_call():
    model = peft.get_peft_model(make_layer("torch"), lora(WEIGHTS))
    routes = make_routes(model)
    run = torch.compile(model.routed, backend="aot_eager", fullgraph=True)
    with path_taken() as path:
        actual = layer_outcome(model, routes, run)
    assert (path.ranks, path.merged) == ({(2, 2)}, set())
    assert_matches(actual, by_the_chain_rule(model, routes))


@pytest.mark.slow
def test_the_layer_needs_no_registering_even_if_its_first_call_is_compiled():
    on_ranks(1, compile_before_any_other_call, cpu_mode=False)


def test_an_fp8_layer_runs_on_the_weights_that_peft_merges():
    torch.manual_seed(0)
    layer = GroupedMLP(2, 128, 128, fp8="blockwise", backend="torch", device=DEVICE)
    model = peft.get_peft_model(layer, lora(WEIGHTS))
    routes = make_routes(model)
    with path_taken() as path:
        actual = layer_outcome(model, routes, model.routed)
    assert (path.ranks, path.merged) == ({(0, 0)}, {"weight"})
    assert all(value.any() for value in actual.values())
    torch.testing.assert_close(actual["y"], routes.forward(model.merge_and_unload()))
