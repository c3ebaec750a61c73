"""Mixtral: the plainest family, but for the names of its experts."""
# ruff: noqa: RUF012  (the tables are constants)

from moe_plugin.training.weights.families.family import Family
from moe_plugin.training.weights.tensors import FC1, FC2


class Mixtral(Family):
    name, model_class = "mixtral", "MixtralForCausalLM"
    moe = {
        "mlp.router": "block_sparse_moe.gate",
        FC1: "block_sparse_moe.experts.{}.w1 block_sparse_moe.experts.{}.w3",
        FC2: "block_sparse_moe.experts.{}.w2",
    }
