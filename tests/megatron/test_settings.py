"""The settings that the experts take from Megatron, warn about or refuse."""

import argparse
import inspect
import re
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.utils import openai_gelu

from moe_plugin.backends.activation import Activation
from moe_plugin.errors import SettingError
from moe_plugin.functional import choice
from moe_plugin.layer.options import Options
from moe_plugin.megatron.cuda_graphs import Capture
from moe_plugin.megatron.experts import FusedExperts
from moe_plugin.megatron.support import RULES
from moe_plugin.megatron.versions import megatron_at_least
from tests.support import oracle
from tests.support.training import ROOT


def build(layout=None, tensor_parallel=1, recipe=None, backend="auto", builder=None, **fields):
    """Fields are set after Megatron's own checks, many of which demand Transformer Engine."""
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        num_moe_experts=2,
        moe_ffn_hidden_size=8,
        gated_linear_unit=True,
        activation_func=F.silu,
        use_cpu_initialization=True,
    )
    vars(config).update(fields)
    one, split = (
        types.SimpleNamespace(size=lambda n=n: n, rank=lambda: 0) for n in (1, tensor_parallel)
    )
    groups = types.SimpleNamespace(ep=one, expt_tp=split, expt_dp=one, tp=split)
    options = Options(backend, layout, fp8=recipe)
    return FusedExperts(
        2, config, groups, options=options, replaces_grouped=True, activation_builder=builder
    )


class TEActivationOp:
    """Megatron has its class of this name only with Transformer Engine."""


class Situ(torch.nn.Module):
    def __init__(self, config=None, softcaps=(4, 25), learns=False):
        super().__init__()
        self.softcaps, self.scale = softcaps, torch.nn.Parameter(torch.ones(())) if learns else 1

    def forward(self, h):
        return self.scale * oracle.activate(h.float(), "situ_glu", None, 0, self.softcaps)


def set_flags(monkeypatch, **flags):
    defaults = {"optimizer": "adam", "use_distributed_optimizer": False}
    args = types.SimpleNamespace(**defaults | flags, dist_ckpt_optim_fully_reshardable=False)
    global_vars = types.SimpleNamespace(_GLOBAL_ARGS=args)
    monkeypatch.setitem(sys.modules, "megatron.training.global_vars", global_vars)


pytestmark = pytest.mark.smoke
# Written out, so that a rule which goes missing or changes its verdict fails a test.
WARNED = "use_transformer_engine_op_fuser moe_use_grouped_tensor moe_use_legacy_grouped_gemm"
REFUSED = """
    activation_func_fp8_input_store fp8_recipe_attrs fp4_recipe_attrs use_kitchen quant_recipe
    moe_dispatch_fwd_dtype moe_combine_bwd_dtype batch_invariant_mode
    moe_megakernel_backend moe_virtual_expert_load_balance moe_ncclep_zero_copy
    moe_training_matches_inference --moe-use-upcycling expert_gtp_weight_remat_size
    transformer_impl moe_paged_stash --megatron-fsdp-version OPEN_TRAINING_INT4_FAKE_QAT_FLAG
"""
VERDICTS = (
    dict.fromkeys([*WARNED.split(), "cpu_offloading"], "warned")
    | dict.fromkeys(REFUSED.split(), "refused")
    | {"--optimizer": "refused if stacked"}
)
# For a setting that is not a switch: a value that meets the verdict, and one that is harmless.
VALUES = {
    "moe_dispatch_fwd_dtype": ("mxfp8", "bf16"),
    "moe_combine_bwd_dtype": ("mxfp8", "bf16"),
    "expert_gtp_weight_remat_size": (2, 1),
    "transformer_impl": ("inference_optimized", "local"),
    "--megatron-fsdp-version": (2, 1),
    "OPEN_TRAINING_INT4_FAKE_QAT_FLAG": ("1", "0"),
    "--optimizer": ("muon", "sgd"),
}


@pytest.mark.filterwarnings("error:.*is not supported")
@pytest.mark.parametrize("name", VERDICTS)
def test_each_setting_is_named_at_start_up(monkeypatch, name):
    def build_with(value, layout):
        if name.isupper():
            monkeypatch.setenv(name, value)
        elif name.startswith("--"):
            set_flags(monkeypatch, **{name[2:].replace("-", "_"): value})
        else:
            return build(layout, **{name: value})
        return build(layout)

    value, harmless = VALUES.get(name, (True, False))
    build_with(harmless, "stacked")
    if VERDICTS[name] == "refused if stacked":
        build_with(value, "per_expert")
    expect = pytest.warns if VERDICTS[name] == "warned" else pytest.raises
    kind = UserWarning if VERDICTS[name] == "warned" else SettingError
    with expect(kind, match=re.escape(f"{name}={value!r} is not supported")):
        build_with(value, "stacked" if name == "--optimizer" else "per_expert")


def test_every_rule_is_tried():
    assert {name for rule in RULES for name in rule.names.split()} == VERDICTS.keys()


def megatrons_names():
    """Fields of the installed release's config, and flags of its trainer."""
    from megatron.training.arguments import add_megatron_arguments

    flags = add_megatron_arguments(argparse.ArgumentParser()).format_help()
    return {*TransformerConfig.__dataclass_fields__, *re.findall(r"--[\w-]+", flags)}


def documented_as_supported():
    page = (ROOT / "docs" / "megatron.md").read_text()
    table = re.search("### Supported settings(.*?)###", page, re.DOTALL)[1]
    rows = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
    return set(re.findall("`(.*?)`", " ".join(rows)))


def test_every_name_is_one_that_megatron_has():
    """A misspelt rule would never fire."""
    gone = {"moe_use_legacy_grouped_gemm"}
    if megatron_at_least("0.21"):
        named = VERDICTS.keys() | documented_as_supported()
        assert {name for name in named - megatrons_names() if not name.isupper()} == gone
    elif not megatron_at_least("0.17"):
        assert gone <= TransformerConfig.__dataclass_fields__.keys()
    else:
        pytest.skip("the oldest and the newest megatron-core have every name between them")


def test_the_docs_show_the_table():
    rows = [
        f"| `{'`, `'.join(rule.names.split())}` | {rule.verdict} | {rule.note} |" for rule in RULES
    ]
    assert "\n".join(rows) in (ROOT / "docs" / "megatron.md").read_text()


def test_the_table_has_every_setting_that_stock_experts_read():
    read = set(re.findall(r"config\.([a-z0-9_]+)", inspect.getsource(TEGroupedMLP)))
    # These only qualify a setting that is in the table, or concern another module.
    incidental = {
        "fine_grained_activation_offloading",
        *("delay_offload_until_cuda_graph", "moe_router_topk", "bias_dropout_fusion"),
    }
    assert "activation_func" in read
    assert read - incidental - VERDICTS.keys() - documented_as_supported() == set()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activation_func": F.relu}, "activation_func=relu with gated_linear_unit=True"),
        ({"gated_linear_unit": False}, "activation_func=silu with gated_linear_unit=False"),
        (
            {
                "activation_func": F.gelu,
                "gated_linear_unit": False,
                "activation_func_clamp_value": 7,
            },
            "activation_func_clamp_value=7 needs gated_linear_unit=True",
        ),
        (
            {"activation_func": F.gelu, "activation_func_tanh_clamp_scale": 4},
            "activation_func_tanh_clamp_scale=4 is supported by the fused experts only as SiTU-GLU",
        ),
        (
            {"use_te_activation_func": True, "builder": TEActivationOp, "glu_linear_offset": 1},
            "use_te_activation_func=True would ignore glu_linear_offset=1",
        ),
        (
            {"use_te_activation_func": True, "builder": lambda config: torch.nn.GLU()},
            "The experts' activation, GLU, is none",
        ),
        (
            {"use_te_activation_func": True, "builder": lambda config: Situ(learns=True)},
            "The experts' activation, Situ, is none",
        ),
        ({"tensor_parallel": 2}, "add_bias_linear=True with expert_tensor_parallel_size=2"),
        ({"tensor_parallel": 3}, "moe_ffn_hidden_size=8 is not a multiple of"),
        (
            {"layout": "per_expert", "moe_single_grouped_bias": True},
            "contradicts moe_single_grouped_bias",
        ),
    ],
)
def test_combinations_that_are_refused(fields, message):
    with pytest.raises(SettingError, match=re.escape(message)):
        build(**fields)


def test_settings_that_shape_the_layer():
    assert build().linear_fc1.weight1.shape == (16, 16)
    assert build(moe_single_grouped_weight=True, moe_latent_size=24).linear_fc2.weight.shape == (
        2,
        24,
        8,
    )
    assert not build().need_backward_dw()
    assert build(delay_wgrad_compute=True).need_backward_dw()
    assert build(overlap_dispatch_backward_with_experts_wgrad=True).need_backward_dw()


@pytest.mark.parametrize("function", [activations.fast_gelu, openai_gelu])
def test_megatrons_tanh_gelus_are_taken(function):
    assert build(activation_func=function)._activation.name == "tanh_geglu"
    assert build(activation_func=function, gated_linear_unit=False)._activation.name == "tanh_gelu"


@pytest.mark.parametrize("caps", [(4, 25), (1.5, None)], ids=str)
def test_situ_glu_comes_from_the_config_or_from_a_module_in_the_spec(caps):
    wanted, module = Activation.named("situ_glu", softcaps=caps), lambda config: Situ(softcaps=caps)
    scales = {"activation_func_tanh_clamp_scale": caps[0]}
    scales["activation_func_tanh_clamp_scale_linear"] = caps[1]
    assert build(**scales)._activation == wanted
    assert build(use_te_activation_func=True, builder=module)._activation == wanted
    assert build(builder=module)._activation.name == "swiglu"  # Megatron ignores it too.


def test_tes_own_gelu_is_the_tanh_form():
    fields = {"use_te_activation_func": True, "builder": TEActivationOp}
    assert build(**fields)._activation.name == "swiglu"
    assert build(**fields, activation_func=F.gelu)._activation.name == "tanh_geglu"


def test_either_of_megatrons_quick_gelus_is_taken():
    for module in (activations, fused_bias_geglu):
        assert "quick_geglu" in repr(build(activation_func=module.quick_gelu))


@pytest.mark.parametrize(("dense", "expert"), [(1, True), (2, False)])
def test_dense_weight_remat_puts_the_experts_in_their_own_group(dense, expert):
    experts = build(gtp_weight_remat_size=dense, expert_gtp_weight_remat_size=1)
    assert {parameter.allreduce for parameter in experts.parameters()} == {expert}


def test_parameters_keep_their_marks_and_values_when_they_leave_the_meta_device():
    torch.manual_seed(0)
    wanted = build(tensor_parallel=2, add_bias_linear=False).state_dict()
    torch.manual_seed(0)
    meta = {"init_model_with_meta_device": True, "use_cpu_initialization": False}
    experts = build(tensor_parallel=2, add_bias_linear=False, **meta).to_empty(device="cpu")
    assert [p.partition_dim for p in experts.parameters() if p.allreduce] == [0, 0, 1, 1]
    for linear in experts.children():
        linear.reset_parameters()
    torch.testing.assert_close(experts.state_dict(), wanted, rtol=0, atol=0)


def test_the_backend_is_chosen_and_checked_for_the_gpu_when_the_model_is_built(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: torch.device("cuda", 3))
    monkeypatch.setattr(choice, "engine_for", lambda _, problem, __: chosen.append(problem))
    assert build(params_dtype=torch.bfloat16).linear_fc1.weight0.is_cpu
    assert [*{(problem.device, problem.dtype) for problem in chosen}] == [
        (torch.device("cuda", 3), torch.bfloat16)
    ]


@pytest.mark.parametrize(
    ("impl", "modules", "capture"),
    [
        ("none", ["moe"], "NONE"),
        ("transformer_engine", ["attn", "moe_router", "moe_preprocess"], "NONE"),
        ("transformer_engine", ["attn", "moe"], "LAYER"),
        ("transformer_engine", [], "LAYER"),
        ("local", ["moe_router"], "NONE"),
        ("local", ["attn"], "LAYER"),
        ("local", ["full_iteration"], "ITERATION"),
        ("full_iteration", [], "ITERATION"),
    ],
    ids=str,
)
def test_which_graphs_hold_the_experts(impl, modules, capture):
    config = build().config
    field = "cuda_graph_modules" if hasattr(config, "cuda_graph_modules") else "cuda_graph_scope"
    vars(config).update({"cuda_graph_impl": impl, field: modules})
    assert Capture.of(config).name == capture


def test_fsdps_second_version_is_refused_under_any_trainer():
    experts = build()
    sharded = type("FsdpModule", (), {"__module__": "megatron.megatron_fsdp.experimental.module"})
    experts.__class__ = type("Sharded", (sharded, FusedExperts), {})
    with pytest.raises(SettingError, match="use megatron_fsdp_version=1"):
        experts(torch.ones(1, 16), torch.tensor([1, 0]), torch.ones(1))


def test_a_clamp_that_stock_may_ignore_is_applied_with_a_warning():
    with pytest.warns(UserWarning, match="apply activation_func_clamp_value=7"):
        assert "clamp=7" in repr(build(activation_func_clamp_value=7, bias_activation_fusion=True))


def test_stacked_experts_refuse_the_default_optimizer_format_at_start_up(monkeypatch):
    set_flags(monkeypatch, use_distributed_optimizer=True)
    build(layout="per_expert")
    with pytest.raises(SettingError, match="--dist-ckpt-optim-fully-reshardable"):
        build(layout="stacked")
