"""Each family's tensors, as Megatron's, and back."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.interleaving import gate_first, interleaved
from moe_plugin.training.weights.architecture import Model


class Address(NamedTuple):
    """One of Megatron's tensors, whole, whichever way a spec or a checkpoint keys it."""

    name: str
    layer: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        places = (
            f" of {kind} {n}"
            for kind in ("expert", "layer")
            if (n := getattr(self, kind)) is not None
        )
        return self.name + "".join(places)


class Rule(NamedTuple):
    names: tuple[str, ...]  # of their tensors, whose rows follow each other in ours
    expert: int | None = None  # if theirs holds them all
    groups: int = 1  # the rows are joined within each of this many
    transposed: bool = False
    alternating: bool = False  # gate and up, row by row

    def ours(self, parts: list[Tensor]) -> Tensor:
        tensor = parts[0]
        if len(parts) > 1:
            grouped = [part.unflatten(0, (self.groups, -1)) for part in parts]
            tensor = torch.cat(grouped, dim=1).flatten(0, 1)
        tensor = tensor.mT if self.transposed else tensor
        return gate_first(tensor, 1) if self.alternating else tensor

    def theirs(self, tensor: Tensor, model: Model) -> list[Tensor]:
        tensor = interleaved(tensor, 1) if self.alternating else tensor
        tensor = tensor.mT if self.transposed else tensor
        shares = [1] * len(self.names)
        if len(shares) == 3:  # each group's queries, key and value
            shares[0] = model["num_attention_heads"] // self.groups
        grouped = tensor.unflatten(0, (self.groups, sum(shares), -1))
        return [part.flatten(0, 2) for part in grouped.split(shares, dim=1)]


# Our name, and theirs. A name with no ending has a weight and, in gpt-oss, a bias.
_NORMS = {
    "input_layernorm.weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
}
_ATTENTION = {
    "self_attention.linear_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "self_attention.linear_proj": "self_attn.o_proj",
}
_DENSE = {"mlp.linear_fc1": "mlp.gate_proj mlp.up_proj", "mlp.linear_fc2": "mlp.down_proj"}
_FC1, _FC2 = "mlp.experts.linear_fc1", "mlp.experts.linear_fc2"
_SHARED = "mlp.shared_experts"
_SPARSE = {
    "mlp.router": "mlp.gate",
    _FC1: "mlp.experts.{}.gate_proj mlp.experts.{}.up_proj",
    _FC2: "mlp.experts.{}.down_proj",
}
_STACKED = {f"{_FC1}.weight": "mlp.experts.gate_up_proj", f"{_FC2}.weight": "mlp.experts.down_proj"}
# For each family: those of every layer, and those of a layer with experts.
_TABLES = {
    "qwen3_moe": (
        _ATTENTION
        | {
            "self_attention.q_layernorm": "self_attn.q_norm",
            "self_attention.k_layernorm": "self_attn.k_norm",
        },
        _SPARSE,
    ),
    "mixtral": (
        _ATTENTION,
        {
            "mlp.router": "block_sparse_moe.gate",
            _FC1: "block_sparse_moe.experts.{}.w1 block_sparse_moe.experts.{}.w3",
            _FC2: "block_sparse_moe.experts.{}.w2",
        },
    ),
    "gpt_oss": (
        _ATTENTION | {"self_attention.core_attention.softmax_offset": "self_attn.sinks"},
        _STACKED
        | {
            "mlp.router": "mlp.router",
            f"{_FC1}.bias": "mlp.experts.gate_up_proj_bias",
            f"{_FC2}.bias": "mlp.experts.down_proj_bias",
        },
    ),
    "deepseek_v3": (
        {
            "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
            "self_attention.q_layernorm": "self_attn.q_a_layernorm",
            "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
            "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
            "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
            "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
            "self_attention.linear_proj": "self_attn.o_proj",
        },
        _SPARSE
        | {
            "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
            f"{_SHARED}.linear_fc1": f"{_SHARED}.gate_proj {_SHARED}.up_proj",
            f"{_SHARED}.linear_fc2": f"{_SHARED}.down_proj",
        },
    ),
}


def rules(family: str, model: Model, stacked: bool = False) -> dict[Address, Rule]:
    """For a canonical model. `stacked`: transformers saved its experts as they lie in memory."""
    outer = {
        "embedding.word_embeddings.weight": "model.embed_tokens.weight",
        "decoder.final_layernorm.weight": "model.norm.weight",
    }
    if not model["share_embeddings_and_output_weights"]:
        outer["output_layer.weight"] = "lm_head.weight"
    found = {Address(ours): Rule((theirs,)) for ours, theirs in outer.items()}
    always, sparse = _TABLES[family]
    if stacked and family != "gpt_oss":
        sparse = {k: v for k, v in (sparse | _SPARSE).items() if k not in (_FC1, _FC2)} | _STACKED
    for layer, has_experts in enumerate(model["moe_layer_freq"]):
        table = _NORMS | always | (sparse if has_experts else _DENSE)
        for ours, theirs in _with_endings(table, model["add_bias_linear"]):
            names = tuple(f"model.layers.{layer}.{name}" for name in theirs)
            if not ours.startswith((_FC1, _FC2)):
                groups = model["num_query_groups"] if len(names) == 3 else 1
                found[Address(ours, layer)] = Rule(names, groups=groups)
                continue
            for expert in range(model["num_moe_experts"]):
                found[Address(ours, layer, expert)] = Rule(
                    tuple(name.format(expert) for name in names),
                    expert=None if "{}" in names[0] else expert,
                    transposed=family == "gpt_oss" and ours.endswith("weight"),
                    alternating=family == "gpt_oss" and ours.startswith(_FC1),
                )
    return found


def _with_endings(table: dict[str, str], has_bias: bool) -> Iterator[tuple[str, list[str]]]:
    for ours, theirs in table.items():
        is_whole = ours.endswith(("weight", "bias", "offset"))
        for ending in [""] if is_whole else [".weight", ".bias"][: 1 + has_bias]:
            yield ours + ending, [name + ending for name in theirs.split()]
