"""Tiny checkpoints with random codes, under the names and dtypes of the published ones."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_plugin.transformers
from tests.support.families import tiny_model

BLOCK = 16
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
_V4 = {"hidden_size": 32, "moe_intermediate_size": 32, "n_routed_experts": 4, "vocab_size": 256}
_V4 |= {"num_experts_per_tok": 2, "num_attention_heads": 2, "head_dim": 32, "q_lora_rank": 16}
_V4 |= {"o_groups": 2, "o_lora_rank": 16, "num_hidden_layers": 1, "mlp_layer_types": ["moe"]}
_V4 |= {"layer_types": ["sliding_attention"], "partial_rotary_factor": 0.5}
# DeepSeek-V3's are whole blocks, which is all that transformers can dequantise.
_V3 = {"q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}


def write_checkpoint(folder, family, **changes):
    """`family` is qwen3_moe, deepseek_v3, deepseek_v4 or gpt_oss."""
    _unquantised(family, **changes).save_pretrained(folder)
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= _quantised(family, name, tensor, generator)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "gpt_oss": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn"],
        },
        "deepseek_v4": _FP8 | {"scale_fmt": "ue8m0"},
    }.get(family, _FP8)
    if family == "deepseek_v4":
        config["expert_dtype"] = "fp4"
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder, dequantise=False, experts_implementation="moe_plugin", **options):
    moe_plugin.transformers.register()
    if dequantise:
        is_mxfp4 = "mxfp4" in (folder / "config.json").read_text()
        kind = transformers.Mxfp4Config if is_mxfp4 else transformers.FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=experts_implementation, output_loading_info=True, **options
    )
    assert not any(found.values()), found
    return model


def _unquantised(family, **changes):
    if family == "deepseek_v4":
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **_V4 | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "moe_intermediate_size": 32}
    sizes |= _V3 if family == "deepseek_v3" else {}
    return tiny_model(family, dtype=torch.bfloat16, **sizes | changes)


def _quantised(family, name, tensor, generator):
    def random_bytes(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)

    if family == "gpt_oss":
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: tensor}
        experts, in_, out = tensor.shape
        return {
            f"{name}_blocks": random_bytes(0, 256, experts, out, in_ // 32, 16),
            f"{name}_scales": random_bytes(121, 125, experts, out, in_ // 32),
        }
    is_matrix = re.search(r"(_proj\w*|\.w[123]|\.w[qo]_[ab]|\.wkv)\.weight$", name)
    if not is_matrix or re.search("compressor|weights_proj", name):
        return {name: tensor}
    (out, in_), scale = tensor.shape, name.replace(".weight", ".scale")
    if family == "deepseek_v4" and ".experts." in name:
        return {
            name: random_bytes(0, 256, out, in_ // 2).view(torch.int8),
            scale: random_bytes(121, 125, out, in_ // 32).view(torch.float8_e8m0fnu),
        }
    codes = (150 * torch.randn(out, in_, generator=generator)).clamp(-448, 448)
    codes, blocks = codes.to(torch.float8_e4m3fn), (-(-out // BLOCK), -(-in_ // BLOCK))
    if family == "deepseek_v4":
        return {name: codes, scale: random_bytes(116, 119, *blocks).view(torch.float8_e8m0fnu)}
    scales = (0.5 + torch.rand(blocks, generator=generator)) / 800
    # Some of Qwen's releases have their scales in bf16.
    return {
        name: codes,
        f"{name}_scale_inv": scales.bfloat16() if family == "qwen3_moe" else scales,
    }
