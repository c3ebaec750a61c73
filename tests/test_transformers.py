"""`experts_implementation="moe_plugin"` against transformers' own eager experts."""

import copy
import importlib
import inspect
import json
import logging
import re
import runpy
import types
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import moe_plugin.transformers
from moe_plugin.backends.six_gemms import SixGemms
from moe_plugin.backends.torch.kernels import TorchKernels
from moe_plugin.bench import footprint
from moe_plugin.errors import SettingError
from moe_plugin.transformers.activation import match_activation
from tests.support import exhaustive
from tests.support.cases import assert_matches
from tests.support.families import FAMILIES, tiny_model
from tests.support.ranks import on_ranks
from tests.support.training import ROOT

TEXT = torch.randint(64, (2, 9), generator=torch.Generator().manual_seed(0))
LORA = {"target_modules": [], "init_lora_weights": False, "r": 2}


def pair(family="qwen3_moe"):
    """The same model on eager experts, and on ours."""
    moe_plugin.transformers.register()
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    return [tiny_model(family, kind, **one_layer) for kind in ("eager", "moe_plugin")]


def outcome(model):
    with mock.patch.object(
        TorchKernels, "fc2_dgrad", autospec=True, side_effect=TorchKernels.fc2_dgrad
    ) as ran:
        output = model(TEXT, labels=TEXT)
        output.loss.backward()
    assert ran.called == (model.config._experts_implementation == "moe_plugin")
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"logits": output.logits, **gradients}


def assert_same(models, tolerance=1e-5):
    wanted, actual = map(outcome, models)
    torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.smoke
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_generation(family):
    assert_same(models := pair(family))
    wanted, actual = (model.generate(TEXT, max_new_tokens=3, do_sample=False) for model in models)
    assert torch.equal(actual, wanted)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_no_copy_of_a_weight_is_kept_for_backward(family):
    moe_plugin.transformers.register()
    model = tiny_model(family, "moe_plugin", intermediate_size=256, moe_intermediate_size=256)
    experts = model.model.layers[0].mlp.experts
    arguments = torch.randn(1, 32, requires_grad=True), torch.tensor([[0, 2]]), torch.rand(1, 2)
    experts(*arguments)
    held, peak = footprint.allocated(lambda: experts(*arguments), torch.device("cpu"))
    assert held < experts.down_proj[0].nbytes / 4
    assert peak < experts.gate_up_proj.nbytes * 0.6
    # Nor does a gradient pass through a buffer in another order.
    y = experts(*arguments)
    gradients, peak = footprint.allocated(lambda: y.sum().backward(), torch.device("cpu"))
    assert peak < gradients + experts.gate_up_proj.nbytes * 0.6


def test_a_release_of_transformers_without_a_registry_of_fp8_experts(monkeypatch):
    monkeypatch.delattr("transformers.integrations.finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS")
    assert_same(pair())


def test_another_models_attribute_is_not_taken_for_packed_experts():
    model, _ = pair()
    model.model.packing = True
    model.set_experts_implementation("batched_mm")
    assert model.config._experts_implementation == "batched_mm"


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_gpus_kernels(family):
    outcomes = []
    for model in pair(family):
        with mock.patch.object(
            SixGemms, "forward", autospec=True, side_effect=SixGemms.forward
        ) as ran:
            model.cuda()(TEXT.cuda(), labels=TEXT.cuda()).loss.backward()
        outcomes.append([parameter.grad for parameter in model.parameters()])
    assert ran.call_args.args[0].name == "triton"  # which alone has fp32
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        wanted, actual = (model(TEXT).logits.float() for model in pair())
    assert 0 < (actual - wanted).norm() / wanted.norm() < 0.02


def test_another_ranks_slots_are_dropped():
    eager, ours = (model.model.layers[0].mlp.experts for model in pair())
    tokens, indices, weights = (
        torch.randn(3, 32),
        torch.tensor([[0, 4], [4, 4], [3, 1]]),
        torch.rand(3, 2),
    )
    wanted = eager(tokens, indices % 4, weights * (indices < 4))
    torch.testing.assert_close(ours(tokens, indices, weights), wanted)


@pytest.mark.parametrize("compiler", [None, exhaustive("aot_eager")])
@pytest.mark.parametrize(
    ("family", "name", "fields", "wanted"),
    [
        ("gemma4", "Gemma4TextExperts", {"hidden_activation": "gelu_pytorch_tanh"}, "tanh_geglu"),
        (
            "inkling2",
            "Inkling2Experts",
            {"mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0},
            "situ_glu",
        ),
        (
            "inkling2",
            "Inkling2Experts",
            {"mlp_gate_softcap": 1 / 0.3, "mlp_up_softcap": 0.7},
            "situ_glu",
        ),
        ("step3p7", "Step3p7Experts", {"swiglu_limits": [2.0]}, "post_clamp_swiglu"),
        (
            "bailing_hybrid",
            "BailingHybridExperts",
            {"swiglu_limits": [7.0]},
            "post_clamp_swiglu",
        ),
    ],
    ids=str,
)
def test_families_with_other_activations(family, name, fields, wanted, compiler):
    moe_plugin.transformers.register()
    torch.manual_seed(0)
    config = types.SimpleNamespace(hidden_size=16, moe_intermediate_size=8, hidden_act="silu")
    config.num_experts = config.num_local_experts = config.n_routed_experts = 4
    vars(config).update(fields, limit_after_act=True, _experts_implementation="eager")
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    experts = getattr(source, name)(config, *[0] * (wanted == "post_clamp_swiglu"))  # a layer
    leaves = [torch.randn(9, 16).requires_grad_(), *experts.parameters()]
    for parameter in experts.parameters():
        parameter.data.normal_()
    arguments = leaves[0], torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    outputs = [experts(*arguments)]
    config._experts_implementation = "moe_plugin"
    torch.compiler.reset()
    run = torch.compile(experts, backend=compiler, fullgraph=True) if compiler else experts
    outputs.append(run(*arguments))
    assert match_activation(experts, 8).options["activation"] == wanted
    theirs, ours = (dict(enumerate([y, *torch.autograd.grad(y.sum(), leaves)])) for y in outputs)
    assert_matches(ours, theirs)


def gate_with_the_configs_limit(experts, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    limit = experts.config.limit
    return torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def limit_from_the_config(experts, limit):
    experts.config.limit = limit
    experts._apply_gate = types.MethodType(gate_with_the_configs_limit, experts)


CHANGES = {
    # The compiler treats a float differently once it has changed, so it changes twice.
    "limit": ("gpt_oss", lambda experts, limit: setattr(experts, "limit", limit), [7.0, 0.5, 1.5]),
    "act_fn": (
        "qwen3_moe",
        lambda experts, kind: setattr(experts, "act_fn", kind()),
        [torch.nn.SiLU, torch.nn.GELU],
    ),
    "method and config": ("qwen3_moe", limit_from_the_config, [7.0, 0.5, 1.5]),
}


@pytest.mark.parametrize(
    ("change", "compiler"),
    [
        *((change, None) for change in CHANGES),
        pytest.param("limit", "aot_eager", marks=pytest.mark.smoke),
        *(exhaustive(change, compiler) for change in CHANGES for compiler in ("eager", "inductor")),
    ],
)
def test_the_experts_follow_a_change_of_their_activation(change, compiler):
    family, apply, values = CHANGES[change]
    eager, ours = (model.model.layers[0].mlp.experts for model in pair(family))
    arguments = torch.randn(3, 32), torch.tensor([[0, 2], [1, 2], [3, 1]]), torch.rand(3, 2)
    eager.config._experts_implementation = "batched_mm"  # Qwen's own loop ignores `_apply_gate`.
    torch.compiler.reset()
    run = torch.compile(ours, backend=compiler, fullgraph=True) if compiler else ours
    for value in values:
        apply(eager, value)
        apply(ours, value)
        torch.testing.assert_close(run(*arguments), eager(*arguments))
    assert not torch._dynamo.config.specialize_float


def shard():
    from torch.distributed.fsdp import fully_shard

    eager, ours = pair()
    for module in (*ours.model.layers, ours):
        fully_shard(module)
    wanted, actual = outcome(eager), outcome(ours)
    actual = {
        name: value if name == "logits" else value.full_tensor() for name, value in actual.items()
    }
    torch.testing.assert_close(actual, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_fsdp2():
    on_ranks(2, shard, cpu_mode=False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"has_post_expert_norm": True}, "a norm after each expert"),
        ({"scale": torch.nn.Parameter(torch.ones(1))}, "a parameter of another kind, scale"),
        ({"act_fn": torch.nn.Mish()}, "its activation is none of"),
        ({"act_fn": torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-10, 10))}, "none of"),
    ],
    ids=["norm", "parameter", "Mish", "a clamp of the gate alone"],
)
def test_other_computations_are_refused_by_name_even_after_a_first_call(change, reason):
    _, model = pair()
    model(TEXT)
    for name, value in change.items():
        setattr(model.model.layers[0].mlp.experts, name, value)
    with pytest.raises(SettingError, match=f"Qwen3MoeExperts cannot run .*{reason}.*'eager'"):
        model(TEXT)


@pytest.mark.parametrize("family", ["llama4_text", exhaustive("jetmoe")])
def test_experts_that_bypass_the_registry_are_refused_when_built_or_switched(family):
    moe_plugin.transformers.register()
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1)
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        with pytest.raises(SettingError, match="it bypasses transformers' registry"):
            build(copy.deepcopy(config), experts_implementation="moe_plugin")
        model = build(config)
    for request in ("moe_plugin", {"": "moe_plugin"}):
        with pytest.raises(SettingError, match="it bypasses transformers' registry"):
            model.set_experts_implementation(request)


def test_a_model_can_be_switched_after_peft_has_wrapped_its_experts():
    model = peft.get_peft_model(pair()[0], peft.LoraConfig(target_parameters=["down_proj"], **LORA))
    model.set_experts_implementation("moe_plugin")
    assert model.config._experts_implementation == "moe_plugin"
    outcome(model)


def use_the_switch():
    moe_plugin.enable("triton")
    with mock.patch.object(logging.getLogger("moe_plugin.notices"), "log") as log:
        tiny_model("qwen3_moe", "eager")
        model = tiny_model("qwen3_moe", "moe_plugin", num_hidden_layers=1)
        with mock.patch.object(moe_plugin.transformers, "run_experts") as run:
            run.return_value = torch.zeros(TEXT.numel(), 32)
            model(TEXT), model(TEXT)
    assert run.call_args.args[0].backend == "triton"
    for option, value in {"fp8": "blockwise", "verify": 2}.items():
        moe_plugin.enable(**{option: value})
        with pytest.raises(SettingError, match=f"option {option}={value} works only in Megatron"):
            model(TEXT)
    return [call.args[1] for call in log.call_args_list]


def test_enable_passes_its_options_on_and_each_model_is_reported_once():
    [(stock, ours)] = on_ranks(1, use_the_switch, cpu_mode=False)
    assert stock.startswith("moe_plugin runs none of the MoE layers of a qwen3_moe model, unless")
    assert ours == "moe_plugin runs 1 of the model's 1 MoE layers, on the triton backend."


def test_the_modules_of_transformers_own_quantisers_are_refused():
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
    from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

    _, model = pair()
    fp8 = transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    replace_with_fp8_linear(model, ["lm_head"], fp8, pre_quantized=True)
    with pytest.raises(SettingError, match=r"FP8Experts cannot run .* to from_pretrained"):
        model.model.layers[0].mlp.experts(torch.randn(1, 32), torch.tensor([[0]]), torch.ones(1, 1))

    quantiser = Mxfp4HfQuantizer(transformers.Mxfp4Config())
    with (
        mock.patch("transformers.integrations.hub_kernels.get_kernel"),  # It would download one.
        pytest.raises(SettingError, match=r"Mxfp4GptOssExperts cannot run .* it bypasses"),
    ):
        quantiser.preprocess_model(pair("gpt_oss")[1])


def test_the_example_fine_tunes_with_the_trainer(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate("_abcd")}, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="_").save_pretrained(
        tmp_path
    )
    pair()[0].save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b c d a b\n\n" * 8)
    main = runpy.run_path(str(ROOT / "examples" / "finetune_lora.py"))["main"]
    with mock.patch.object(SixGemms, "forward", autospec=True, side_effect=SixGemms.forward) as ran:
        main(str(tmp_path), str(tmp_path / "text"), str(tmp_path / "out"), "6")
    assert {call.args[0].problem.ranks for call in ran.call_args_list} == {(16, 16)}
    first, *_, last, _ = json.loads((tmp_path / "out" / "trainer_state.json").read_text())[
        "log_history"
    ]
    assert last["loss"] < first["loss"]
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()


def classes_in_the_registry():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        names = re.findall(r"@use_experts_implementation[^@]*?\nclass (\w+)", path.read_text())
        for name in names:
            yield getattr(
                importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name
            )


def small_experts(kind):
    """With the first of the family's configs that it accepts."""
    configs = importlib.import_module(kind.__module__.replace(".modeling_", ".configuration_"))
    for make in vars(configs).values():
        if not (isinstance(make, type) and make.__module__ == configs.__name__):
            continue
        try:
            config = make()
            for name in [*vars(config), "num_experts", "num_local_experts"]:
                if re.search(
                    "hidden_size$|intermediate_size$|ffn_dim$|^moe_latent_size$|^d_model$", name
                ):
                    setattr(config, name, 16)
                elif re.search("^(n|num|moe_num)_(local_|routed_)?experts$", name):
                    setattr(config, name, 4)
            return kind(config, *[0] * ("layer_idx" in inspect.signature(kind).parameters))
        except Exception:  # configs object in many ways, and the test counts what was built
            continue
    return None


@pytest.mark.exhaustive
def test_every_family_is_right_or_refused():
    moe_plugin.transformers.register()
    verdicts = {"right": [], "refused": [], "not built": []}
    for kind in classes_in_the_registry():
        if (experts := small_experts(kind)) is None:
            verdicts["not built"].append(kind.__name__)
            continue
        for parameter in experts.parameters():
            parameter.data.normal_()  # large enough to meet the clamps
        tokens, weights = (
            torch.randn(9, 16, requires_grad=True),
            torch.rand(9, 2, requires_grad=True),
        )
        indices, outcomes = torch.rand(9, 4).topk(2).indices, []
        try:
            for implementation in ("eager", "moe_plugin"):
                experts.config._experts_implementation = implementation
                y = experts.double()(tokens.double(), indices, weights.double())
                outcomes.append(
                    (y, *torch.autograd.grad(y.sum(), (tokens, weights, *experts.parameters())))
                )
        except SettingError:
            verdicts["refused"].append(kind.__name__)
            continue
        for wanted, actual in zip(*outcomes, strict=True):  # some families round to fp32 inside
            assert (actual - wanted).norm() < 1e-6 * wanted.norm(), kind.__name__
        verdicts["right"].append(kind.__name__)
    print(len(verdicts["right"]), verdicts["refused"], verdicts["not built"])
    assert len(verdicts["right"]) >= 65
